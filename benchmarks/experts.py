"""Compares `dispatch` plus `combine` with a careful NumPy version, and measures their memory.

mpiexec -n 2 python benchmarks/experts.py
"""

import argparse
import tracemalloc
from typing import NamedTuple

import numpy as np
from duel import duel, print_row
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name
from hpccoll.experts import DistributedExpertManager, ExpertParallelismConfig, RoutingDecision

EXPERTS, CHOICES, HIDDEN = 8, 2, 1024
TOKEN_COUNTS = (128, 4096)
ROUTINGS = 4  # taken in turn, since no two steps of training send the same counts
MEMORY_SCALE = 10
MEMORY_SLACK = 1.05  # routings of different sizes are not quite equally balanced


class NumpyHandle(NamedTuple):
    order: np.ndarray
    regrouping: np.ndarray
    sent: np.ndarray  # elements, by rank
    received: np.ndarray
    weights: np.ndarray


class NumpyVersion:
    """Stable argsorts, fancy indexing, `Alltoallv` and `einsum`, with no loop over tokens."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm = comm
        self.local_count = EXPERTS // comm.size
        self.experts = range(comm.rank * self.local_count, (comm.rank + 1) * self.local_count)

    def dispatch(self, tokens: np.ndarray, routing: RoutingDecision) -> tuple[dict, NumpyHandle]:
        choices = routing.expert_indices.ravel()
        order = np.argsort(choices, kind="stable")
        ours = np.bincount(choices, minlength=EXPERTS).reshape(-1, self.local_count)
        theirs = np.empty_like(ours)
        self.comm.Alltoall(ours, theirs)
        sent, received = ours.sum(axis=1) * HIDDEN, theirs.sum(axis=1) * HIDDEN
        rows = self._exchange(tokens[order // CHOICES], sent, received)

        # Rows arrive by rank, and each expert needs its own together.
        expert_of_row = np.repeat(np.tile(self.experts, self.comm.size), theirs.ravel())
        regrouping = np.argsort(expert_of_row, kind="stable")
        batches = np.split(rows[regrouping], np.cumsum(theirs.sum(axis=0))[:-1])
        handle = NumpyHandle(order, regrouping, sent, received, routing.weights)
        return dict(zip(self.experts, batches, strict=True)), handle

    def combine(self, outputs: dict, handle: NumpyHandle) -> np.ndarray:
        by_rank = np.empty((len(handle.regrouping), HIDDEN), np.float32)
        start = 0
        for rows in outputs.values():  # which saves joining them first
            by_rank[handle.regrouping[start : start + len(rows)]] = rows
            start += len(rows)
        returned = self._exchange(by_rank, handle.received, handle.sent)
        by_token = np.empty_like(returned)
        by_token[handle.order] = returned
        return np.einsum("tk,tkh->th", handle.weights, by_token.reshape(-1, CHOICES, HIDDEN))

    def _exchange(self, rows: np.ndarray, sent: np.ndarray, received: np.ndarray) -> np.ndarray:
        out = np.empty((received.sum() // HIDDEN, HIDDEN), np.float32)
        self.comm.Alltoallv([rows, sent], [out, received])
        return out


def new_manager(group: hpccoll.ProcessGroup) -> DistributedExpertManager:
    config = ExpertParallelismConfig(num_experts=EXPERTS, num_experts_per_token=CHOICES)
    return DistributedExpertManager(config, group, None)


def new_routing(random: np.random.Generator, count: int) -> RoutingDecision:
    indices = np.argsort(random.random((count, EXPERTS)), axis=1)[:, :CHOICES]
    return RoutingDecision(indices.copy(), random.random((count, CHOICES), np.float32))


def check(version, tokens: np.ndarray, routing: RoutingDecision) -> None:
    """Expert e multiplies by e + 1, so a row that reaches the wrong one shows."""
    batches, handle = version.dispatch(tokens, routing)
    y = version.combine({expert: rows * (expert + 1) for expert, rows in batches.items()}, handle)
    factors = (routing.weights * (routing.expert_indices + 1)).sum(axis=1, keepdims=True)
    if not np.allclose(y, tokens * factors):
        raise SystemExit(f"{type(version).__name__} is wrong at {len(tokens)} tokens")


def compare(group: hpccoll.ProcessGroup, count: int, samples: int) -> list[float]:
    random = np.random.default_rng(group.rank)
    tokens = random.random((count, HIDDEN), np.float32)
    routings = [new_routing(random, count) for _ in range(ROUTINGS)]

    def contender(version):
        check(version, tokens, routings[0])
        return lambda number: version.combine(
            *version.dispatch(tokens, routings[number % ROUTINGS])
        )

    contenders = [contender(new_manager(group)), contender(NumpyVersion(group.comm))]
    return duel(contenders, calls=ROUTINGS, samples=samples)


def peak_memory(group: hpccoll.ProcessGroup, count: int) -> float:
    """Return the most that any rank allocated, results included, over the size of its tokens."""
    random = np.random.default_rng(group.rank)
    tokens, routing = random.random((count, HIDDEN), np.float32), new_routing(random, count)
    manager = new_manager(group)
    tracemalloc.start()
    manager.combine(*manager.dispatch(tokens, routing))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return group.all_reduce(peak / tokens.nbytes, "max")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=21)
    samples = parser.parse_args().samples
    world = hpccoll.init()
    if EXPERTS % world.size:
        raise SystemExit(f"the NumPy version needs a number of ranks that divides {EXPERTS}")

    # First, while no memory is left over from earlier calls to hide what these need.
    counts = TOKEN_COUNTS[-1], TOKEN_COUNTS[-1] * MEMORY_SCALE
    small, large = (peak_memory(world, count) for count in counts)
    if world.rank == 0:
        print(
            f"Peak memory over the tokens': {small:.2f} at {counts[0]}, {large:.2f} at {counts[1]}"
        )
    if large > small * MEMORY_SLACK:
        raise SystemExit("memory grows faster than the tokens")

    if world.rank == 0:
        print(f"{library_name()}: speed-up (hpccoll's microseconds)")
        print("| tokens |", " | ".join(map(str, TOKEN_COUNTS)), "| mean | worst |")
    print_row("dispatch + combine", [compare(world, count, samples) for count in TOKEN_COUNTS])


if __name__ == "__main__":
    main()
