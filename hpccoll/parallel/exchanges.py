"""Collectives paired with what they do to a gradient, for arrays of any library."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from hpccoll.arrays.counts import split_evenly
from hpccoll.arrays.libraries import copy_of, library_of, new_empty
from hpccoll.group.process_group import ProcessGroup
from hpccoll.parallel.replicas import require_whole


class Exchange(NamedTuple):
    """A linear map and its transpose. Neither writes to its argument."""

    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any]

    def transposed(self) -> "Exchange":
        return Exchange(self.backward, self.forward)


def unchanged(x: Any) -> Any:
    return x


NO_EXCHANGE = Exchange(unchanged, unchanged)


class Partition:
    """An axis of `length` elements, divided among a group's ranks as `array_split` divides it.

    In its exchanges, a value that every rank holds is one value, and every rank has its gradient.
    """

    def __init__(self, group: ProcessGroup, length: int) -> None:
        self.group = group
        self.counts = split_evenly(length, group.size)
        self.count = self.counts[group.rank]
        self.start = sum(self.counts[: group.rank])

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a model uses the same group

    def own_part(self, whole: Any, axis: int = -1) -> Any:
        library = library_of(whole)
        rows = library.moveaxis(whole, axis, 0)[self.start : self.start + self.count]
        return copy_of(library.moveaxis(rows, 0, axis))

    def join(self, part: Any, axis: int = -1) -> Any:
        library = library_of(part)
        rows = self.group.all_gather(library.moveaxis(part, axis, 0), counts=self.counts)
        return copy_of(library.moveaxis(rows, 0, axis))

    def add_up(self, term: Any) -> Any:
        return self.group.all_reduce(term, out=new_empty(term, term.shape))

    def share(self, whole: Any) -> Any:
        require_whole(self.group, whole)
        return whole

    def scatter(self, whole: Any) -> Any:
        return self.own_part(self.share(whole))

    def gathering(self) -> Exchange:
        """From parts of the last axis to the whole on every rank. Its transpose scatters."""
        return Exchange(self.join, self.scatter)

    def summing(self) -> Exchange:
        """From a term on each rank to the sum on every rank. Its transpose hands out copies."""
        return Exchange(self.add_up, self.share)
