"""The plan that fills ghost cells.

All the cells for one neighbour, of all fields, go in one message. Corners go straight to the
diagonal neighbours, so no message waits for another, and `start()` can send them all.
Inside a node, host fields are packed straight into shared memory, and unpacked from there.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable, dense_strides, host_buffer
from hpccoll.arrays.dtypes import BYTE, native, travels_as_is
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics import fingerprints
from hpccoll.group.calls.call import Call
from hpccoll.group.halo_layout import Block, Box, Field, check_block, check_fit, check_halo
from hpccoll.group.mesh_layout import Shape
from hpccoll.group.plan import Plan
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.native.layout import State, round_up
from hpccoll.native.packer_layout import TURNS
from hpccoll.planning.extent import detail_of
from hpccoll.runtime.neighbours import NeighbourCall, Swap, Trays, TrayService, share_trays
from hpccoll.runtime.operation import Job
from hpccoll.runtime.packer import StridedCopies
from hpccoll.runtime.staging import Stage

SIGNATURE = fingerprints.encode("halo")
ALIGNMENT = 16  # of each piece in a message, which suits every dtype
IDLE, RUNNING = State.IDLE.value, State.RUNNING.value

Pairs = list[tuple[Buffer, Buffer]]  # each is a target and its source


class Border(NamedTuple):
    """The pieces that go to one neighbour and those that come from it, in their messages' order.

    The two messages are equally long, but their pieces may differ.
    """

    peer: int
    edges: list[Buffer]
    ghosts: list[Buffer]

    @property
    def nbytes(self) -> int:
        if len(self.edges) == 1:  # it may travel from where it lies, so it cannot be padded
            return self.edges[0].nbytes
        return sum(round_up(edge.nbytes, ALIGNMENT) for edge in self.edges)


class _HaloCall(Call):
    def __init__(
        self, endpoint: Endpoint, fields: Sequence[Buffer], u: Any, borders: Sequence[Border]
    ) -> None:
        """Those of `borders` that are with other ranks are crossed by messages."""
        super().__init__(fields, lambda: u)
        self.endpoint = endpoint
        self._borders = borders
        self._sends_from_device = fields[0].on_device and endpoint.links.cuda_aware
        self._swaps = {
            border.peer: Swap(
                endpoint.point_to_point, border.peer, border.nbytes, self._sends_from_device
            )
            for border in self._borders
            if border.peer != endpoint.host.rank
        }
        made_in = endpoint.host.state.fingerprint.number
        self._detail = detail_of("halo", made_in)
        self._signature = fingerprints.with_counts(SIGNATURE, self._detail)
        self._name = f"the halo plan that was made in call {made_in}"
        self._exchange = NeighbourCall(endpoint.host, list(self._swaps.values()), self._name)
        self._sent_bytes = sum(swap.outgoing.nbytes for swap in self._swaps.values())

    def _take_number(self) -> None:
        self.endpoint.host.begin_elsewhere(self._signature, 0, self._detail, self._sent_bytes)


class CompiledHalo(_HaloCall):
    """Host fields whose bytes can be copied as they are."""

    def __init__(
        self,
        endpoint: Endpoint,
        fields: Sequence[Buffer],
        u: Any,
        borders: Sequence[Border],
        trays: dict[int, Trays],
    ) -> None:
        near = [border for border in borders if border.peer in (endpoint.host.rank, *trays)]
        near_peers = {border.peer for border in near}
        super().__init__(endpoint, fields, u, [b for b in borders if b.peer not in near_peers])
        self._sent_bytes += sum(border.nbytes for border in near if border.peer in trays)
        turns = [_copies_in_turn(turn, near, trays) for turn in range(TURNS)]
        self._service = TrayService(endpoint.host, trays, turns, self._name)

        packing: Pairs = []
        unpacking: Pairs = []
        for border in self._borders:
            source, packed = _new_message(border.edges, border.nbytes)
            target, landed = _new_message(border.ghosts, border.nbytes)
            packing += zip(packed, border.edges, strict=False)
            unpacking += zip(border.ghosts, landed, strict=False)
            self._swaps[border.peer].aim(source, target)
        self._packing, self._unpacking = _compile(packing, unpacking)

    def job(self, stays: bool = False) -> Job:
        self._take_number()
        # Nothing is waited for until both the trays and the messages are on their way.
        is_served = self._service.try_once()
        if self._swaps:
            self._packing.run()
            self._exchange.begin(stays)
            yield self._exchange
            self._unpacking.run()
        yield from self._rest_of_job(is_served)

    def _rest_of_job(self, is_served: bool) -> Job:
        if not is_served:
            yield self._service
        self.endpoint.host.end_elsewhere()

    def run(self) -> None:
        """Bypass the queue if it is empty, and there are no messages."""
        endpoint = self.endpoint
        endpoint.check_usable()
        if self._swaps or not endpoint.queues.is_idle():
            endpoint.run(self.job(stays=True))
            return
        engine = endpoint.host.state
        try:
            self._take_number()
            engine.state = RUNNING  # so that a signal's handler cannot slip a call in
            if self._service.try_unqueued():
                endpoint.host.end_elsewhere()
                engine.state = IDLE
                return
            self._finish_in_queue()
        except BaseException as error:
            endpoint.interrupt(error)
            raise

    @signals.deferred
    def _finish_in_queue(self) -> None:
        self.endpoint.host.state.state = IDLE
        self.endpoint.run(self._rest_of_job(is_served=False))


def _copies_in_turn(
    turn: int, borders: Sequence[Border], trays: dict[int, Trays]
) -> tuple[StridedCopies, StridedCopies]:
    packing: Pairs = []
    unpacking: Pairs = []
    for peer, edges, ghosts in borders:
        if peer in trays:
            packing += zip(_places_in(trays[peer].ours.tray(turn), edges), edges, strict=True)
            unpacking += zip(ghosts, _places_in(trays[peer].theirs.tray(turn), ghosts), strict=True)
        else:  # this rank is its own neighbour
            packing += zip(ghosts, edges, strict=True)
    return _compile(packing, unpacking)


def _compile(packing: Pairs, unpacking: Pairs) -> tuple[StridedCopies, StridedCopies]:
    return StridedCopies(packing, "source"), StridedCopies(unpacking, "target")


def _new_message(pieces: Sequence[Buffer], nbytes: int) -> tuple[int, list[Buffer]]:
    """Return its address, and the pieces' places in it, unless it needs no copy."""
    if len(pieces) == 1 and pieces[0].is_plain:
        return pieces[0].address, []
    memory = host_buffer(np.zeros(nbytes, BYTE))
    return memory.address, _places_in(memory, pieces)


