"""The plan that fills ghost cells.

All the cells for one neighbour, of all fields, go in one message. Corners go straight to the
diagonal neighbours, so no message waits for another, and `start()` can send them all.
Inside a node, host fields are packed straight into shared memory, and unpacked from there.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable, dense_strides, host_buffer
from hpccoll.arrays.dtypes import BYTE, DType, native, travels_as_is
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.errors import MismatchError
from hpccoll.group import cells
from hpccoll.group.calls.call import Call, Stage
from hpccoll.group.ghosts import on_all_ranks
from hpccoll.group.mesh_layout import Shape, check_flag, check_length, coordinates_of, per_axis
from hpccoll.group.plan import Plan
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.native.layout import round_up
from hpccoll.native.message_layout import TURNS
from hpccoll.runtime.messages import (
    ALIGNMENT,
    Lengths,
    NeighbourExchange,
    Outboxes,
    Pairs,
    share_outboxes,
    table_for,
)
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.scheduler import Job, only

Direction = tuple[int, ...]  # -1, 0 or 1 along each axis of the mesh
Box = list[tuple[int, int]]  # a start and a stop along each axis of the mesh


class Halo(NamedTuple):
    width: tuple[int, ...]
    periodic: tuple[bool, ...]
    corners: bool

    def edge(self, shape: Sequence[int], direction: Direction) -> Box:
        """Return the owned cells that the neighbour in `direction` needs."""
        box = []
        for step, width, length in zip(direction, self.width, shape, strict=False):
            first, end = width, length - width
            box.append({-1: (first, first + width), 0: (first, end), 1: (end - width, end)}[step])
        return box

    def ghosts(self, shape: Sequence[int], direction: Direction) -> Box:
        """Return the cells that the neighbour in `direction` fills."""
        axes = zip(self.edge(shape, direction), direction, self.width, strict=True)
        return [(start + step * width, stop + step * width) for (start, stop), step, width in axes]

    def neighbours(self, mesh: Shape, rank: int) -> dict[int, list[Direction]]:
        """Return the directions in which each neighbour lies.

        The neighbour's own list has the opposite directions, in the reverse order.
        """
        steps = [
            (-1, 0, 1) if width and (wraps or size > 1) else (0,)
            for width, wraps, size in zip(self.width, self.periodic, mesh.values(), strict=True)
        ]
        found: dict[int, list[Direction]] = {}
        for direction in itertools.product(*steps):
            axes_crossed = np.count_nonzero(direction)
            if axes_crossed == 1 or (axes_crossed > 1 and self.corners):
                peer = self._rank_towards(mesh, rank, direction)
                if peer is not None:
                    found.setdefault(peer, []).append(direction)
        return found

    def _rank_towards(self, mesh: Shape, rank: int, direction: Direction) -> int | None:
        here = coordinates_of(mesh, rank)
        peer = 0
        for (axis, size), step, wraps in zip(mesh.items(), direction, self.periodic, strict=True):
            coordinate = here[axis] + step
            if not (wraps or 0 <= coordinate < size):
                return None
            peer = peer * size + coordinate % size
        return peer


class Field(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    on_device: bool


class Block(NamedTuple):
    """What one rank has asked for."""

    mesh: Shape
    halo: Halo
    fields: list[Field]
    accumulates: bool
    is_copied_as_is: bool  # on the host, with no element to convert

    def shared_facts(self) -> dict[str, object]:
        return {
            "mesh": list(self.mesh.items()),
            **self.halo._asdict(),
            "direction": "accumulate" if self.accumulates else "fill",
            "number of fields": len(self.fields),
            "dtypes": [field.dtype for field in self.fields],
            "numbers of axes": [len(field.shape) for field in self.fields],
            "memory": "device" if self.fields[0].on_device else "host",
        }


def check_halo(mesh: Shape, width: object, periodic: object, corners: object) -> Halo:
    return Halo(
        per_axis(mesh, "width", width, check_length),
        per_axis(mesh, "periodic", periodic, check_flag),
        check_flag("corners", corners),
    )


def check_block(block: Block) -> None:
    """Check what needs no other rank."""
    for name, shape, *_ in block.fields:
        if len(shape) < len(block.mesh):
            raise ValueError(f"{name} has {len(shape)} axes, but the mesh has {len(block.mesh)}")
        for axis, length, width in zip(block.mesh, shape, block.halo.width, strict=False):
            if length < 2 * width:
                raise ValueError(
                    f"the halo is wider than {name}, which must include its ghosts: it has length "
                    f"{length} along {axis!r}, and a width of {width} takes {2 * width}"
                )


def check_fit(blocks: Sequence[Block]) -> None:
    """Check every rank's block against its neighbours'. All ranks reach the same verdict."""
    expected = blocks[0].shared_facts()
    for rank, block in enumerate(blocks):
        for subject, fact in block.shared_facts().items():
            if fact != expected[subject]:
                raise MismatchError(
                    f"ranks disagree about the halo's {subject}: "
                    f"rank 0 has {expected[subject]}, and rank {rank} has {fact}"
                )
    for rank, peer, axis in _faces(blocks[0].mesh, blocks[0].halo):
        for ours, theirs in zip(blocks[rank].fields, blocks[peer].fields, strict=True):
            _check_face(blocks[0], axis, (rank, ours), (peer, theirs))


def _faces(mesh: Shape, halo: Halo) -> Iterator[tuple[int, int, int]]:
    """Yield each rank with each neighbour across a face, and the axis between them."""
    ranks = np.arange(np.prod(list(mesh.values()))).reshape(list(mesh.values()))
    for axis in np.flatnonzero(halo.width).tolist():
        lines = np.moveaxis(ranks, axis, 0)
        lower, upper = lines, np.roll(lines, -1, axis=0)
        if not halo.periodic[axis]:
            lower, upper = lower[:-1], upper[:-1]
        for below, above in zip(lower.ravel().tolist(), upper.ravel().tolist(), strict=True):
            yield below, above, axis
            yield above, below, axis


def _check_face(
    block: Block, axis: int, ours: tuple[int, Field], theirs: tuple[int, Field]
) -> None:
    (rank, field), (peer, their_field) = ours, theirs
    axis_name, width = list(block.mesh)[axis], block.halo.width[axis]
    owned = their_field.shape[axis] - 2 * width
    if owned < width:
        raise ValueError(
            f"the halo is wider than a neighbour's block: rank {rank} needs a width of {width} "
            f"along {axis_name!r} from rank {peer}, whose {field.name} owns only {owned}"
        )
    lengths = enumerate(zip(field.shape, their_field.shape, strict=True))
    if any(one != other for index, (one, other) in lengths if index != axis):
        raise MismatchError(
            f"the faces of {field.name} do not fit along {axis_name!r}: rank {rank} has the shape "
            f"{field.shape}, and its neighbour, rank {peer}, has {their_field.shape}"
        )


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


def _exchange_across(
    endpoint: Endpoint, borders: Sequence[Border], outboxes: dict[int, Outboxes], on_device: bool
) -> NeighbourExchange:
    host, entry = endpoint.host, endpoint.program_cache.entry
    lengths = {b.peer: Lengths(b.nbytes, b.nbytes) for b in borders if b.peer != host.rank}
    return NeighbourExchange(host, entry, endpoint.point_to_point, lengths, outboxes, on_device)


class CompiledHalo(Call):
    """Host fields whose bytes can be copied as they are."""

    has_fixed_addresses = True

    def __init__(
        self,
        endpoint: Endpoint,
        fields: Sequence[Buffer],
        u: Any,
        borders: Sequence[Border],
        outboxes: dict[int, Outboxes],
    ) -> None:
        super().__init__(fields, lambda: u)
        self._exchange = exchange = _exchange_across(endpoint, borders, outboxes, on_device=False)
        exchange.watch([field.array for field in fields])
        self.as_posted = Arguments("halo", exchange, u, exchange.address)
        packing: list[Pairs] = [[] for _ in range(TURNS)]
        unpacking: list[Pairs] = [[] for _ in range(TURNS)]
        for border in borders:
            peer, edges, ghosts = border
            landed: list[list[Buffer]]  # in each turn, as is `packed`
            if peer == endpoint.host.rank:
                packed, landed = [ghosts] * TURNS, [[]] * TURNS
            elif peer in outboxes:
                ours, theirs = outboxes[peer]
                packed = [_places_in(ours.buffer(turn), edges) for turn in range(TURNS)]
                landed = [_places_in(theirs.buffer(turn), ghosts) for turn in range(TURNS)]
            else:
                source, sent = _new_message(edges, border.nbytes)
                target, received = _new_message(ghosts, border.nbytes)
                exchange.aim(peer, source, target)
                packed, landed = [sent] * TURNS, [received] * TURNS
            for turn in range(TURNS):
                packing[turn] += zip(packed[turn], edges, strict=False)
                unpacking[turn] += zip(ghosts, landed[turn], strict=False)
        for turn in range(TURNS):
            exchange.set_tables(
                turn, table_for(packing[turn], "source"), table_for(unpacking[turn], "target")
            )

    def job(self) -> Job:
        return only(self._exchange)


def _new_message(pieces: Sequence[Buffer], nbytes: int) -> tuple[int, list[Buffer]]:
    """Return its address, and the pieces' places in it, unless it needs no copy."""
    if len(pieces) == 1 and pieces[0].is_plain:
        return pieces[0].address, []
    memory = host_buffer(np.zeros(nbytes, BYTE))
    return memory.address, _places_in(memory, pieces)


