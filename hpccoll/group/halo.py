"""The plan that fills ghost cells.

All the cells for one neighbour, of all fields, go in one message. Corners go straight to the
diagonal neighbours, so no message waits for another, and `start()` can send them all.
Inside a node, host fields are packed straight into shared memory, and unpacked from there.
"""

from collections.abc import Sequence
from typing import Any

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_writable
from hpccoll.arrays.dtypes import native, travels_as_is
from hpccoll.engine import signals
from hpccoll.engine.staging import Stage
from hpccoll.engine.trays import Trays, share_trays
from hpccoll.group.halo_calls import Border, CompiledHalo, StagedHalo
from hpccoll.group.halo_layout import Block, Box, Field, check_block, check_fit, check_halo
from hpccoll.group.mesh_layout import Shape
from hpccoll.group.plan import Plan
from hpccoll.group.process_group import ProcessGroup


@signals.deferred
def plan_halo(
    group: ProcessGroup, mesh: Shape, u: Any, width: object, periodic: object, corners: object
) -> Plan:
    endpoint = group._membership.endpoint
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
    dispatcher = group._membership.dispatcher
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
    endpoint, node = group._membership.endpoint, group._membership.topology.local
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
