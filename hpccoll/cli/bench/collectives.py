"""What the benchmark needs to know about each call. Sizes and factors are nccl-tests'."""

from typing import NamedTuple

from hpccoll.schedules.collectives import ALL_REDUCE, COLLECTIVES, EXCLUSIVE_SCAN, Collective, Part
from hpccoll.schedules.steps import others_share


class Benchmark(NamedTuple):
    """A call that can be timed. Sizes and bus factors are nccl-tests'."""

    collective: Collective | None  # whose algorithms it runs; None for a point-to-point call
    has_data: bool = True

    @property
    def has_op(self) -> bool:
        return self.has_data and self.collective is not None and self.collective.has_op

    @property
    def has_root(self) -> bool:
        return self.collective is not None and self.collective.has_root

    @property
    def has_blocks(self) -> bool:
        return self.collective is not None and self.collective.has_counts

    def bus_factor(self, size: int) -> float:
        """Scales a rate to what a link must carry, so that group sizes can be compared."""
        if self.collective is ALL_REDUCE:
            return 2 * others_share(size)
        return others_share(size) if self.has_blocks else 1

    def usable_count(self, count: int, size: int) -> int:
        """Round up to equal blocks, which MPI's plain calls need."""
        if not self.has_data:
            return 0
        return -(-count // size) * size if self.has_blocks else count

    def lengths(self, count: int, size: int) -> tuple[int, int]:
        """Those of the input and the output. A collective without blocks works in place."""
        if self.collective is None:
            return count, count
        if not self.has_blocks:
            return count, 0
        length = {Part.ALL_BLOCKS: count, Part.OWN_BLOCK: count // size}
        return length[self.collective.reads], length[self.collective.writes]


BENCHMARKS = {
    **{
        collective.name: Benchmark(collective)
        for collective in sorted(COLLECTIVES.values(), key=lambda each: each.has_counts)
        if collective is not EXCLUSIVE_SCAN  # which is an option of scan
    },
    "all_reduce_many": Benchmark(ALL_REDUCE),
    "barrier": Benchmark(ALL_REDUCE, has_data=False),
    "sendrecv": Benchmark(None),
}