class StagedHalo(Call):
    """Device fields, and host fields whose elements have to be converted."""

    def __init__(
        self, endpoint: Endpoint, fields: Sequence[Buffer], u: Any, borders: Sequence[Border]
    ) -> None:
        super().__init__(fields, lambda: u)
        self._endpoint = endpoint
        self._borders = borders
        self._sends_from_device = fields[0].on_device and endpoint.links.cuda_aware
        self._exchange = _exchange_across(endpoint, borders, {}, self._sends_from_device)

    def job(self) -> Job:
        return self._job(Stage(self._endpoint.comm, self.buffers))

    def _job(self, stage: Stage) -> Job:
        yield from stage.ready()
        packing: Pairs = []
        unpacking: Pairs = []
        downloads: Pairs = []
        uploads: Pairs = []
        pinned = []
        for border in self._borders:
            is_own = border.peer == self._endpoint.host.rank
            source = stage.temporary(border.nbytes, BYTE)
            target = source if is_own else stage.temporary(border.nbytes, BYTE)
            packing += zip(_places_in(source, border.edges), border.edges, strict=True)
            unpacking += zip(border.ghosts, _places_in(target, border.ghosts), strict=True)
            if is_own:
                continue
            if stage.gpu is None or self._sends_from_device:
                self._exchange.aim(border.peer, source.address, target.address)
                continue
            sent, received = (stage.gpu.borrow(border.nbytes, pinned=True) for _ in range(2))
            pinned += [sent, received]
            downloads.append((source._replace(address=sent.address), source))
            uploads.append((target, target._replace(address=received.address)))
            self._exchange.aim(border.peer, sent.address, received.address)

        yield from stage.copy(packing + downloads)
        yield self._exchange
        yield from stage.copy(uploads + unpacking)
        while stage.gpu is not None and pinned:
            stage.gpu.pool.return_memory(pinned.pop(), pinned=True)
        stage.release()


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
    group: ProcessGroup,
    mesh: Shape,
    u: Any,
    width: object,
    periodic: object,
    corners: object,
    accumulate: Any,
) -> Plan:
    endpoint = group._state.endpoint

    def check() -> tuple[Block, cells.Fields]:
        halo, buffers = check_halo(mesh, width, periodic, corners), describe_fields(u, "u")
        fields = [Field(name, b.shape, native(b.dtype), b.on_device) for name, b in buffers.items()]
        as_is = all(not each.on_device and travels_as_is(each.dtype) for each in buffers.values())
        block = Block(mesh, halo, fields, accumulate is not None, as_is)
        check_block(block)
        return block, cells.check_fields(group, buffers, len(mesh), accumulate)

    block, fields = on_all_ranks(group, "the halo", check)
    blocks = group.all_gather_object(block)
    check_fit(blocks)
    if accumulate is not None:
        sides = [_cells_by_peer(block, group.rank, field.shape) for field in block.fields]
        owned, ghosts = zip(*sides, strict=True)
        return cells.plan_cells(group, fields, u, owned, ghosts, {})

    borders = _find_borders(block, group.rank, fields.buffers)
    outboxes = _share_outboxes(group, blocks, borders)
    dispatcher = group._state.dispatcher
    if block.is_copied_as_is:
        return Plan(group, dispatcher, CompiledHalo(endpoint, fields.buffers, u, borders, outboxes))
    return Plan(group, dispatcher, StagedHalo(endpoint, fields.buffers, u, borders))


