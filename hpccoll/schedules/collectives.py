"""One record per collective: what each rank reads and writes, and whose data a result is made of.

Its arguments follow from those facts, as does whatever else the library must know about it.
"""

from enum import Enum, auto
from typing import NamedTuple

from hpccoll.schedules.steps import Position, chunk


class Part(Enum):
    """How much of the message a rank's array holds. Block j is rank j's."""

    WHOLE = auto()  # of a message that has no blocks
    OWN_BLOCK = auto()
    ALL_BLOCKS = auto()


class Ranks(Enum):
    """Which ranks read an input, or write an output."""

    ALL = auto()
    ROOT = auto()
    ALL_BUT_ROOT = auto()
    ALL_BUT_FIRST = auto()

    def include(self, position: Position) -> bool:
        match self:
            case Ranks.ALL:
                return True
            case Ranks.ROOT:
                return position.rank == position.root
            case Ranks.ALL_BUT_ROOT:
                return position.rank != position.root
            case Ranks.ALL_BUT_FIRST:
                return position.rank > 0


class Result(Enum):
    """Whose data an element of the output is made of."""

    FROM_ROOT = auto()
    FROM_OWNER = auto()  # block j comes from rank j
    REDUCTION = auto()  # of all ranks
    INCLUSIVE_PREFIX = auto()  # the reduction of the ranks up to this one, in rank order
    EXCLUSIVE_PREFIX = auto()  # the same, without this one


class Collective(NamedTuple):
    name: str
    reads: Part
    writes: Part
    result: Result
    readers: Ranks = Ranks.ALL
    writers: Ranks = Ranks.ALL

    @property
    def has_op(self) -> bool:
        return self.result is Result.REDUCTION or self.is_scan

    @property
    def has_root(self) -> bool:
        return Ranks.ROOT in (self.readers, self.writers)

    @property
    def has_counts(self) -> bool:
        """Whether the message is made of blocks, which may differ in length."""
        return self.reads is not Part.WHOLE

    @property
    def is_scan(self) -> bool:
        return self.result in (Result.INCLUSIVE_PREFIX, Result.EXCLUSIVE_PREFIX)

    @property
    def is_personalized(self) -> bool:
        """Whether each pair of ranks has a block of its own, as in an all-to-all.

        Chunk j of the input is then other data than chunk j of the output, and no rank knows the
        lengths of the others' arrays.
        """
        return self.reads is Part.ALL_BLOCKS and self.writes is Part.ALL_BLOCKS

    @property
    def synchronises(self) -> bool:
        """Whether every rank's result needs every rank, so none finishes before all have begun."""
        return not (self.has_root or self.is_scan)

    def agreed_bytes(self, nbytes: int) -> int:
        """The size that a choice of algorithm may go by, since all ranks know it."""
        return 0 if self.is_personalized else nbytes

    def input_chunks(self, position: Position, chunk_count: int) -> range:
        """The chunks that the input array of the rank at `position` holds."""
        return _chunks(self.reads, self.readers, position, chunk_count)

    def output_chunks(self, position: Position, chunk_count: int) -> range:
        """The chunks that the schedule of the rank at `position` writes to its output array."""
        return _chunks(self.writes, self.writers, position, chunk_count)

    def contributors(self, position: Position, chunk_index: int) -> range:
        """The ranks whose data a chunk of the output at `position` is made of."""
        match self.result:
            case Result.FROM_ROOT:
                return range(position.root, position.root + 1)
            case Result.FROM_OWNER:
                return range(chunk_index, chunk_index + 1)
            case Result.REDUCTION:
                return range(position.size)
            case Result.INCLUSIVE_PREFIX:
                return range(position.rank + 1)
            case Result.EXCLUSIVE_PREFIX:
                return range(position.rank)


def _chunks(part: Part, ranks: Ranks, position: Position, chunk_count: int) -> range:
    if not ranks.include(position):
        return range(0)
    return chunk(position.rank) if part is Part.OWN_BLOCK else range(chunk_count)


ALL_REDUCE = Collective("all_reduce", Part.WHOLE, Part.WHOLE, Result.REDUCTION)
REDUCE = Collective("reduce", Part.WHOLE, Part.WHOLE, Result.REDUCTION, writers=Ranks.ROOT)
BROADCAST = Collective(
    "broadcast",
    Part.WHOLE,
    Part.WHOLE,
    Result.FROM_ROOT,
    readers=Ranks.ROOT,
    writers=Ranks.ALL_BUT_ROOT,
)
ALL_GATHER = Collective("all_gather", Part.OWN_BLOCK, Part.ALL_BLOCKS, Result.FROM_OWNER)
GATHER = Collective(
    "gather", Part.OWN_BLOCK, Part.ALL_BLOCKS, Result.FROM_OWNER, writers=Ranks.ROOT
)
SCATTER = Collective(
    "scatter", Part.ALL_BLOCKS, Part.OWN_BLOCK, Result.FROM_ROOT, readers=Ranks.ROOT
)
REDUCE_SCATTER = Collective("reduce_scatter", Part.ALL_BLOCKS, Part.OWN_BLOCK, Result.REDUCTION)
ALL_TO_ALL = Collective("all_to_all", Part.ALL_BLOCKS, Part.ALL_BLOCKS, Result.FROM_OWNER)
SCAN = Collective("scan", Part.WHOLE, Part.WHOLE, Result.INCLUSIVE_PREFIX)
# The first rank's result is the op's identity, which is not a schedule's to write.
EXCLUSIVE_SCAN = Collective(
    "exclusive_scan", Part.WHOLE, Part.WHOLE, Result.EXCLUSIVE_PREFIX, writers=Ranks.ALL_BUT_FIRST
)

# A collective's place here is its code in fingerprints, which traces store.
COLLECTIVES = {
    collective.name: collective
    for collective in (
        ALL_REDUCE,
        REDUCE,
        BROADCAST,
        ALL_GATHER,
        GATHER,
        SCATTER,
        REDUCE_SCATTER,
        ALL_TO_ALL,
        SCAN,
        EXCLUSIVE_SCAN,
    )
}
