"""Runs buffer calls on a group: puts them in the compiled entry's form, and files programs."""

import contextlib
import ctypes
from typing import Any, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import BYTE
from hpccoll.errors import GroupBrokenError
from hpccoll.group.state import GroupState
from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.calls import (
    BufferCall,
    Element,
    Message,
    Op,
    is_refused_alias,
    list_elements,
)
from hpccoll.interop.mpi4py.layout import SCRATCH_BYTES, Interposition, Method, Region
from hpccoll.native import signals
from hpccoll.native.layout import Status
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.planning.planner import meeting
from hpccoll.planning.request import Request
from hpccoll.runtime.program_cache import Key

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


def _run_task(task: list[Any]) -> None:
    """Add the result to a function and its operands. Or add None, and then the error."""
    function, operands = task
    try:
        task.append(function(*operands))
    except BaseException as error:
        task += [None, error]


_THREAD_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(_run_task)


def thread_function() -> int:
    """Return its address, or 0 if only the main thread may call MPI."""
    if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
        return 0
    return ctypes.cast(_THREAD_FUNCTION, ctypes.c_void_p).value or 0


def _element_table() -> Any:
    rows = [
        layout.Element(id(datatype), id(np.dtype(code)) if is_inferred else 0, itemsize)
        for datatype, code, itemsize, _, is_inferred in list_elements()
    ]
    return (layout.Element * len(rows))(*rows)


class Buffers:
    def __init__(self, group: GroupState) -> None:
        self.endpoint = endpoint = group.endpoint
        self.rank, self.size = endpoint.host.rank, endpoint.host.size
        self._group = group
        self._regions = Region(), Region()
        self._scratch = np.empty(SCRATCH_BYTES, np.uint8)
        self._elements = _element_table()
        self._finish = signals.deferred_to_end(endpoint.finish)
        self._interposition = Interposition(
            entry=ctypes.addressof(endpoint.program_cache.entry),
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
        self.enter = endpoint.program_cache.builtin(
            "interop.mpi4py.compiled.buffers", "take_over", self._interposition
        )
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
        """Complete a call that has been prepared, and the compiled entry left with `status`."""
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
        counts, units, extent = range(count, count + 1), 1, None
        if method is Method.Barrier:
            program = planner.program(meeting("barrier"), 0)
        else:
            name = COLLECTIVE_OF[method]
            request = Request(name, name, np.dtype(dtype.name), op.name if op else None, root)
            if method in (Method.Allgather, Method.Alltoall):
                blocks = [block_bytes] * self.size
                program, extent = self._group.recipes.rows.lay_out(request, (), blocks, blocks)
                units = extent.units // block_bytes
            else:
                program = planner.program(request, block_bytes)
                counts = planner.counts_like(request, count)
        assert isinstance(program, AssembledProgram)
        self.endpoint.host.reserve(program)
        key = Key(method, op and op.op, None, element and element.datatype)
        self.endpoint.program_cache.add(key, root, counts, units, program, extent)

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
