"""Translates a placed schedule into the instructions that the compiled engine runs."""

import contextlib
import ctypes
import gc
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping

from hpccoll.native import machine_code
from hpccoll.native.layout import (
    EAGER_HEADER_BYTES,
    FRAME_BYTES,
    Cutting,
    Flag,
    Instruction,
    Opcode,
    Place,
    Program,
)
from hpccoll.native.number_layout import NUMBER
from hpccoll.planning.extent import Extent
from hpccoll.planning.placement import (
    Fold,
    PlacedRound,
    Placement,
    ScratchLayout,
    Span,
    Task,
    Transfer,
    place,
)
from hpccoll.planning.protocol import Protocol
from hpccoll_kernels.cpu import reduction_kernel
from hpccoll_kernels.user_op import UserOp

_INSTRUCTION = struct.Struct(f"{len(Instruction._fields_)}q")


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A long schedule is a million small objects without cycles, which it would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class HostProgram:
    """A `Program`, and the table that it points to."""

    @_collector_paused()
    def __init__(self, task: Task, protocol: Protocol, edges: Mapping[int, int]) -> None:
        """`edges` gives the index on this node of each peer that shared memory reaches."""
        placement = place(task)
        assembler = _Assembler(task, placement, protocol, edges)
        for placed in placement.rounds:
            assembler.add_round(placed)
        count = len(assembler.table) // _INSTRUCTION.size
        self.instructions = (Instruction * count).from_buffer_copy(assembler.table)
        self.task = task
        self.lanes = protocol.lanes
        self.scratch_bytes = assembler.scratch.nbytes
        self._header = Program(
            instructions=ctypes.addressof(self.instructions),
            end=ctypes.addressof(self.instructions) + ctypes.sizeof(self.instructions),
            signature=task.signature,
            detail=task.types_digest,
            itemsize=task.dtype.itemsize,
            widest_itemsize=task.partial_dtype.itemsize,
            chunk_count=placement.chunk_count,
            writes_output=bool(task.output_chunks),
            cutting=task.cutting,
            **protocol._asdict(),
        )
        self.address = ctypes.addressof(self._header)

    def header_for(self, extent: Extent) -> Program:
        """Return a copy of the header that describes one call. `extent` must outlive it."""
        header = Program.from_buffer_copy(self._header)
        header.signature = extent.sign(header.signature)
        header.detail ^= extent.detail
        if (blocks := extent.blocks) is not None:
            header.input_bounds = ctypes.addressof(blocks.input_bounds)
            header.output_bounds = ctypes.addressof(blocks.output_bounds)
            header.input_origin, header.output_origin = blocks.origins(self.task)
            header.agreed_bytes = extent.agreed_bytes(self.task)
        return header


