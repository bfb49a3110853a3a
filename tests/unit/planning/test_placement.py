import numpy as np
import pytest

from hpccoll.native.layout import Place
from hpccoll.planning.placement import Task, place
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import ALGORITHMS
from hpccoll.schedules.steps import Position

SIZE = 6
REDUCTIONS = [entry for entry in ALGORITHMS if COLLECTIVES[entry.collective].has_op]
pytestmark = pytest.mark.parametrize("entry", REDUCTIONS, ids=lambda e: f"{e.collective}-{e.name}")


def reductions(entry, rank):
    task = Task(entry, Position(rank, SIZE), "mean", np.dtype("float16"), signature=0)
    return [reduction for placed in place(task).rounds for reduction in placed.reductions]


def test_only_a_finished_result_is_divided_and_rounded(entry):
    seen = {
        (f.target.place, f.op, f.target.dtype.name)
        for r in range(SIZE)
        for f in reductions(entry, r)
    }
    finished = {(Place.OUTPUT, "mean", "float16")}
    if entry.name == "scatter_gather":  # the other ranks each finish a chunk for the root
        finished.add((Place.PARTIAL, "mean", "float16"))
    assert seen - {(Place.PARTIAL, "sum", "float32")} == finished


def test_the_input_is_never_written_nor_the_output_of_a_rank_without_a_result(entry):
    allowed = {Place.PARTIAL} if entry.collective == "reduce" else {Place.PARTIAL, Place.OUTPUT}
    assert {f.target.place for rank in range(1, SIZE) for f in reductions(entry, rank)} <= allowed
