"""Runs buffer calls on a group: brings them into the lean entry's form, and files its programs."""

import contextlib
import ctypes
from typing import Any, NamedTuple, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import BYTE
from hpccoll.engine import signals, takeover_layout
from hpccoll.engine.assembler import HostProgram
from hpccoll.engine.layout import Status
from hpccoll.engine.shortcuts import Arguments
from hpccoll.engine.takeover_layout import SCRATCH_BYTES, Method, Region, Takeover
from hpccoll.errors import GroupBrokenError
from hpccoll.group.membership import Membership
from hpccoll.group.planner import meeting
from hpccoll.group.request import Request
from hpccoll.interop.calls import BufferCall, is_refused_alias
from hpccoll.interop.elements import Element, Op, list_elements
from hpccoll.interop.messages import Message
from hpccoll.interop.shielding import thread_function

DECLINED = Status.DECLINED.value
PACKING_TAG = 32767  # for messages to this rank itself, on the group's own communicator
COLLECTIVE_OF = {
    Method.Allreduce: "all_reduce",
    Method.Reduce: "reduce",
    Method.Bcast: "broadcast",
    Method.Allgather: "all_gather",
    Method.Alltoall: "all_to_all",
}
# MPICH cannot receive a long `PACKED` message as padded records, and `Unpack` may count in ints.
UNPACKED_BYTES = range(8 * 1024, 2**31)


def _element_table() -> Any:
    rows = [
        takeover_layout.Element(id(datatype), id(np.dtype(code)) if is_inferred else 0, itemsize)
        for datatype, code, itemsize, _, is_inferred in list_elements()
    ]
    return (takeover_layout.Element * len(rows))(*rows)


class _Sized(NamedTuple):
    """A program with its blocks' lengths filled in."""

    address: int
    keep: object