class StagedHalo(_HaloCall):
    """Device fields, and host fields whose elements have to be converted."""

    def job(self) -> Job:
        return self._job(Stage(self.endpoint.comm, self.buffers))

    def _job(self, stage: Stage) -> Job:
        self._take_number()
        yield from stage.ready()
        packing: Pairs = []
        unpacking: Pairs = []
        downloads: Pairs = []
        uploads: Pairs = []
        pinned = []
        for border in self._borders:
            swap = self._swaps.get(border.peer)
            source = stage.temporary(border.nbytes, BYTE)
            target = source if swap is None else stage.temporary(border.nbytes, BYTE)
            packing += zip(_places_in(source, border.edges), border.edges, strict=True)
            unpacking += zip(border.ghosts, _places_in(target, border.ghosts), strict=True)
            if swap is None:
                continue
            if stage.gpu is None or self._sends_from_device:
                swap.aim(source.address, target.address)
                continue
            sent, received = (stage.gpu.borrow(border.nbytes, pinned=True) for _ in range(2))
            pinned += [sent, received]
            downloads.append((source._replace(address=sent.address), source))
            uploads.append((target, target._replace(address=received.address)))
            swap.aim(sent.address, received.address)

        yield from stage.copy(packing + downloads)
        self._exchange.begin(stays=False)
        yield self._exchange
        yield from stage.copy(uploads + unpacking)
        while stage.gpu is not None and pinned:
            stage.gpu.pool.return_memory(pinned.pop(), pinned=True)
        stage.release()
        self.endpoint.host.end_elsewhere()


