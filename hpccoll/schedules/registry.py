"""Every algorithm, by collective and name. Selection, the command line and the tests read this."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from hpccoll.schedules.algorithms import (
    bisection,
    bruck,
    direct,
    fixed_order,
    prefix,
    ring,
    tree,
)
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.steps import WHOLE, Complexity, Cut, Hop, Position, Rounds, Schedule, copy


def _one_chunk(size: int) -> int:
    return 1


def _chunk_per_rank(size: int) -> int:
    return size


def _chunk_per_tree(size: int) -> int:
    return tree.TREE_COUNT


class Algorithm(NamedTuple):
    """One way to carry out a collective, for any number of ranks."""

    collective: str
    name: str
    rounds: Rounds

    complexity: Callable[[int, int], Complexity] | None = None
    """Its cost, given a size of at least 2 and the arity. Two-level algorithms have no formula."""

    chunk_count: Callable[[int], int] = _one_chunk
    """How many chunks it cuts the message into, given the size."""

    single_hop: bool = False
    """Whether every reduction combines all ranks' contributions, so no partial result travels."""

    cut: Cut = Cut.EVEN

    hops: Callable[[int], list[Hop]] | None = None
    """A rank's hops. The blocks that they carry skip `rounds` if they have up to `short_bytes`."""

    short_bytes: int = 0

    def schedule(self, position: Position) -> Schedule:
        """The part that the rank at `position` plays."""
        if position.size > 1:
            rounds = [steps for steps in self.rounds(position) if steps]
            return Schedule(self.chunk_count(position.size), rounds)
        if not COLLECTIVES[self.collective].output_chunks(position, chunk_count=1):
            return Schedule(chunk_count=1, rounds=[])
        # A lone rank's contribution must still become its result, which may be another array.
        return Schedule(chunk_count=1, rounds=[[copy(position, WHOLE)]])