class _Assembler:
    def __init__(
        self, task: Task, placement: Placement, protocol: Protocol, edges: Mapping[int, int]
    ) -> None:
        self.table = bytearray()
        self.scratch = ScratchLayout(protocol.segment_elements, placement)
        self._edges = edges
        self._is_ragged = task.cutting is Cutting.RAGGED
        piece_bytes = protocol.segment_elements * task.partial_dtype.itemsize
        self._has_pieces = task.cutting >= Cutting.PIECES
        self._pieces_per_frame = FRAME_BYTES // piece_bytes
        self._with_header: dict[Opcode, set[int]] = defaultdict(set)
        self._lent, self._borrowed = _find_loans(task, placement, edges)

    def add_round(self, placed: PlacedRound) -> None:
        if self._is_ragged and self._overflows_frame(placed):
            for turn in self._in_turns(placed):
                self._add_round(turn)
        else:
            self._add_round(placed)

    def _overflows_frame(self, placed: PlacedRound) -> bool:
        pieces = {send.span.chunks for send in placed.sends if send.peer in self._edges}
        return len(pieces) > self._pieces_per_frame

    def _in_turns(self, placed: PlacedRound) -> Iterator[PlacedRound]:
        """Cut an all-to-all's round in one over MPI, and one for each distance inside the node.

        The round lists its sends by distance, and its receives too. So the turns are a pairwise
        exchange, which cannot deadlock even with a peer that keeps its round whole.
        """
        receives = list(placed.incoming())
        far_sends = [send for send in placed.sends if send.peer not in self._edges]
        far_receives = [receive for receive in receives if receive.peer not in self._edges]
        yield placed._replace(sends=far_sends, arrivals=[*placed.folds, *far_receives])
        for send, receive in zip(placed.sends, receives, strict=True):
            yield placed._replace(
                sends=[send] if send.peer in self._edges else [],
                arrivals=[receive] if receive.peer in self._edges else [],
            )

    def _add_round(self, placed: PlacedRound) -> None:
        self.scratch.start_round()
        mpi_sends = [send for send in placed.sends if send.peer not in self._edges]
        self._add_mpi(Opcode.MPI_SEND, mpi_sends)
        sends_shared = self._add_shared_sends(placed)
        landings = self._add_mpi_receives(placed)
        if placed.folds and any(placed.overwrites(send.span) for send in mpi_sends):
            self._add(Opcode.MPI_AWAIT_SENDS)
            mpi_sends = []
        for arrival in placed.arrivals:
            if isinstance(arrival, Fold):
                self._add_fold(arrival, landings)
            elif arrival.peer in self._edges:
                is_loan = _key(arrival) in self._lent
                opcode = Opcode.SHARED_COLLECT if is_loan else Opcode.SHARED_RECEIVE
                self._add(opcode, arrival.span, arrival.peer)
        if mpi_sends:
            self._add(Opcode.MPI_AWAIT_SENDS)
        if sends_shared:
            self._add(Opcode.END_ROUND)

    def _add_shared_sends(self, placed: PlacedRound) -> bool:
        pieces: dict[range, int] = {}
        for send in placed.sends:
            if send.peer not in self._edges or _key(send) in self._borrowed:
                continue
            flags = Flag.LOAN if _key(send) in self._lent else Flag.NONE
            if placed.overwrites(send.span):
                flags |= Flag.OVERWRITTEN
            if send.span.chunks in pieces:
                flags |= Flag.REPEAT
            piece = pieces.setdefault(send.span.chunks, len(pieces))
            self._add(Opcode.SHARED_SEND, send.span, send.peer, flags=flags, piece=piece)
        assert not self._has_pieces or len(pieces) <= self._pieces_per_frame
        return bool(pieces)

    def _add_mpi_receives(self, placed: PlacedRound) -> dict[Transfer, int]:
        """Post the round's receives, wait for them, and return where each operand lands."""
        messages = [message for message in placed.incoming() if message.peer not in self._edges]
        landings = self._add_mpi(Opcode.MPI_RECEIVE, messages)
        if messages:
            self._add(Opcode.MPI_AWAIT_RECEIVES)
        return landings

    def _add_mpi(self, opcode: Opcode, messages: list[Transfer]) -> dict[Transfer, int]:
        """Post sends or receives, and return where those that are operands land."""
        # An all-to-all comes here twice for each rank, and looking up an enum's member is slow.
        with_header, is_send = self._with_header[opcode], opcode is Opcode.MPI_SEND
        landing, has_header = Place.LANDING, Flag.HAS_HEADER.value
        landings = {}
        for message in messages:
            peer, span = message
            flags = 0 if peer in with_header else has_header
            with_header.add(peer)
            offset = 0
            if span.place is landing:
                offset = landings[message] = self.scratch.reserve_span(span)
            elif is_send and flags:
                offset = self.scratch.reserve(EAGER_HEADER_BYTES)
            self._add(opcode, span, peer, flags, offset)
        return landings

    def _add_fold(self, fold: Fold, landings: Mapping[Transfer, int]) -> None:
        for operand in fold.operands:
            if isinstance(operand, Span):
                self._add(Opcode.OPERAND, operand)
            elif operand in landings:
                self._add(Opcode.OPERAND, operand.span, scratch_offset=landings[operand])
            else:
                flags = Flag.LOAN if _key(operand) in self._borrowed else Flag.NONE
                self._add(Opcode.SHARED_OPERAND, operand.span, operand.peer, flags=flags)
        self._add(Opcode.REDUCE, fold.target, kernel=_kernel_of(fold))
        for message in fold.messages:
            if message.peer in self._edges:
                self._add(Opcode.SHARED_RELEASE, peer=message.peer)

    def _add(
        self,
        opcode: Opcode,
        span: Span | None = None,
        peer: int = -1,
        flags: int = 0,
        scratch_offset: int = 0,
        piece: int = 0,
        kernel: int = 0,
    ) -> None:
        """Append an `Instruction`'s fields in order, which is much quicker than making one."""
        where = first_chunk = end_chunk = itemsize = 0
        if span is not None:
            where, itemsize = span.place, span.dtype.itemsize
            first_chunk, end_chunk = span.chunks.start, span.chunks.stop
        edge = self._edges.get(peer, 0)
        self.table += _INSTRUCTION.pack(
            opcode,
            flags,
            peer,
            edge,
            where,
            first_chunk,
            end_chunk,
            itemsize,
            scratch_offset,
            piece,
            kernel,
        )


Route = tuple[int, range]  # a peer, and the chunks that go to it or come from it


def _key(message: Transfer) -> Route:
    return message.peer, message.span.chunks


def _find_loans(
    task: Task, placement: Placement, edges: Mapping[int, int]
) -> tuple[set[Route], set[Route]]:
    """Return the round trips that this rank starts, and those that it serves.

    In a single-hop algorithm, a peer that returns the chunks it was sent has reduced them in one
    step. It can write the result over the operand, which saves a copy and a message.
    """
    if not task.algorithm.single_hop or task.cutting is not Cutting.EVEN:
        return set(), set()
    sends = [send for placed in placement.rounds for send in placed.sends if send.peer in edges]
    incoming = [message for placed in placement.rounds for message in placed.incoming()]
    contributed = {_key(send) for send in sends if send.span.place is Place.INPUT}
    returned = {_key(send) for send in sends if send.span.place is not Place.INPUT}
    operands = {_key(message) for message in incoming if message.span.place is Place.LANDING}
    results = {_key(message) for message in incoming if message.span.place is not Place.LANDING}
    return contributed & results, operands & returned


def _kernel_of(fold: Fold) -> int:
    if not fold.op:
        return 0  # a plain copy
    if fold.source_dtype == NUMBER:
        op = "user" if isinstance(fold.op, UserOp) else fold.op
        return machine_code.address_of("runtime.compiled.numbers", f"reduce_{op}")
    return reduction_kernel(fold.op, fold.source_dtype, fold.target.dtype)