def _places_in(message: Buffer, pieces: Sequence[Buffer]) -> list[Buffer]:
    """Return a plain array like each piece, laid one after another in the bytes of `message`."""
    places = []
    offset = 0
    for piece in pieces:
        shape, dtype = piece.shape, native(piece.dtype)
        if message.on_device:
            address, strides = message.address + offset, dense_strides(shape, dtype.itemsize)
            place = message._replace(address=address, shape=shape, strides=strides, dtype=dtype)
        else:
            place = host_buffer(np.ndarray(shape, dtype, message.owner, offset))
        places.append(place)
        offset += round_up(piece.nbytes, ALIGNMENT)
    return places


@signals.deferred
def plan_halo(
    group: ProcessGroup, mesh: Shape, u: Any, width: object, periodic: object, corners: object
) -> Plan:
    endpoint = group._state.endpoint
    try:
        halo = check_halo(mesh, width, periodic, corners)
        buffers = _describe_fields(u)
        fields = [Field(name, b.shape, native(b.dtype), b.on_device) for name, b in buffers.items()]
        arrays = list(buffers.values())
        as_is = all(not array.on_device and travels_as_is(array.dtype) for array in arrays)
        block = Block(mesh, halo, fields, is_copied_as_is=as_is)
        check_block(block)
        Stage(endpoint.comm, arrays)  # refuses arrays on different GPUs
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        group.all_gather_object(kind(f"the halo was refused on rank {group.rank}: {error}"))
        raise
    blocks = group.all_gather_object(block)
    for answer in blocks:
        if isinstance(answer, Exception):
            raise answer
    check_fit(blocks)

    borders = _find_borders(block, group.rank, arrays)
    trays = _share_trays(group, blocks, borders)
    dispatcher = group._state.dispatcher
    if as_is:
        call = CompiledHalo(endpoint, arrays, u, borders, trays)
        return _CompiledHaloPlan(group, dispatcher, call)
    return Plan(group, dispatcher, StagedHalo(endpoint, arrays, u, borders))


def _describe_fields(u: Any) -> dict[str, Buffer]:
    is_list = isinstance(u, list | tuple)
    arrays = {f"u[{index}]": array for index, array in enumerate(u)} if is_list else {"u": u}
    buffers = {name: describe(array, name) for name, array in arrays.items()}
    for name, buffer in buffers.items():
        check_writable(buffer, name)
    return buffers


def _find_borders(block: Block, rank: int, fields: Sequence[Buffer]) -> list[Border]:
    halo = block.halo
    borders = []
    for peer, directions in halo.neighbours(block.mesh, rank).items():
        edges = [_cut(f, halo.edge(f.shape, way)) for f in fields for way in directions]
        ghosts = [_cut(f, halo.ghosts(f.shape, way)) for f in fields for way in directions[::-1]]
        borders.append(Border(peer, _not_empty(edges), _not_empty(ghosts)))
    return [border for border in borders if border.edges]


def _share_trays(
    group: ProcessGroup, blocks: Sequence[Block], borders: Sequence[Border]
) -> dict[int, Trays]:
    """Return the trays for each neighbour that can be served through shared memory. Collective."""
    endpoint, node = group._state.endpoint, group._state.topology.local
    if not endpoint.links.shared_memory:
        return {}
    able = {rank for rank in node.ranks if blocks[rank].is_copied_as_is}
    partners = able - {group.rank} if group.rank in able else set()
    lengths = {border.peer: border.nbytes for border in borders if border.peer in partners}
    return share_trays(endpoint.comm, node, lengths)


class _CompiledHaloPlan(Plan):
    _call: CompiledHalo

    def run(self) -> Any:
        if not self._claim_arrays():
            return super().run()  # which refuses it
        self._call.run()
        return self._call.result()


def _cut(field: Buffer, box: Box) -> Buffer:
    for axis, (start, stop) in enumerate(box):
        field = field.part(start, stop, axis)
    return field


def _not_empty(pieces: Sequence[Buffer]) -> list[Buffer]:
    return [piece for piece in pieces if piece.nbytes]
