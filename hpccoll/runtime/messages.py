"""Owns the memory behind a group's messages: point to point, and in exchanges with neighbours.

An exchange takes its turn and its number among the group's collectives, but its cost does not
depend on the group's size. Inside a node the sender packs into a shared staging buffer and labels
it, and the receiver unpacks from there: two copies, with no message. Each pair has two buffers each
way, used in turn, and that needs no receipts. A rank refills one only after seeing its neighbour's
next, which was filled after this one had been read. Other neighbours get point-to-point messages.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.buffer import Buffer, dense_strides, host_buffer
from hpccoll.arrays.dtypes import REDUCIBLE, DType, named
from hpccoll.diagnostics import fingerprints
from hpccoll.errors import MismatchError
from hpccoll.native import machine_code
from hpccoll.native.layout import (
    FIRST_USER_TAG,
    LINE_BYTES,
    NEVER,
    Edge,
    Entry,
    Program,
    Status,
    round_up,
)
from hpccoll.native.linux import has_split_last_level_cache
from hpccoll.native.message_layout import (
    LAST_TAG,
    MOST_DTYPES,
    RING_BYTES,
    RINGS,
    TURNS,
    WITHDRAWN,
    KnownDtype,
    Label,
    Line,
    MessageContext,
    Neighbourhood,
    Partner,
    Phase,
    Ring,
    Trait,
    Transfer,
    Turn,
)
from hpccoll.native.post_layout import queue_of
from hpccoll.planning import assembler
from hpccoll.planning.placement import detail_of
from hpccoll.runtime.host import HostEngine, failure
from hpccoll.runtime.scheduler import CompiledOperation
from hpccoll.schedules.algorithms import direct
from hpccoll.schedules.steps import Position, Send
from hpccoll.transport.links import Links
from hpccoll.transport.shm.node import Node, SharedMemory, share

# Within any MPI's counts, and small enough to stage through pooled pinned memory.
PIECE_BYTES = 32 * 1024 * 1024

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


class PointToPoint:
    """It compiles nothing until the first message."""

    def __init__(self, comm: MPI.Intracomm, host: HostEngine, links: Links) -> None:
        self._comm = comm
        self.sent = np.zeros(host.size, np.int64)
        self._edges: list[Edge] = host.fifos.message_fifo_edges() if host.fifos else []
        self._edge_addresses = np.zeros(host.size, np.int64)
        for edge in self._edges:
            self._edge_addresses[edge.rank] = ctypes.addressof(edge)
        self._pen = host.trace.new_pen() if host.trace else None
        self._dtypes = (KnownDtype * MOST_DTYPES)()
        self.context = MessageContext(
            dtypes=ctypes.addressof(self._dtypes),
            engine=host.address,
            edges=self._edge_addresses.ctypes.data,
            rings=host.fifos.rings() if host.fifos and self._edges else 0,
            single_copy=links.single_copy,
            stream_from=assembler.STREAM_FROM_BYTES if has_split_last_level_cache() else NEVER,
            stream_output_from=assembler.STREAM_OUTPUT_FROM_BYTES,
            piece_bytes=PIECE_BYTES,
            pen=0 if self._pen is None else ctypes.addressof(self._pen),
            sent=self.sent.ctypes.data,
        )
        for name in REDUCIBLE.names:
            if name != "bfloat16":  # which is slow to import
                self.code_of(np.dtype(name))

    def new_transfer(self, **fields: int) -> Transfer:
        return Transfer(context=self.load(), **fields)

    def load(self) -> int:
        """Return the address of the context, with its machine code in place."""
        if not self.context.advance:
            self.context.advance = machine_code.address_of(*machine_code.TRANSFERS)
        return ctypes.addressof(self.context)

    def advance(self, transfer: Transfer, nanoseconds: int) -> int:
        return int(_AdvanceFunction(self.context.advance)(ctypes.addressof(transfer), nanoseconds))

    def queue_with_arrival(self) -> int | None:
        """Return the key of the queue that would receive the first envelope that MPI holds."""
        status = MPI.Status()
        if not self._comm.Iprobe(status=status) or status.tag < FIRST_USER_TAG:
            return None
        return queue_of(True, status.source, status.tag - FIRST_USER_TAG, self._comm.size)

    def code_of(self, dtype: DType) -> int | None:
        """Return the number that stands for `dtype`, if any, and tell `post`."""
        if dtype not in REDUCIBLE:
            return None
        code = REDUCIBLE.names.index(dtype.name)
        self._dtypes[code] = KnownDtype(id(named(dtype.name)), dtype.itemsize)
        return code

    def tallies(self) -> tuple[NDArray[np.int64], int]:
        """Count what was sent to each rank, and taken here. Once all is received, they agree."""
        sent = self.sent.copy()
        for edge in self._edges:
            sent[edge.rank] += edge.sent
        return sent, self.context.received + sum(edge.received for edge in self._edges)

    def withdraw_arrays(self) -> None:
        """Keep late peers away from this rank's arrays, which its program may now reuse."""
        for index in range(RINGS if self.context.rings else 0):
            Ring.from_address(self.context.rings + index * RING_BYTES).source = WITHDRAWN