def describe_fields(given: Any, name: str) -> dict[str, Buffer]:
    arrays = {name: given}
    if isinstance(given, list | tuple):
        arrays = {f"{name}[{index}]": array for index, array in enumerate(given)}
    if not arrays:
        raise ValueError(f"{name} is an empty list, but a halo needs at least one field")
    buffers = {each: describe(array, each) for each, array in arrays.items()}
    for each, buffer in buffers.items():
        check_writable(buffer, each)
    if len({buffer.on_device for buffer in buffers.values()}) > 1:
        raise TypeError("the fields must all be host arrays, or all be device arrays")
    return buffers


def _cells_by_peer(
    block: Block, rank: int, shape: Sequence[int]
) -> tuple[cells.ByPeer, cells.ByPeer]:
    """Return the flat indices of the edges that each neighbour has ghosts of, and of the ghosts."""
    halo, owned, ghosts = block.halo, {}, {}

    def flat(boxes: list[Box]) -> cells.Indices:
        grids = (np.ix_(*(np.arange(*bounds) for bounds in box)) for box in boxes)
        return np.concatenate(
            [np.ravel_multi_index(each, shape[: len(block.mesh)]).ravel() for each in grids]
        )

    for peer, directions in halo.neighbours(block.mesh, rank).items():
        edges = flat([halo.edge(shape, way) for way in directions])
        if len(edges):
            owned[peer] = edges
            ghosts[peer] = flat([halo.ghosts(shape, way) for way in directions[::-1]])
    return owned, ghosts


