"""What the benchmark needs to know about each call. Sizes and factors are nccl-tests'."""

from collections.abc import Callable
from typing import NamedTuple

from hpccoll.schedules.steps import others_share


def _whole(_size: int) -> float:
    return 1


def _there_and_back(size: int) -> float:
    return 2 * others_share(size)


class Benchmark(NamedTuple):
    schedules: str | None  # the collective whose algorithms it can run
    bus_factor: Callable[[int], float] = _whole
    reduces: bool = False
    is_rooted: bool = False
    # How much of the whole message each array holds: "whole", "block", or "none" when in place.
    x: str = "whole"
    out: str = "none"

    def usable_count(self, count: int, size: int) -> int:
        """Round up to equal blocks, which MPI's plain calls need."""
        if self.x == "none":
            return 0
        has_blocks = self.bus_factor is others_share
        return -(-count // size) * size if has_blocks else count

    def lengths(self, count: int, size: int) -> tuple[int, int]:
        length = {"whole": count, "block": count // size, "none": 0}
        return length[self.x], length[self.out]


BENCHMARKS = {
    "all_reduce": Benchmark("all_reduce", _there_and_back, reduces=True),
    "reduce": Benchmark("reduce", reduces=True, is_rooted=True),
    "broadcast": Benchmark("broadcast", is_rooted=True),
    "scan": Benchmark("scan", reduces=True),
    "all_gather": Benchmark("all_gather", others_share, x="block", out="whole"),
    "gather": Benchmark("gather", others_share, is_rooted=True, x="block", out="whole"),
    "scatter": Benchmark("scatter", others_share, is_rooted=True, out="block"),
    "reduce_scatter": Benchmark("reduce_scatter", others_share, reduces=True, out="block"),
    "all_to_all": Benchmark("all_to_all", others_share, out="whole"),
    "all_reduce_many": Benchmark("all_reduce", _there_and_back, reduces=True),
    "barrier": Benchmark("all_reduce", x="none"),
    "sendrecv": Benchmark(None, out="whole"),
}