FEWEST_RUNS = 16  # in a line, if the array allows, so that the table is small beside the data

Side = Literal["target", "source"]
Pairs = list[tuple[Buffer, Buffer]]  # each is a target and its source


def table_for(pairs: Pairs, in_order_of: Side) -> "Table":
    """Each pair has one shape and dtype, and is not empty.

    The lines of all pairs are taken in one pass over the side `in_order_of`. Opposite faces of an
    array's innermost axis share their cache lines, which are then fetched only once.
    """
    tables = [_lines_of(target, source, in_order_of) for target, source in pairs]
    lines = np.concatenate([np.empty(0, Line), *tables])
    return Table(lines[np.argsort(lines[in_order_of], kind="stable")], pairs)


class Cells(NamedTuple):
    """Equal parts of an array, at listed offsets in bytes or else `step` apart."""

    first: Buffer  # the part at offset 0
    count: int  # type: ignore[assignment]
    offsets: NDArray[np.int64] | None = None
    step: int = 0

    @classmethod
    def at(cls, array: Buffer, axes: int, indices: NDArray[np.int64]) -> Self:
        """`indices` count through the first `axes`, in C order."""
        offsets = np.zeros(len(indices), np.int64)
        coordinates = np.unravel_index(indices, array.shape[:axes])
        for coordinate, stride in zip(coordinates, array.strides, strict=False):
            offsets += coordinate * stride
        first = array._replace(shape=array.shape[axes:], strides=array.strides[axes:])
        return cls(first, len(indices), offsets)

    def packed(self, address: int) -> "Cells":
        strides = dense_strides(self.first.shape, self.first.dtype.itemsize)
        first = self.first._replace(address=address, strides=strides)
        return Cells(first, self.count, step=first.nbytes)


class Table:
    """Lines for the packer, which runs them in order, and what they point at."""

    def __init__(self, lines: NDArray[Any] | None = None, kept: object = None) -> None:
        self._parts = [np.empty(0, Line) if lines is None else lines]
        self._kept = [kept]

    def add(self, target: Cells, source: Cells | None, kernel: int = 0, divisor: int = 0) -> None:
        """It takes a line for each run of bytes in a cell."""
        source = source or target
        if not target.first.nbytes:
            return
        in_cell = _lines_of(target.first, source.first, "target")
        runs = np.tile(np.arange(in_cell["runs"][0]), len(in_cell))
        lines = np.repeat(in_cell, in_cell["runs"])
        for side, cells in (("target", target), ("source", source)):
            lines[side] += runs * lines[f"{side}_step"]
            lines[f"{side}_step"] = cells.step
            lines[f"{side}_offsets"] = 0 if cells.offsets is None else cells.offsets.ctypes.data
        lines["runs"], lines["kernel"], lines["divisor"] = target.count, kernel, divisor
        lines["itemsize"] = target.first.dtype.itemsize
        self._parts.append(lines)
        self._kept += [target, source]

    def joined(self) -> NDArray[Any]:
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]