def _find_borders(block: Block, rank: int, fields: Sequence[Buffer]) -> list[Border]:
    halo = block.halo
    borders = []
    for peer, directions in halo.neighbours(block.mesh, rank).items():
        edges = [_cut(f, halo.edge(f.shape, way)) for f in fields for way in directions]
        ghosts = [_cut(f, halo.ghosts(f.shape, way)) for f in fields for way in directions[::-1]]
        borders.append(Border(peer, _not_empty(edges), _not_empty(ghosts)))
    return [border for border in borders if border.edges]


def _share_outboxes(
    group: ProcessGroup, blocks: Sequence[Block], borders: Sequence[Border]
) -> dict[int, Outboxes]:
    """Return the outboxes for each neighbour that shared memory can serve. Collective."""
    endpoint, node = group._state.endpoint, group._state.topology.local
    if not endpoint.links.shared_memory:
        return {}
    able = {rank for rank in node.ranks if blocks[rank].is_copied_as_is}
    partners = able - {group.rank} if group.rank in able else set()
    lengths = {border.peer: border.nbytes for border in borders if border.peer in partners}
    return share_outboxes(endpoint.comm, node, lengths)


def _cut(field: Buffer, box: Box) -> Buffer:
    for axis, (start, stop) in enumerate(box):
        field = field.part(start, stop, axis)
    return field


def _not_empty(pieces: Sequence[Buffer]) -> list[Buffer]:
    return [piece for piece in pieces if piece.nbytes]