class Buffers:
    def __init__(self, group: Membership) -> None:
        self.endpoint = endpoint = group.endpoint
        self.rank, self.size = endpoint.host.rank, endpoint.host.size
        self._group = group
        self._regions = Region(), Region()
        self._scratch = np.empty(SCRATCH_BYTES, np.uint8)
        self._elements = _element_table()
        self._finish = signals.deferred_to_end(endpoint.finish)
        self._takeover = Takeover(
            entry=ctypes.addressof(endpoint.shortcuts.entry),
            rank=self.rank,
            size=self.size,
            in_place=id(MPI.IN_PLACE),
            list=id(list),
            tuple=id(tuple),
            elements=ctypes.addressof(self._elements),
            element_count=len(self._elements),
            sent=ctypes.addressof(self._regions[0]),
            received=ctypes.addressof(self._regions[1]),
            scratch=self._scratch.ctypes.data,
            thread_function=thread_function(),
            finish=id(self._finish),
        )
        self.enter = endpoint.shortcuts.builtin("takeover", "take_over", self._takeover)
        self._in_use: BufferCall | None = None

    def is_valid(self, call: BufferCall) -> bool:
        """Make the checks that only MPI can, such as whether a datatype has been committed."""
        with contextlib.suppress(MPI.Exception, OverflowError):
            for message in call.messages:
                if not (message.is_dense and message.datatype.is_predefined):
                    self.endpoint.comm.Send_init(message.spec(), self.rank, PACKING_TAG).Free()
            return not is_refused_alias(call, self.rank)
        return False

    def run(self, call: BufferCall) -> None:
        method, sent, received, root, op, element = call
        self._in_use = call  # after an interrupt, peers may still reach its memory
        alignment = element.itemsize if element else 1
        source: Any = None if sent is None else self._bytes_of(sent, alignment, is_read=True)
        target: Any = None
        if received is not None:
            is_read = sent is None and method is not Method.Bcast
            target = self._bytes_of(received, alignment, is_read)
            if source is None and method is Method.Alltoall:
                source = target
            if source is not None and np.may_share_memory(source, target):
                source = source.copy()

        datatype = element.datatype if element else MPI.BYTE
        if source is not None:
            sendbuf: object = [source, datatype]
        else:
            sendbuf = [target, datatype] if method is Method.Bcast else MPI.IN_PLACE
        arguments = (method, sendbuf, [target, datatype], op and op.op, root)
        status = self.enter(*arguments)
        if status == DECLINED:
            self.prepare(method, call.block_bytes, root, op, element)
            status = self.enter(*arguments)
        self.finish(status)
        if received is not None and not _is_usable(received, alignment):
            if received.nbytes in UNPACKED_BYTES and not received.on_device:
                _unpack(target, received)
            else:
                self._copy([target, MPI.PACKED], received.spec())
        self._in_use = None

    def finish(self, status: int) -> None:
        """Complete a call that has been prepared, and that the lean entry left with `status`."""
        if status == DECLINED:
            self.endpoint.check_usable()
            raise GroupBrokenError("another thread is in a collective on this communicator")
        if status:
            self._finish(status)

    @signals.deferred_to_end
    def prepare(
        self,
        method: Method,
        block_bytes: int,
        root: int | None = None,
        op: Op | None = None,
        element: Element | None = None,
    ) -> None:
        """File the program for a call, and for those like it. Local."""
        self.endpoint.check_usable()
        planner = self._group.planner
        dtype = np.dtype(element.code) if element else BYTE
        count = block_bytes // dtype.itemsize
        counts, units = range(count, count + 1), 1
        if method is Method.Barrier:
            filed = program = cast(HostProgram, planner.program(meeting("barrier"), 0))
        else:
            name = COLLECTIVE_OF[method]
            request = Request(name, name, np.dtype(dtype.name), op.name if op else None, root)
            if method in (Method.Allgather, Method.Alltoall):
                program, filed, units = self._lay_out(request, block_bytes)
            else:
                filed = program = cast(HostProgram, planner.program(request, block_bytes))
                counts = planner.counts_like(request, count)
        self.endpoint.host.reserve(program)
        key = Arguments(cast(str, method), op and op.op, None, element and element.datatype)
        self.endpoint.shortcuts.add(key, root, counts, units, filed)

    def _lay_out(self, request: Request, block_bytes: int) -> tuple[HostProgram, HostProgram, int]:
        blocks = [block_bytes] * self.size
        program, extent = self._group.recipes.rows.lay_out(request, (), blocks, blocks)
        assert isinstance(program, HostProgram)
        header = program.header_for(extent)
        sized = _Sized(ctypes.addressof(header), (program, extent, header))
        units, remainder = divmod(extent.units, block_bytes)
        assert remainder == 0
        return program, cast(HostProgram, sized), units

    def _bytes_of(self, message: Message, alignment: int, is_read: bool) -> NDArray[np.uint8]:
        if _is_usable(message, alignment):
            memory = MPI.buffer.fromaddress(message.address, message.nbytes)
            return np.frombuffer(cast(memoryview, memory), np.uint8)
        packed = np.empty(message.nbytes, np.uint8)
        if is_read:
            self._copy(message.spec(), [packed, MPI.PACKED])
        return packed

    def _copy(self, source: Any, target: Any) -> None:
        """MPI knows every datatype, and reaches device memory if the program's call would."""
        self.endpoint.comm.Sendrecv(source, self.rank, PACKING_TAG, target, self.rank, PACKING_TAG)


def _is_usable(message: Message, alignment: int) -> bool:
    return message.is_dense and message.address % alignment == 0


def _unpack(packed: NDArray[np.uint8], message: Message) -> None:
    """mpi4py infers the count from a buffer's length, so the message is posed as one byte."""
    anchor = np.empty(1, np.uint8)
    offset = message.address - anchor.ctypes.data
    placed = message.datatype.Create_hindexed([message.entries * message.blocks], [offset])
    whole = placed.Create_resized(0, anchor.nbytes).Commit()
    try:
        whole.Unpack(packed, 0, anchor, MPI.COMM_SELF)
    finally:
        whole.Free()
        placed.Free()