def _lines_of(target: Buffer, source: Buffer, in_order_of: Side) -> NDArray[Any]:
    shape = source.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    run_bytes = source.dtype.itemsize
    for axis in sorted(axes, key=lambda axis: source.strides[axis]):
        if target.strides[axis] == source.strides[axis] == run_bytes:
            run_bytes *= shape[axis]
            axes.remove(axis)

    lines = np.zeros(1, Line)
    lines["target"], lines["source"] = target.address, source.address
    lines["runs"], lines["run_bytes"] = 1, run_bytes
    if axes:
        strides = target.strides if in_order_of == "target" else source.strides
        inner = min(axes, key=lambda axis: (-min(shape[axis], FEWEST_RUNS), abs(strides[axis])))
        axes.remove(inner)
        lines["runs"] = shape[inner]
        lines["target_step"], lines["source_step"] = target.strides[inner], source.strides[inner]
    for axis in axes:
        indices = np.tile(np.arange(shape[axis]), len(lines))
        lines = np.repeat(lines, shape[axis])
        lines["target"] += indices * target.strides[axis]
        lines["source"] += indices * source.strides[axis]
    return lines


TAG = LAST_TAG + 1  # which no user can give
ALIGNMENT = 16  # of each piece in a message, which suits every dtype
LABELS_BYTES = LINE_BYTES


class Lengths(NamedTuple):
    """The bytes of the messages to and from a neighbour."""

    sent: int
    received: int


class Outbox(NamedTuple):
    """What one rank writes for one other: a label for each turn, then a staging buffer for each."""

    memory: SharedMemory
    address: int
    buffer_bytes: int

    def buffer(self, turn: int) -> Buffer:
        address = self.address + LABELS_BYTES + turn * self.buffer_bytes
        return host_buffer(np.asarray((ctypes.c_uint8 * self.buffer_bytes).from_address(address)))


class Outboxes(NamedTuple):
    ours: Outbox
    theirs: Outbox


def share_outboxes(
    comm: MPI.Intracomm, node: Node, lengths: Mapping[int, int]
) -> dict[int, Outboxes]:
    """Return outboxes of the given bytes for each partner, or on all ranks none. Collective."""
    places, end = {}, 0
    for peer, nbytes in lengths.items():
        places[peer] = end, round_up(nbytes, LINE_BYTES)
        end += LABELS_BYTES + TURNS * round_up(nbytes, LINE_BYTES)
    all_places = comm.allgather(places)
    # A node cannot map nothing, and it may have no partners where another node has some.
    memory = share(comm, node, max(end, 1)) if any(all_places) else None
    if memory is None:
        return {}

    def outbox(writer: int, reader: int) -> Outbox:
        part = memory.mapping.address + memory.offsets[node.ranks.index(writer)]
        offset, buffer_bytes = all_places[writer][reader]
        return Outbox(memory, part + offset, buffer_bytes)

    return {peer: Outboxes(outbox(comm.rank, peer), outbox(peer, comm.rank)) for peer in lengths}


