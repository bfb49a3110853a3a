"""Times contenders in turn, in one run, and gives the medians of the slowest rank."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI
from speedups import markdown_row, speedup_cells

from hpccoll.cli.bench.trial import BATCH_CALLS, TIMED_ALONE_FROM_BYTES, slowest

WARM_UP_SAMPLES = 3

Contender = Callable[[int], object]  # takes the number of the call, from which to pick a root


def calls_per_sample(nbytes: int) -> int:
    return 1 if nbytes >= TIMED_ALONE_FROM_BYTES else BATCH_CALLS


def duel(
    contenders: Sequence[Contender],
    *,
    calls: int = 1,
    samples: int = 21,
    prepare: Callable[[], object] = lambda: None,
) -> list[float]:
    """Return each contender's seconds per call. `prepare` runs, untimed, before every sample."""
    comm = MPI.Intracomm(MPI.COMM_WORLD)
    seconds = np.zeros((WARM_UP_SAMPLES + samples, len(contenders)))
    for sample, row in enumerate(seconds):
        numbers = range(sample * calls, (sample + 1) * calls)
        for index, contender in enumerate(contenders):
            prepare()
            comm.Barrier()
            start = time.perf_counter()
            for number in numbers:
                contender(number)
            row[index] = (time.perf_counter() - start) / calls
    medians: list[float] = np.median(slowest(comm, seconds[WARM_UP_SAMPLES:]), axis=0).tolist()
    return medians


def print_row(name: str, pairs: Sequence[Sequence[float]]) -> None:
    """Print speed-ups, from pairs of hpccoll's seconds and the peer's, as a Markdown row."""
    if MPI.COMM_WORLD.rank == 0:
        print(markdown_row([name, *speedup_cells(pairs)]), flush=True)
