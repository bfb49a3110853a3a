"""A placed schedule, with the scratch offsets and kernels that it needs on a GPU."""

from typing import NamedTuple

from hpccoll.native.cuda_runtime import Kernel
from hpccoll.native.layout import Cutting, Place
from hpccoll.planning.placement import (
    PlacedRound,
    Reduction,
    ScratchLayout,
    Span,
    Task,
    Transfer,
    place,
    whole_granules,
)

MIB = 1024 * 1024
# A segment costs tens of microseconds in Python and the driver, so it must be large. But staging
# has more steps to overlap, and each is slower, so it gains from smaller ones.
DIRECT_SEGMENT_BYTES = 32 * MIB
STAGED_SEGMENT_BYTES = 4 * MIB
SMALLEST_SEGMENT_BYTES = 64 * 1024
DEVICE_CHANNELS = 2


class Slot(NamedTuple):
    """A span, and for a landing its offset in the channel's device scratch."""

    span: Span
    offset: int = 0


class Message(NamedTuple):
    peer: int
    slot: Slot
    pinned_offset: int


class Launch(NamedTuple):
    kernel: Kernel | None  # None copies the one operand
    operands: list[Slot]
    target: Slot


class DeviceRound(NamedTuple):
    sends: list[Message]
    downloads: list[Message]  # one of the sends for each distinct payload
    receives: list[Message]
    launches: list[Launch]
    overwrites_sends: bool


class DeviceProgram:
    def __init__(self, task: Task, is_direct: bool) -> None:
        self.task = task
        self.is_direct = is_direct
        self.segment_elements = segment_elements(task, is_direct)
        placement = place(task)
        self.cutting = placement.cutting
        self.chunk_count = placement.chunk_count
        self._device = ScratchLayout(self.segment_elements, placement)
        self._pinned = ScratchLayout(self.segment_elements, placement, holds_partials=False)
        self.compiled_for: set[int] = set()  # devices
        self.rounds = [self._round(placed) for placed in placement.rounds]
        self.device_bytes = self._device.nbytes
        self.pinned_bytes = 0 if is_direct else self._pinned.nbytes
        # Each peer with one of its spans, which in an all-to-all is the only one.
        self.receivers = {sent.peer: sent.slot.span for r in self.rounds for sent in r.sends}
        self.senders = {due.peer: due.slot.span for r in self.rounds for due in r.receives}

    def _round(self, placed: PlacedRound) -> DeviceRound:
        self._device.start_round()
        self._pinned.start_round()
        downloads: dict[Span, Message] = {}
        for send in placed.sends:
            if send.span not in downloads:
                downloads[send.span] = self._message(send)
        receives = {transfer: self._message(transfer) for transfer in placed.incoming()}
        return DeviceRound(
            sends=[downloads[send.span]._replace(peer=send.peer) for send in placed.sends],
            downloads=list(downloads.values()),
            receives=list(receives.values()),
            launches=[self._launch(reduction, receives) for reduction in placed.reductions],
            overwrites_sends=any(placed.overwrites(span) for span in downloads),
        )

    def _message(self, transfer: Transfer) -> Message:
        span = transfer.span
        offset = self._device.reserve_span(span) if span.place is Place.LANDING else 0
        return Message(transfer.peer, Slot(span, offset), self._pinned.reserve_span(span))

    def _launch(self, reduction: Reduction, receives: dict[Transfer, Message]) -> Launch:
        kernel = None
        if reduction.op is not None:
            kernel = Kernel(
                reduction.op,
                reduction.source_dtype,
                reduction.target.dtype,
                self.task.position.size,
            )
        operands = [
            receives[operand].slot if isinstance(operand, Transfer) else Slot(operand)
            for operand in reduction.operands
        ]
        return Launch(kernel, operands, Slot(reduction.target))


def segment_elements(task: Task, is_direct: bool) -> int:
    """Share the segment's bytes among the whole messages that a rank may hold at once."""
    segment_bytes = DIRECT_SEGMENT_BYTES if is_direct else STAGED_SEGMENT_BYTES
    held = task.position.size if task.cutting >= Cutting.PIECES else task.fan_in
    segment_bytes = max(segment_bytes // held, SMALLEST_SEGMENT_BYTES)
    return whole_granules(segment_bytes // task.partial_dtype.itemsize)
