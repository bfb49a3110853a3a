"""Translates a placed schedule into the instructions for GPU arrays."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from hpccoll.native.gpu_layout import GPU_CHANNELS, GPU_SEGMENT_BYTES, MIB
from hpccoll.native.layout import AS_FIRST, EAGER_HEADER_BYTES, NEVER, Cutting, Flag, Opcode, Place
from hpccoll.planning.assembler import Assembler, Protocol
from hpccoll.planning.placement import (
    PlacedRound,
    Placement,
    Reduction,
    ScratchLayout,
    Span,
    Task,
    Transfer,
    whole_granules,
)

SMALLEST_SEGMENT_BYTES = 64 * 1024
SEGMENT_BYTES_IN_WINDOWS = 256 * MIB  # nothing is staged, so each further segment only adds waits

KernelOf: TypeAlias = Callable[[Reduction], int]  # the address of its `GpuKernel`


@dataclass(frozen=True, eq=False)
class DeviceTask:
    """What can be planned before the group knows its link between GPUs."""

    task: Task
    is_through_host: bool


def device_protocol(task: Task, is_all_ipc: bool) -> Protocol:
    """Share the segment's bytes among the whole messages that a rank may hold at once."""
    held = task.position.size if task.cutting >= Cutting.PIECES else task.fan_in
    segment_bytes = max(GPU_SEGMENT_BYTES // held, SMALLEST_SEGMENT_BYTES)
    itemsize = task.partial_dtype.itemsize
    # In a two-shot every rank sees whether any has copied, and the segments do not change its bits.
    may_grow = is_all_ipc and task.algorithm.name == "two_shot"
    return Protocol(
        whole_granules(segment_bytes // itemsize),
        GPU_CHANNELS,
        later_elements_in_windows=SEGMENT_BYTES_IN_WINDOWS // itemsize if may_grow else AS_FIRST,
        stream_output_from=NEVER,
    )


class DeviceAssembler(Assembler):
    """`edges` are the peers that CUDA IPC reaches. `scratch` holds only the eager headers."""

    def __init__(
        self,
        placement: Placement,
        protocol: Protocol,
        edges: Mapping[int, int],
        is_cuda_aware: bool,
        kernel_of: KernelOf,
    ) -> None:
        elements = protocol.segment_elements
        super().__init__(ScratchLayout(elements, placement, holds_partials=False), edges)
        self.on_device = ScratchLayout(elements, placement)
        self.pinned = ScratchLayout(elements, placement, holds_partials=False)
        self._is_staged = not is_cuda_aware
        self._kernel_of = kernel_of
        self._has_header: set[tuple[Opcode, int]] = set()

    def add_round(self, placed: PlacedRound) -> None:
        for memory in (self.scratch, self.on_device, self.pinned):
            memory.start_round()
        near_sends = [send for send in placed.sends if send.peer in self.edges]
        far_sends = [send for send in placed.sends if send.peer not in self.edges]
        far_receives = [each for each in placed.incoming() if each.peer not in self.edges]
        self._add_ipc_sends(placed, near_sends)
        landings = self._add_mpi(far_sends, far_receives) if far_sends or far_receives else {}
        if far_sends and not self._is_staged and any(placed.overwrites(s.span) for s in far_sends):
            self.add(Opcode.MPI_AWAIT_SENDS)
        for arrival in placed.arrivals:
            if isinstance(arrival, Reduction):
                self._add_launch(arrival, landings)
            elif arrival.peer in self.edges:
                self._add_launch(Reduction(None, [arrival], arrival.span), landings)
        if far_sends:
            self.add(Opcode.MPI_AWAIT_SENDS)
        # What was sent may be overwritten only after its readers' work.
        for peer in dict.fromkeys(send.peer for send in near_sends):
            self.add(Opcode.IPC_RECLAIM, peer=peer)
            self.add(Opcode.GPU_WAIT, peer=peer)

    def _add_ipc_sends(self, placed: PlacedRound, sends: list[Transfer]) -> None:
        pieces: dict[range, int] = {}
        for opcode in (Opcode.IPC_STAGE, Opcode.IPC_SEND):
            for peer, span in sends:
                if opcode is Opcode.IPC_STAGE and span.chunks in pieces:
                    continue
                piece = pieces.setdefault(span.chunks, len(pieces))
                flags = Flag.OVERWRITTEN if placed.overwrites(span) else Flag.NONE
                self.add(opcode, span, peer, flags, piece=piece)
            if opcode is Opcode.IPC_STAGE and sends:
                self.add(Opcode.GPU_RECORD)

    def _add_mpi(self, sends: list[Transfer], receives: list[Transfer]) -> dict[Transfer, int]:
        """Return where each operand lands."""
        downloads: dict[Span, int] = {}
        for _, span in sends if self._is_staged else ():
            if span not in downloads:
                downloads[span] = self.pinned.reserve_span(span)
                self.add(Opcode.GPU_DOWNLOAD, span, pinned=downloads[span])
        # MPI knows nothing of streams: what it sends must be ready, and what it fills must be free.
        self.add(Opcode.GPU_DRAIN)
        for peer, span in sends:
            flags = self._flags(Opcode.MPI_SEND, peer)
            header = self.scratch.reserve(EAGER_HEADER_BYTES) if flags & Flag.HAS_HEADER else 0
            self.add(Opcode.MPI_SEND, span, peer, flags, header, pinned=downloads.get(span, 0))

        landings, uploads = {}, {}
        for message in receives:
            peer, span = message
            landing = self.on_device.reserve_span(span) if span.place is Place.LANDING else 0
            pinned = self.pinned.reserve_span(span) if self._is_staged else 0
            flags = self._flags(Opcode.MPI_RECEIVE, peer)
            self.add(Opcode.MPI_RECEIVE, span, peer, flags, landing, pinned=pinned)
            landings[message], uploads[message] = landing, pinned
        if receives:
            self.add(Opcode.MPI_AWAIT_RECEIVES)
        for message, pinned in uploads.items() if self._is_staged else ():
            self.add(
                Opcode.GPU_UPLOAD, message.span, scratch_offset=landings[message], pinned=pinned
            )
        return landings

    def _flags(self, opcode: Opcode, peer: int) -> Flag:
        flags = Flag.PINNED if self._is_staged else Flag.ON_DEVICE
        if (opcode, peer) in self._has_header:
            return flags
        self._has_header.add((opcode, peer))
        return flags | Flag.HAS_HEADER

    def _add_launch(self, reduction: Reduction, landings: Mapping[Transfer, int]) -> None:
        near = [message for message in reduction.messages if message.peer in self.edges]
        for operand in reduction.operands:
            if isinstance(operand, Span):
                self.add(Opcode.OPERAND, operand)
            elif operand.peer in self.edges:
                self.add(Opcode.IPC_OPERAND, operand.span, operand.peer)
            else:
                self.add(Opcode.OPERAND, operand.span, scratch_offset=landings[operand])
        for peer, _ in near:
            self.add(Opcode.GPU_WAIT, peer=peer)
        kernel = self._kernel_of(reduction) if reduction.op else 0
        self.add(Opcode.GPU_LAUNCH, reduction.target, kernel=kernel)
        if near:
            self.add(Opcode.GPU_RECORD)
        for peer, span in near:
            self.add(Opcode.IPC_RELEASE, span, peer)