def on_blocks(
    collective: str,
    name: str,
    rounds: Rounds,
    complexity: Callable[[int, int], Complexity] | None,
    cut: Cut,
) -> Algorithm:
    """An algorithm whose chunk j is rank j's block."""
    single_hop = not COLLECTIVES[collective].has_op or name == "direct"
    return Algorithm(collective, name, rounds, complexity, _chunk_per_rank, single_hop, cut)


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
        bisection.recursive_doubling,
        bisection.recursive_doubling_complexity,
    ),
    Algorithm(
        "all_reduce",
        "rabenseifner",
        bisection.rabenseifner,
        bisection.rabenseifner_complexity,
        bisection.corner_count,
    ),
    Algorithm(
        "all_reduce",
        "double_tree",
        tree.double_tree,
        tree.double_tree_complexity,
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
    Algorithm("reduce", "bruck", bruck.reduce, bruck.reduce_complexity, bruck.chunk_per_other_rank),
    Algorithm("broadcast", "ring", ring.broadcast, ring.broadcast_complexity, single_hop=True),
    Algorithm("broadcast", "tree", tree.broadcast, tree.broadcast_complexity, single_hop=True),
    Algorithm(
        "broadcast", "direct", direct.broadcast, direct.broadcast_complexity, single_hop=True
    ),
    Algorithm(
        "broadcast",
        "bruck",
        bruck.broadcast,
        bruck.broadcast_complexity,
        bruck.chunk_per_other_rank,
        single_hop=True,
    ),
    on_blocks("all_gather", "direct", direct.all_gather, direct.blocks_complexity, Cut.PIECES),
    on_blocks("all_gather", "ring", ring.all_gather, ring.all_gather_complexity, Cut.PIECES),
    on_blocks(
        "all_gather",
        "recursive_doubling",
        bisection.all_gather,
        bisection.all_gather_complexity,
        Cut.WINDOW,
    ),
    on_blocks("all_gather", "bruck", bruck.all_gather, bruck.all_gather_complexity, Cut.WINDOW),
    on_blocks("gather", "direct", direct.gather, direct.blocks_complexity, Cut.PIECES),
    on_blocks("gather", "tree", bisection.gather, bisection.tree_complexity, Cut.WINDOW),
    on_blocks("scatter", "direct", direct.scatter, direct.blocks_complexity, Cut.PIECES),
    on_blocks("scatter", "tree", bisection.scatter, bisection.tree_complexity, Cut.WINDOW),
    on_blocks(
        "reduce_scatter",
        "direct",
        direct.reduce_scatter,
        direct.reduce_scatter_complexity,
        Cut.PIECES,
    ),
    on_blocks(
        "reduce_scatter", "ring", ring.reduce_scatter, ring.reduce_scatter_complexity, Cut.PIECES
    ),
    on_blocks(
        "reduce_scatter",
        "recursive_halving",
        bisection.reduce_scatter,
        bisection.reduce_scatter_complexity,
        Cut.WINDOW,
    ),
    on_blocks(
        "reduce_scatter", "bruck", bruck.reduce_scatter, bruck.reduce_scatter_complexity, Cut.WINDOW
    ),
    on_blocks("all_to_all", "direct", direct.all_to_all, direct.blocks_complexity, Cut.PIECES),
    on_blocks("all_to_all", "pairwise", direct.pairwise, direct.pairwise_complexity, Cut.PIECES),
    on_blocks("all_to_all", "windowed", direct.windowed, direct.windowed_complexity, Cut.PIECES),
    Algorithm("scan", "ring", prefix.chain, ring.reduce_complexity),
    Algorithm("scan", "recursive_doubling", prefix.doubling, prefix.doubling_complexity),
    Algorithm(
        "scan",
        "recursive_halving",
        prefix.halving,
        prefix.halving_complexity,
        prefix.halving_chunk_count,
    ),
    Algorithm("exclusive_scan", "ring", prefix.exclusive_chain, prefix.exclusive_chain_complexity),
    Algorithm(
        "exclusive_scan",
        "recursive_doubling",
        prefix.exclusive_doubling,
        prefix.exclusive_doubling_complexity,
    ),
    Algorithm(
        "exclusive_scan",
        "recursive_halving",
        prefix.exclusive_halving,
        prefix.exclusive_halving_complexity,
        prefix.exclusive_halving_chunk_count,
    ),
)

_REPRODUCIBLE = (
    Algorithm(
        "all_reduce",
        "reproducible",
        fixed_order.all_reduce,
        fixed_order.all_reduce_complexity,
        fixed_order.lane_count,
    ),
    Algorithm(
        "reduce",
        "reproducible",
        fixed_order.reduce,
        fixed_order.reduce_complexity,
        fixed_order.lane_count,
    ),
    on_blocks(
        "reduce_scatter",
        "reproducible",
        fixed_order.reduce_scatter,
        fixed_order.reduce_scatter_complexity,
        Cut.WINDOW,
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


def reproducible(collective: str) -> Algorithm:
    """The algorithm behind `reproducible=True`. It cannot be asked for by name."""
    choices = {entry.collective: entry for entry in _REPRODUCIBLE}
    if collective not in choices:
        raise ValueError(f"reproducible is for {', '.join(choices)}, not {collective!r}")
    return choices[collective]


def _algorithms_of(collective: str) -> dict[str, Algorithm]:
    if collective not in COLLECTIVES:
        raise ValueError(f"collective must be one of {', '.join(COLLECTIVES)}, not {collective!r}")
    return {entry.name: entry for entry in ALGORITHMS if entry.collective == collective}


class Order(Enum):
    """`reproducible=True` is a choice of algorithm, and travels through the library as one."""

    REPRODUCIBLE = auto()
    CONFLICTING = auto()  # asked for together with an algorithm, which is refused in due course


def fix_order(algorithm: object) -> Order:
    return Order.REPRODUCIBLE if algorithm is None else Order.CONFLICTING
