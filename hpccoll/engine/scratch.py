"""Lays out a lane's scratch memory: partial results first, then what each round needs."""

from hpccoll.engine.layout import CHUNK_GRANULE, LINE_BYTES, Cutting, Place, chunk_elements
from hpccoll.engine.placement import Fold, Placement, Span


def round_up(nbytes: int, multiple: int) -> int:
    return -(-nbytes // multiple) * multiple


def whole_granules(elements: int) -> int:
    """Round a segment down, so that the next one is as well aligned as the first."""
    return elements - elements % CHUNK_GRANULE


def _partial_spans(placement: Placement) -> list[Span]:
    arrivals = (arrival for placed in placement.rounds for arrival in placed.arrivals)
    targets = (each.target if isinstance(each, Fold) else each.span for each in arrivals)
    return [span for span in targets if span.place is Place.PARTIAL]


class ScratchLayout:
    def __init__(
        self, segment_elements: int, placement: Placement, holds_partials: bool = True
    ) -> None:
        self._segment_elements = segment_elements
        self._chunk_elements = segment_elements  # any one block may fill a segment
        if placement.cutting is Cutting.EVEN:
            self._chunk_elements = chunk_elements(segment_elements, placement.chunk_count)
        partials = _partial_spans(placement) if holds_partials else []
        itemsize = max((span.dtype.itemsize for span in partials), default=0)
        segments = placement.chunk_count if placement.cutting is Cutting.PIECES else 1
        self._partial_bytes = round_up(segments * segment_elements * itemsize, LINE_BYTES)
        self._used = self._partial_bytes
        self.nbytes = self._used

    def start_round(self) -> None:
        self._used = self._partial_bytes

    def reserve(self, nbytes: int) -> int:
        """Return the offset of `nbytes` that nothing else in this round uses."""
        offset = self._used
        self._used += round_up(nbytes, LINE_BYTES)
        self.nbytes = max(self.nbytes, self._used)
        return offset

    def reserve_span(self, span: Span) -> int:
        elements = min(len(span.chunks) * self._chunk_elements, self._segment_elements)
        return self.reserve(elements * span.dtype.itemsize)
