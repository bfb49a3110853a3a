"""Every algorithm, by collective and name. Selection, the command line and the tests read this."""

from collections.abc import Callable
from typing import NamedTuple

from hpccoll.schedules import butterfly, direct, double_tree, ring, tree
from hpccoll.schedules.complexity import Complexity
from hpccoll.schedules.steps import WHOLE, Position, Reduce, Rounds, Schedule

COLLECTIVES = ("all_reduce", "reduce", "broadcast")


def _one_chunk(size: int) -> int:
    return 1


def _chunk_per_rank(size: int) -> int:
    return size


def _chunk_per_tree(size: int) -> int:
    return double_tree.TREE_COUNT


class Algorithm(NamedTuple):
    """One way to carry out a collective, for any number of ranks."""

    collective: str
    name: str
    rounds: Rounds

    complexity: Callable[[int, int], Complexity]
    """Its cost, given a size of at least 2 and the arity."""

    chunk_count: Callable[[int], int] = _one_chunk
    """How many chunks it cuts the message into, given the size."""

    single_hop: bool = False
    """Whether every reduction combines all ranks' contributions, so no partial result travels."""

    def schedule(self, position: Position) -> Schedule:
        """The part that the rank at `position` plays."""
        if position.size > 1:
            rounds = [steps for steps in self.rounds(position) if steps]
            return Schedule(self.chunk_count(position.size), rounds)
        if self.collective == "broadcast":
            return Schedule(chunk_count=1, rounds=[])
        # A lone rank's contribution must still become its result, which may be another array.
        return Schedule(chunk_count=1, rounds=[[Reduce((0,), WHOLE)]])


ALGORITHMS = (
    Algorithm("all_reduce", "ring", ring.all_reduce, ring.all_reduce_complexity, _chunk_per_rank),
    Algorithm("all_reduce", "tree", tree.all_reduce, tree.all_reduce_complexity),
    Algorithm(
        "all_reduce",
        "centralized",
        direct.centralized,
        direct.centralized_complexity,
        single_hop=True,
    ),
    Algorithm(
        "all_reduce",
        "recursive_doubling",
        butterfly.recursive_doubling,
        butterfly.recursive_doubling_complexity,
    ),
    Algorithm(
        "all_reduce",
        "rabenseifner",
        butterfly.rabenseifner,
        butterfly.rabenseifner_complexity,
        butterfly.corner_count,
    ),
    Algorithm(
        "all_reduce",
        "double_tree",
        double_tree.all_reduce,
        double_tree.all_reduce_complexity,
        _chunk_per_tree,
    ),
    Algorithm(
        "all_reduce", "one_shot", direct.one_shot, direct.one_shot_complexity, single_hop=True
    ),
    Algorithm(
        "all_reduce",
        "two_shot",
        direct.two_shot,
        direct.two_shot_complexity,
        _chunk_per_rank,
        single_hop=True,
    ),
    Algorithm("reduce", "ring", ring.reduce, ring.reduce_complexity),
    Algorithm("reduce", "tree", tree.reduce, tree.reduce_complexity),
    Algorithm("reduce", "direct", direct.reduce, direct.reduce_complexity, single_hop=True),
    Algorithm(
        "reduce",
        "scatter_gather",
        direct.scatter_gather,
        direct.two_shot_complexity,
        _chunk_per_rank,
        single_hop=True,
    ),
    Algorithm("broadcast", "ring", ring.broadcast, ring.broadcast_complexity, single_hop=True),
    Algorithm("broadcast", "tree", tree.broadcast, tree.broadcast_complexity, single_hop=True),
    Algorithm(
        "broadcast", "direct", direct.broadcast, direct.broadcast_complexity, single_hop=True
    ),
)


def names(collective: str) -> tuple[str, ...]:
    """The names that `find` accepts for `collective`."""
    return tuple(_algorithms_of(collective))


def find(collective: str, name: str) -> Algorithm:
    """The algorithm called `name`, or a `ValueError` that lists the choices."""
    choices = _algorithms_of(collective)
    if name not in choices:
        raise ValueError(
            f"algorithm for {collective} must be one of {', '.join(choices)}, not {name!r}"
        )
    return choices[name]


def _algorithms_of(collective: str) -> dict[str, Algorithm]:
    if collective not in COLLECTIVES:
        raise ValueError(f"collective must be one of {', '.join(COLLECTIVES)}, not {collective!r}")
    return {entry.name: entry for entry in ALGORITHMS if entry.collective == collective}
