"""Translates a placed schedule into the instructions that the compiled engine runs."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from hpccoll.native import machine_code
from hpccoll.native.layout import (
    AS_FIRST,
    CHANNELS,
    EAGER_HEADER_BYTES,
    NEVER,
    NO_PEER,
    STAGING_BYTES,
    Cutting,
    Flag,
    Instruction,
    Opcode,
    Place,
    Program,
    Route,
)
from hpccoll.native.linux import has_split_last_level_cache
from hpccoll.native.post_layout import NUMBER
from hpccoll.planning.placement import (
    PlacedHop,
    PlacedRound,
    Placement,
    Reduction,
    ScratchLayout,
    Span,
    Task,
    Transfer,
    place,
    whole_granules,
)
from hpccoll.schedules.collectives import ALL_GATHER, ALL_TO_ALL, Part
from hpccoll.schedules.steps import Position
from hpccoll_kernels.cpu import reduction_kernel
from hpccoll_kernels.user_op import UserOp

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from hpccoll.transport.links import Links

KIB = 1024
# A shared-memory message of this size is still in the cache when it is read, and hides the flags.
SHARED_MESSAGE_BYTES = 32 * KIB
# Below this, copying a message costs less than waiting for its receiver to finish with it.
WINDOW_FROM_BYTES = 4 * KIB
STREAM_FROM_BYTES = 4 * KIB
STREAM_OUTPUT_FROM_BYTES = 4096 * KIB
# A pair has few messages under way, so longer ones stay in the cache.
PAIR = 2
PAIR_LATER_BYTES = 128 * KIB  # once short segments have filled the pipeline
PAIR_PIECE_BYTES = {ALL_GATHER: 64 * KIB, ALL_TO_ALL: 128 * KIB}
# It repays a system call, and a staging buffer of that size still fits the cache.
SINGLE_COPY_PIECE_BYTES = 256 * KIB
SINGLE_COPY_FROM_BYTES = SINGLE_COPY_PIECE_BYTES // 2
CHANNELS_ON_ONE_LINK = 2
MPI_SEGMENT_BYTES = 1024 * KIB
# A rank that hears from all others at once keeps this much of their data on each channel.
FAN_IN_BYTES = 2048 * KIB
SMALLEST_SEGMENT_BYTES = 4 * KIB


class Protocol(NamedTuple):
    """`layout.Program` explains the fields."""

    segment_elements: int
    channels: int
    later_elements: int = AS_FIRST
    later_elements_in_windows: int = AS_FIRST
    window_from: int = NEVER
    single_copy_from: int = NEVER
    stream_from: int = NEVER
    stream_output_from: int = STREAM_OUTPUT_FROM_BYTES


class Adjustments(NamedTuple):
    """What tuning asks for, within what the links can do. None leaves it to the built-in rule."""

    segment_bytes: int | None = None
    single_copy: bool | None = None
    streaming_stores: bool | None = None


UNADJUSTED = Adjustments()


def choose_protocol(task: Task, links: Links, wanted: Adjustments = UNADJUSTED) -> Protocol:
    if not links.shared_memory:
        segment_bytes = wanted.segment_bytes or MPI_SEGMENT_BYTES
        return Protocol(_elements(task, segment_bytes), CHANNELS_ON_ONE_LINK)
    # Refilling a buffer that a distant core has just read means taking back every line of it.
    # Streaming stores do not wait for that. A staging buffer that is lent comes back by itself.
    is_one_way = task.chunk_count == 1 or task.cutting is not Cutting.EVEN
    may_stream = is_one_way and has_split_last_level_cache()
    stream_output_from = STREAM_OUTPUT_FROM_BYTES
    if wanted.streaming_stores is not None:
        may_stream = may_stream and wanted.streaming_stores
        stream_output_from = STREAM_FROM_BYTES if wanted.streaming_stores else NEVER
    # Where all ranks send and receive at once, two copies cannot be shared between two cores.
    is_exchange = task.collective.writes is Part.ALL_BLOCKS and not task.collective.has_root
    wants_one_copy = links.prefers_single_copy if wanted.single_copy is None else wanted.single_copy
    copies_once = is_exchange and links.single_copy and wants_one_copy
    single_copy_from = SMALLEST_SEGMENT_BYTES if wanted.single_copy else SINGLE_COPY_FROM_BYTES

    segment_bytes = STAGING_BYTES // _payloads_per_staging(task, links)
    later = later_in_windows = AS_FIRST
    if wanted.segment_bytes:
        segment_bytes = min(segment_bytes, wanted.segment_bytes)
    elif copies_once:
        segment_bytes = min(segment_bytes, SINGLE_COPY_PIECE_BYTES)
    elif not links.mpi:
        segment_bytes = min(segment_bytes, _first_bytes_in_node(task))
        later, later_in_windows = _later_elements_in_node(task)
    return Protocol(
        _elements(task, segment_bytes),
        CHANNELS if links.mpi else CHANNELS_ON_ONE_LINK,
        later_elements=later,
        later_elements_in_windows=later_in_windows,
        window_from=WINDOW_FROM_BYTES,
        single_copy_from=single_copy_from if copies_once else NEVER,
        stream_from=STREAM_FROM_BYTES if may_stream else NEVER,
        stream_output_from=stream_output_from,
    )


def _elements(task: Task, segment_bytes: int) -> int:
    fair_share = max(FAN_IN_BYTES // task.fan_in, SMALLEST_SEGMENT_BYTES)
    return whole_granules(min(segment_bytes, fair_share) // task.partial_dtype.itemsize)


def _first_bytes_in_node(task: Task) -> int:
    if task.position.size == PAIR and task.collective in PAIR_PIECE_BYTES:
        return PAIR_PIECE_BYTES[task.collective]
    messages = task.chunk_count if task.cutting <= Cutting.WINDOW else 1
    return SHARED_MESSAGE_BYTES * messages


def _later_elements_in_node(task: Task) -> tuple[int, int]:
    """Return their length if some rank has copied a message, and if none has."""
    if task.algorithm.name == "two_shot":  # in which every rank sees whether any rank has copied
        return AS_FIRST, _elements(task, STAGING_BYTES)
    only_moves_pieces = task.cutting is Cutting.PIECES and task.op is None
    goes_one_way = task.chunk_count == 1 and not task.collective.synchronises
    if task.position.size == PAIR and (only_moves_pieces or goes_one_way):
        elements = _elements(task, PAIR_LATER_BYTES)
        return elements, elements
    return AS_FIRST, AS_FIRST


def _payloads_per_staging(task: Task, links: Links) -> int:
    """A direct algorithm that deals blocks out has a piece for each neighbour in one round."""
    deals = task.collective.reads is Part.ALL_BLOCKS
    return max(links.largest_node - 1, 1) if deals and task.algorithm.name == "direct" else 1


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


class Assembler:
    """Collects instructions. `edges` gives the local rank of each peer that is not left to MPI."""

    def __init__(self, scratch: ScratchLayout, edges: Mapping[int, int]) -> None:
        self.table = bytearray()
        self.tables: list[NDArray[np.int64]] = []  # that instructions point at
        self.scratch = scratch
        self.edges = edges

    def add_round(self, placed: PlacedRound) -> None:
        raise NotImplementedError

    def add(
        self,
        opcode: Opcode,
        span: Span | None = None,
        peer: int = NO_PEER,
        flags: int = 0,
        scratch_offset: int = 0,
        piece: int = 0,
        kernel: int = 0,
        pinned: int = 0,
    ) -> None:
        """Append an `Instruction`'s fields in order, which is much quicker than making one."""
        where = (0, 0, 0, 0)
        if span is not None:
            where = (span.place, span.chunks.start, span.chunks.stop, span.dtype.itemsize)
        edge = self.edges.get(peer, 0)
        self.table += _INSTRUCTION.pack(
            opcode, flags, peer, edge, *where, scratch_offset, piece, kernel, pinned
        )


