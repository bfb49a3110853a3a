"""The plan that copies scattered cells to other ranks' ghosts, or accumulates those back.

A cell is a row of an array, or a point of a mesh's block, and may have further axes. Each field
lists, by neighbour, the flat indices of the cells that the neighbour has ghosts of, and those of
its own ghosts of the neighbour's. The two ranks list a pair's cells in the same order.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import dtypes
from hpccoll.arrays.buffer import Buffer, find_repeats, host_buffer
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics import fingerprints
from hpccoll.errors import MismatchError
from hpccoll.group.calls.call import Call, Stage
from hpccoll.group.plan import Plan
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.native.layout import round_up
from hpccoll.native.message_layout import TURNS
from hpccoll.runtime.messages import (
    ALIGNMENT,
    Cells,
    Lengths,
    NeighbourExchange,
    Outboxes,
    Table,
    share_outboxes,
)
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.scheduler import Job, only
from hpccoll_kernels.cpu import reduction_kernel

Indices: TypeAlias = NDArray[np.int64]
ByPeer: TypeAlias = Mapping[int, Indices]

NO_CELLS = np.empty(0, np.int64)


class Fields(NamedTuple):
    buffers: list[Buffer]
    cell_axes: int  # how many leading axes number the cells
    op: str | None

    def cell_bytes(self, buffer: Buffer) -> int:
        return math.prod(buffer.shape[self.cell_axes :]) * self.travelling_dtype(buffer).itemsize

    def travelling_dtype(self, buffer: Buffer) -> dtypes.DType:
        """Half types are accumulated as float32, and rounded once."""
        dtype = dtypes.native(buffer.dtype)
        return dtypes.FLOAT32 if self.op and dtype in dtypes.HALVES else dtype

    def kernel(self, buffer: Buffer, op: str) -> int:
        return reduction_kernel(op, self.travelling_dtype(buffer), self.travelling_dtype(buffer))


def check_fields(
    group: ProcessGroup, buffers: Mapping[str, Buffer], cell_axes: int, accumulate: Any
) -> Fields:
    arrays, op = list(buffers.values()), None
    Stage(group._state.endpoint.comm, arrays)  # refuses arrays on different GPUs
    if accumulate is not None:
        op, *_ = (dtypes.op_name(accumulate, dtypes.native(each.dtype)) for each in arrays)
        if find_repeats(arrays):
            raise ValueError("a field is listed twice, and would be accumulated twice")
    fields = Fields(arrays, cell_axes, op)
    for array in arrays if op else ():
        fields.kernel(array, op or "")  # so that one which cannot be compiled refuses the plan
    return fields


@signals.deferred
def plan_cells(
    group: ProcessGroup,
    fields: Fields,
    result: Any,
    owned: Sequence[ByPeer],
    ghosts: Sequence[ByPeer],
    facts: Mapping[str, object],
) -> Plan:
    """Collective. `owned` and `ghosts` are by field, and `facts` are what else must agree."""
    _require_agreement(group, fields, facts)
    sent, received = (ghosts, owned) if fields.op else (owned, ghosts)
    endpoint, node = group._state.endpoint, group._state.topology.local
    lengths = {
        peer: Lengths(*(_offsets_in_message(fields, side, peer)[-1] for side in (sent, received)))
        for peer in sorted({peer for each in (*sent, *received) for peer in each} - {group.rank})
    }
    outboxes = {}
    if endpoint.links.shared_memory:
        near = {peer: each.sent for peer, each in lengths.items() if peer in node.ranks}
        outboxes = share_outboxes(endpoint.comm, node, near)
    is_in_reach = all(
        not each.on_device and dtypes.travels_as_is(each.dtype) and each.owner.flags.aligned
        for each in fields.buffers
    )
    is_widened = any(fields.travelling_dtype(each) != each.dtype for each in fields.buffers)
    kind = CellCall if is_in_reach and not is_widened else StagedCellCall
    call = kind(endpoint, fields, result, sent, received, lengths, outboxes)
    return Plan(group, group._state.dispatcher, call)


def _require_agreement(group: ProcessGroup, fields: Fields, facts: Mapping[str, object]) -> None:
    op = fields.op and (fingerprints.types_digest(fields.op, None) or str(fields.op))
    own = {
        **facts,
        "accumulate": op,
        "dtypes": [dtypes.native(each.dtype) for each in fields.buffers],
        "further axes": [each.shape[fields.cell_axes :] for each in fields.buffers],
    }
    everyones = group.all_gather_object(own)
    for rank, theirs in enumerate(everyones):
        for subject in dict.fromkeys([*everyones[0], *theirs]):
            if theirs.get(subject) != everyones[0].get(subject):
                raise MismatchError(
                    f"ranks disagree about the halo's {subject}: rank 0 has "
                    f"{everyones[0].get(subject)}, and rank {rank} has {theirs.get(subject)}"
                )


def _offsets_in_message(fields: Fields, side: Sequence[ByPeer], peer: int) -> list[int]:
    """Return where each field's cells start, and the message's length."""
    offsets = [0]
    for buffer, cells in zip(fields.buffers, side, strict=True):
        nbytes = len(cells.get(peer, NO_CELLS)) * fields.cell_bytes(buffer)
        offsets.append(offsets[-1] + round_up(nbytes, ALIGNMENT))
    return offsets


class CellCall(Call):
    """Host fields whose bytes can be copied as they are."""

    has_fixed_addresses = True

    def __init__(
        self,
        endpoint: Endpoint,
        fields: Fields,
        result: Any,
        sent: Sequence[ByPeer],
        received: Sequence[ByPeer],
        lengths: Mapping[int, Lengths],
        outboxes: Mapping[int, Outboxes],
    ) -> None:
        super().__init__(fields.buffers, lambda: result)
        self._rank, self._fields = endpoint.host.rank, fields
        entry, point_to_point = endpoint.program_cache.entry, endpoint.point_to_point
        exchange = NeighbourExchange(endpoint.host, entry, point_to_point, lengths, outboxes)
        exchange.watch([each.array for each in fields.buffers])
        self.exchange = exchange
        self.as_posted = Arguments("halo", exchange, result, exchange.address)
        self._sent, self._received = (self._located(side) for side in (sent, received))
        self._offsets = {
            peer: [_offsets_in_message(fields, side, peer) for side in (sent, received)]
            for peer in lengths
        }
        messages = {peer: exchange.messages_for(peer) for peer in lengths}
        means = self._means(received) if fields.op == "mean" else []
        for turn in range(TURNS):
            packing, unpacking = Table(), Table()
            for peer in sorted({self._rank, *lengths}):
                addresses = messages[peer][turn] if peer != self._rank else None
                self._add_peer(packing, unpacking, peer, addresses)
            for index, cells, count in means:
                unpacking.add(cells, None, fields.kernel(fields.buffers[index], "mean"), count)
            exchange.set_tables(turn, packing, unpacking)

    def _located(self, side: Sequence[ByPeer]) -> list[dict[int, Cells]]:
        return [
            {
                peer: Cells.at(buffer, self._fields.cell_axes, indices)
                for peer, indices in each.items()
            }
            for buffer, each in zip(self._fields.buffers, side, strict=True)
        ]

    def _add_peer(
        self, packing: Table, unpacking: Table, peer: int, addresses: tuple[int, int] | None
    ) -> None:
        """`addresses` are those of the messages to and from another rank."""
        op = "sum" if self._fields.op == "mean" else self._fields.op
        for index, buffer in enumerate(self._fields.buffers):
            kernel = self._fields.kernel(buffer, op) if op else 0
            sources, targets = self._sent[index].get(peer), self._received[index].get(peer)
            if addresses is not None and sources is not None:
                packing.add(sources.packed(addresses[0] + self._offsets[peer][0][index]), sources)
            if addresses is not None and targets is not None:
                sources = targets.packed(addresses[1] + self._offsets[peer][1][index])
            if targets is not None:
                unpacking.add(targets, sources, kernel)

    def _means(self, received: Sequence[ByPeer]) -> list[tuple[int, Cells, int]]:
        """Return the cells of each field that are sums of equally many values, and how many."""
        means = []
        for index, (buffer, each) in enumerate(zip(self._fields.buffers, received, strict=True)):
            indices, ghosts = np.unique(
                np.concatenate([NO_CELLS, *each.values()]), return_counts=True
            )
            for count in np.unique(ghosts).tolist():
                cells = Cells.at(buffer, self._fields.cell_axes, indices[ghosts == count])
                means.append((index, cells, count + 1))
        return means

    def job(self) -> Job:
        return only(self.exchange)


class StagedCellCall(Call):
    """Device fields, and host fields whose elements have to be converted.

    The cells that take part are gathered into plain host arrays, and exchanged there.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        fields: Fields,
        result: Any,
        sent: Sequence[ByPeer],
        received: Sequence[ByPeer],
        lengths: Mapping[int, Lengths],
        outboxes: Mapping[int, Outboxes],
    ) -> None:
        super().__init__(fields.buffers, lambda: result)
        self._endpoint, self._cell_axes = endpoint, fields.cell_axes
        self._copies: list[NDArray[Any]] = []
        self._taking_part: list[Indices] = []
        self._written: list[Indices] = []  # by their places among those
        sides: tuple[list[ByPeer], list[ByPeer]] = [], []
        for buffer, *by_peer in zip(fields.buffers, sent, received, strict=True):
            indices = np.unique(
                np.concatenate([NO_CELLS, *by_peer[0].values(), *by_peer[1].values()])
            )
            for side, each in zip(sides, by_peer, strict=True):
                side.append({peer: indices.searchsorted(cells) for peer, cells in each.items()})
            shape = (len(indices), *buffer.shape[fields.cell_axes :])
            self._copies.append(np.zeros(shape, dtypes.native(buffer.dtype)))
            self._taking_part.append(indices)
            self._written.append(np.unique(np.concatenate([NO_CELLS, *sides[1][-1].values()])))
        self._travelling = [
            copy.astype(fields.travelling_dtype(buffer), copy=False)
            for buffer, copy in zip(fields.buffers, self._copies, strict=True)
        ]
        plain = Fields(list(map(host_buffer, self._travelling)), 1, fields.op)
        self._call = CellCall(endpoint, plain, None, *sides, lengths, outboxes)

    def job(self) -> Job:
        return self._job(Stage(self._endpoint.comm, self.buffers), list(filter(None, self.buffers)))

    def _job(self, stage: Stage, buffers: list[Buffer]) -> Job:
        yield from stage.ready()
        each_field = zip(buffers, self._copies, self._taking_part, self._written, strict=True)
        fields = [each for each in each_field if each[1].size]
        for buffer, copy, indices, _ in fields:
            with _indexable(stage, buffer, copy) as (field, on_host, library):
                gathered = field[self._index(library, buffer, indices)]
                on_host[...] = gathered.get() if buffer.on_device else gathered
        _convert(self._travelling, self._copies)
        yield from self._call.job()
        _convert(self._copies, self._travelling)
        for buffer, copy, indices, written in fields:
            with _indexable(stage, buffer, copy) as (field, on_host, library):
                index = self._index(library, buffer, indices[written])
                field[index] = library.asarray(on_host[written])

    def _index(self, library: Any, buffer: Buffer, indices: Indices) -> tuple[Any, ...]:
        coordinates = np.unravel_index(indices, buffer.shape[: self._cell_axes])
        return tuple(map(library.asarray, coordinates))


def _convert(targets: list[NDArray[Any]], sources: list[NDArray[Any]]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not source:
            with np.errstate(all="ignore"):  # as in the kernels
                target[...] = source


@contextlib.contextmanager
def _indexable(stage: Stage, buffer: Buffer, copy: NDArray[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield views of a field and of its copy whose elements match, and the field's library."""
    gpu = stage.gpu
    if gpu is None:
        yield buffer.owner, copy, np
        return
    with gpu.cuda.on_device(gpu.device):
        stream = gpu.pool.borrow_stream()
        with stream:
            field = gpu.cuda.as_words(buffer)
            yield field, copy[..., np.newaxis].view(field.dtype), sys.modules["cupy"]
        stream.synchronize()
        gpu.pool.idle_streams.append(stream)
