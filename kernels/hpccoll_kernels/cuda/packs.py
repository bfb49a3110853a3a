"""Finds the part of a reduction that 128-bit loads and stores can reach."""

from collections.abc import Sequence

from hpccoll_kernels.reduction import Reduction

ACCESS_BYTES = 16


class Packing:
    """A pack is the fewest elements that fill whole accesses in both a source and the target."""

    def __init__(self, reduction: Reduction) -> None:
        self._source_itemsize = reduction.source.itemsize
        self._target_itemsize = reduction.target.itemsize
        self.length = ACCESS_BYTES // min(self._source_itemsize, self._target_itemsize)

    def body(self, sources: Sequence[int], target: int, count: int) -> tuple[int, int]:
        """Return where the aligned packs start and stop. Both are 0 if there are none."""
        # The narrower type has just one aligned element in each pack, so it decides.
        if self._source_itemsize < self._target_itemsize:
            start = (-sources[0] % ACCESS_BYTES) // self._source_itemsize
        else:
            start = (-target % ACCESS_BYTES) // self._target_itemsize

        any_address_bits = target + start * self._target_itemsize
        for source in sources:
            any_address_bits |= source + start * self._source_itemsize
        pack_count = (count - start) // self.length
        if any_address_bits % ACCESS_BYTES or pack_count <= 0:
            return 0, 0
        return start, start + pack_count * self.length