@_collector_paused()
def assemble(
    task: Task, protocol: Protocol, edges: Mapping[int, int], route: Route = Route.HOST
) -> AssembledProgram:
    """Return the program that works in the host's memory."""
    placement = place(task)
    assembler = _HostAssembler(task, placement, protocol, edges)
    return AssembledProgram(task, placement, protocol, assembler, route)


class AssembledProgram:
    """A `Program`, and the table that it points to."""

    def __init__(
        self,
        task: Task,
        placement: Placement,
        protocol: Protocol,
        assembler: Assembler,
        route: Route,
    ) -> None:
        for placed in placement.rounds:
            assembler.add_round(placed)
        count = len(assembler.table) // _INSTRUCTION.size
        self.instructions = (Instruction * count).from_buffer_copy(assembler.table)
        self.task, self._tables = task, assembler.tables
        self.channels = protocol.channels
        takes_boxes = (
            placement.cutting is Cutting.RAGGED
            and route is Route.HOST
            and len(assembler.edges.keys() - {task.position.rank}) == task.position.size - 1
        )
        # A piece may then have to pass through the scratch.
        self.scratch_bytes = assembler.scratch.nbytes + takes_boxes * protocol.segment_elements
        self.header = Program(
            instructions=ctypes.addressof(self.instructions),
            end=ctypes.addressof(self.instructions) + ctypes.sizeof(self.instructions),
            signature=task.signature,
            detail=task.types_digest,
            itemsize=task.dtype.itemsize,
            widest_itemsize=task.partial_dtype.itemsize,
            chunk_count=placement.chunk_count,
            cutting=task.cutting,
            route=route,
            takes_boxes=takes_boxes,
            short_bytes=task.algorithm.short_bytes,
            **protocol._asdict(),
        )

    def header_for_blocks(self, units: int) -> Program:
        """Return a copy of the header, for a call in which every block is `units` long."""
        header, task = Program.from_buffer_copy(self.header), self.task
        size = task.position.size
        header.bounds = bounds = (ctypes.c_int64 * (size + 1))(
            *(n * units for n in range(size + 1))
        )
        header.input_bounds = header.output_bounds = ctypes.addressof(bounds)
        header.input_origin = task.input_chunks.start * units
        header.output_origin = task.output_chunks.start * units
        if task.cutting is not Cutting.RAGGED:
            header.agreed_bytes = size * units * header.itemsize
        return header