class NeighbourExchange(CompiledOperation):
    """Advancing it when no run is under way begins one, as the group's next call."""

    def __init__(
        self,
        host: HostEngine,
        entry: Entry,
        point_to_point: PointToPoint,
        lengths: Mapping[int, Lengths],
        outboxes: Mapping[int, Outboxes],
        on_device: bool = False,
    ) -> None:
        """`lengths` are by neighbour. Those without `outboxes` get messages."""
        self._host = host
        self._outboxes, self._lengths = outboxes, lengths
        made_in = host.state.fingerprint.number
        self._name = f"the halo plan that was made in call {made_in}"
        self.steps = direct.neighbours(Position(host.rank, host.size), lengths)
        peers = [step.peer for step in self.steps if isinstance(step, Send)]
        partners = [
            Partner(peer, outboxes[peer].ours.address, outboxes[peer].theirs.address)
            for peer in peers
            if peer in outboxes
        ]
        self._partners = (Partner * len(partners))(*partners)
        self._distant = [peer for peer in peers if peer not in outboxes]
        self._transfers = (Transfer * (2 * len(self._distant)))()
        for index, transfer in enumerate(self._transfers):
            transfer.context = point_to_point.load()
            transfer.peer, transfer.tag = self._distant[index // 2], TAG
            nbytes = lengths[transfer.peer][index % 2]
            transfer.nbytes = transfer.stop = transfer.envelope.nbytes = nbytes
            transfer.envelope.traits = Trait.ON_DEVICE if on_device else Trait.NONE
        self._turns = (Turn * TURNS)()
        self._tables: list[object] = []
        detail = detail_of("halo", made_in)
        signature = fingerprints.with_counts(fingerprints.encode("halo"), detail)
        self._state = Neighbourhood(
            advance=machine_code.address_of(*machine_code.NEIGHBOURS),
            entry=ctypes.addressof(entry),
            program=Program(
                signature=signature,
                detail=detail,
                itemsize=1,
                window_from=NEVER,
                runs_elsewhere=True,
            ),
            sent_bytes=sum(each.sent for each in lengths.values()),
            turns=ctypes.addressof(self._turns),
            partners=ctypes.addressof(self._partners),
            partner_count=len(partners),
            transfers=ctypes.addressof(self._transfers),
            transfer_count=len(self._transfers),
        )
        self.address = ctypes.addressof(self._state)

    def aim(self, peer: int, source: int, target: int) -> None:
        """Say where the messages to and from `peer` lie."""
        index = 2 * self._distant.index(peer)
        self._transfers[index].address, self._transfers[index + 1].address = source, target

    def messages_for(self, peer: int) -> list[tuple[int, int]]:
        """Return, for each turn, where to put what `peer` gets, and where to find what it sends."""
        if peer in self._outboxes:
            ours, theirs = self._outboxes[peer]
            return [
                (ours.buffer(turn).address, theirs.buffer(turn).address) for turn in range(TURNS)
            ]
        source, target = (np.zeros(nbytes, np.uint8) for nbytes in self._lengths[peer])
        self._tables += [source, target]
        self.aim(peer, source.ctypes.data, target.ctypes.data)
        return [(source.ctypes.data, target.ctypes.data)] * TURNS

    def set_tables(self, turn: int, packing: Table, unpacking: Table) -> None:
        out, back = packing.joined(), unpacking.joined()
        self._tables += [packing, unpacking]
        self._turns[turn] = Turn(out.ctypes.data, len(out), back.ctypes.data, len(back))

    def watch(self, arrays: Sequence[Any]) -> None:
        """Have `post` decline the exchange once one of NumPy's `arrays` has changed."""
        watched, words = [array for array in arrays if isinstance(array, np.ndarray)], []
        for array in watched:
            words += [id(array), array.ctypes.data, id(array.dtype), array.ndim]
            words += [*array.shape, *array.strides]
        table = np.array(words, np.int64)
        self._tables += [table, watched, [array.dtype for array in watched]]
        self._state.watched, self._state.watched_count = table.ctypes.data, len(watched)

    def step(self, time_slice: int) -> int:
        if not self._state.is_under_way:
            self._state.stays = False
        return int(_AdvanceFunction(self._state.advance)(self.address, time_slice))

    def failure(self, status: int) -> Exception:
        host = self._host
        if status != Status.MISMATCH:
            return failure(host, status)
        return MismatchError(
            f"ranks disagree about call {host.state.fingerprint.number}, or one before it: rank "
            f"{host.rank} runs {self._name}, but rank {host.state.culprit} runs another plan, "
            "or has made other calls first"
        )

    def progress(self) -> int:
        return self._host.state.progress

    def awaited(self) -> set[int]:
        runs = self._state.runs
        silent = {
            peer
            for peer, outboxes in self._outboxes.items()
            if (Label * TURNS).from_address(outboxes.theirs.address)[runs % TURNS].run != runs
        }
        return silent | {each.peer for each in self._transfers if each.phase != Phase.IDLE}