class _HostAssembler(Assembler):
    def __init__(
        self, task: Task, placement: Placement, protocol: Protocol, edges: Mapping[int, int]
    ) -> None:
        # Segments grow further only in windows, where they need no scratch.
        longest = max(protocol.segment_elements, protocol.later_elements)
        super().__init__(ScratchLayout(longest, placement), edges)
        self._is_ragged = task.cutting is Cutting.RAGGED
        piece_bytes = protocol.segment_elements * task.partial_dtype.itemsize
        self._is_barrier = task.collective.has_op and task.op is None
        self._has_pieces = task.cutting >= Cutting.PIECES
        self._pieces_per_staging = STAGING_BYTES // piece_bytes
        self._with_header: dict[Opcode, set[int]] = defaultdict(set)
        self._lent, self._borrowed = _find_remote_reductions(task, placement, edges)
        self._have_hopped: dict[Opcode, set[int]] = defaultdict(set)
        if placement.hops:
            self._add_hops(task.position, placement.hops)

    def _add_hops(self, position: Position, hops: Sequence[PlacedHop]) -> None:
        self.add(Opcode.LIST_INPUT)
        for sent, received in hops:
            for (_, room), places in sent:
                self._add_with_table(Opcode.BUNDLE, room, places)
            for turn in self._turns_of_hop(position, PlacedHop(sent, received)):
                self._add_round(turn)
            self._with_header.clear()  # a header gives a bundle's length, and guards a long block
            listed = 0
            for (_, room), sources in received:
                self.add(Opcode.LIST_BUNDLE, room, scratch_offset=listed, piece=len(sources))
                listed += len(sources)
        sources = np.concatenate([bundle.blocks for bundle in hops[-1].received])
        self._add_with_table(Opcode.DELIVER, None, sources)
        targets = np.concatenate([bundle.blocks for bundle in hops[0].sent])
        self._have_hopped[Opcode.MPI_SEND] = set(targets.tolist())
        self._have_hopped[Opcode.MPI_RECEIVE] = set(sources.tolist())

    def _add_with_table(self, opcode: Opcode, span: Span | None, table: NDArray[np.int64]) -> None:
        self.tables.append(table)
        self.add(opcode, span, piece=len(table), kernel=table.ctypes.data)

    def _turns_of_hop(self, position: Position, hop: PlacedHop) -> list[PlacedRound]:
        """A staging buffer takes one bundle, so a node's ranks exchange them pairwise."""
        rank, size, *_ = position
        turns: dict[int, PlacedRound] = defaultdict(lambda: PlacedRound([], [], False))
        for message, _ in hop.sent:
            if message.peer != rank:
                distance = (message.peer - rank) % size if message.peer in self.edges else 0
                turns[distance].sends.append(message)
        for message, _ in hop.received:
            if message.peer != rank:
                distance = (rank - message.peer) % size if message.peer in self.edges else 0
                turns[distance].arrivals.append(message)
        return [turns[distance] for distance in sorted(turns)]

    def add_round(self, placed: PlacedRound) -> None:
        if self._is_ragged and self._overflows_staging(placed):
            for turn in self._in_turns(placed):
                self._add_round(turn)
        else:
            self._add_round(placed)

    def _overflows_staging(self, placed: PlacedRound) -> bool:
        pieces = {send.span.chunks for send in placed.sends if send.peer in self.edges}
        return len(pieces) > self._pieces_per_staging

    def _in_turns(self, placed: PlacedRound) -> Iterator[PlacedRound]:
        """Cut an all-to-all's round in one over MPI, and one for each distance inside the node.

        The round lists its sends by distance, and its receives too. So the turns are a pairwise
        exchange, which cannot deadlock even with a peer that keeps its round whole.
        """
        receives = list(placed.incoming())
        far_sends = [send for send in placed.sends if send.peer not in self.edges]
        far_receives = [receive for receive in receives if receive.peer not in self.edges]
        yield placed._replace(sends=far_sends, arrivals=[*placed.reductions, *far_receives])
        for send, receive in zip(placed.sends, receives, strict=True):
            yield placed._replace(
                sends=[send] if send.peer in self.edges else [],
                arrivals=[receive] if receive.peer in self.edges else [],
            )

    def _add_round(self, placed: PlacedRound) -> None:
        self.scratch.start_round()
        mpi_sends = [send for send in placed.sends if send.peer not in self.edges]
        self._add_mpi(Opcode.MPI_SEND, mpi_sends)
        sends_shared = self._add_shared_sends(placed)
        landings = self._add_mpi_receives(placed)
        if placed.reductions and any(placed.overwrites(send.span) for send in mpi_sends):
            self.add(Opcode.MPI_AWAIT_SENDS)
            mpi_sends = []
        for arrival in placed.arrivals:
            if isinstance(arrival, Reduction):
                self._add_reduction(arrival, landings)
            elif arrival.peer in self.edges:
                is_remote_reduction = _key(arrival) in self._lent
                opcode = Opcode.SHARED_COLLECT if is_remote_reduction else Opcode.SHARED_RECEIVE
                self.add(opcode, arrival.span, arrival.peer)
        if mpi_sends:
            self.add(Opcode.MPI_AWAIT_SENDS)
        if sends_shared:
            self.add(Opcode.END_ROUND)

    def _add_shared_sends(self, placed: PlacedRound) -> bool:
        pieces: dict[range, int] = {}
        for send in placed.sends:
            if send.peer not in self.edges or _key(send) in self._borrowed:
                continue
            flags = Flag.REMOTE_REDUCTION if _key(send) in self._lent else Flag.NONE
            if placed.overwrites(send.span):
                flags |= Flag.OVERWRITTEN
            if send.span.chunks in pieces:
                flags |= Flag.REPEAT
            piece = pieces.setdefault(send.span.chunks, len(pieces))
            self.add(Opcode.SHARED_SEND, send.span, send.peer, flags=flags, piece=piece)
        assert not self._has_pieces or len(pieces) <= self._pieces_per_staging
        return bool(pieces)

    def _add_mpi_receives(self, placed: PlacedRound) -> dict[Transfer, int]:
        """Post the round's receives, wait for them, and return where each operand lands."""
        messages = [message for message in placed.incoming() if message.peer not in self.edges]
        landings = self._add_mpi(Opcode.MPI_RECEIVE, messages)
        if messages:
            self.add(Opcode.MPI_AWAIT_RECEIVES)
        return landings

    def _add_mpi(self, opcode: Opcode, messages: list[Transfer]) -> dict[Transfer, int]:
        """Post sends or receives, and return where those that are operands land."""
        # An all-to-all comes here twice for each rank, and looking up an enum's member is slow.
        with_header, is_send = self._with_header[opcode], opcode is Opcode.MPI_SEND
        landing, has_header = Place.LANDING, Flag.HAS_HEADER.value
        have_hopped, unless_short = self._have_hopped[opcode], Flag.UNLESS_SHORT.value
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
            flags |= unless_short if peer in have_hopped else 0
            self.add(opcode, span, peer, flags, offset)
        return landings

    def _add_reduction(self, reduction: Reduction, landings: Mapping[Transfer, int]) -> None:
        shared = [message for message in reduction.messages if message.peer in self.edges]
        # With nothing to combine, each is handed back at once, unless that would be its answer.
        if self._is_barrier and self._borrowed.isdisjoint(map(_key, shared)):
            for message in shared:
                self.add(Opcode.SHARED_RECEIVE, message.span, message.peer)
            return
        for operand in reduction.operands:
            if isinstance(operand, Span):
                self.add(Opcode.OPERAND, operand)
            elif operand in landings:
                self.add(Opcode.OPERAND, operand.span, scratch_offset=landings[operand])
            else:
                flags = Flag.REMOTE_REDUCTION if _key(operand) in self._borrowed else Flag.NONE
                self.add(Opcode.SHARED_OPERAND, operand.span, operand.peer, flags=flags)
        self.add(Opcode.REDUCE, reduction.target, kernel=_kernel_of(reduction))
        for message in shared:
            self.add(Opcode.SHARED_RELEASE, peer=message.peer)


Leg = tuple[int, range]  # a peer, and the chunks that go to it or come from it


def _key(message: Transfer) -> Leg:
    return message.peer, message.span.chunks


def _find_remote_reductions(
    task: Task, placement: Placement, edges: Mapping[int, int]
) -> tuple[set[Leg], set[Leg]]:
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


def _kernel_of(reduction: Reduction) -> int:
    if not reduction.op:
        return 0  # a plain copy
    if reduction.source_dtype == NUMBER:
        op = "user" if isinstance(reduction.op, UserOp) else reduction.op
        return machine_code.address_of(machine_code.NUMBERS, f"reduce_{op}")
    return reduction_kernel(reduction.op, reduction.source_dtype, reduction.target.dtype)
