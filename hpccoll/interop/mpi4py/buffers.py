"""Runs buffer calls on a group: puts them in the compiled entry's form, and files programs."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.buffer import NOTHING
from hpccoll.arrays.dtypes import BYTE
from hpccoll.errors import GroupBrokenError, MismatchError
from hpccoll.group.state import GroupState
from hpccoll.interop.mpi4py import datatypes, layout, messages
from hpccoll.interop.mpi4py.calls import (
    GATHERS,
    ON_BUFFERS,
    SCATTERING,
    SCATTERS,
    BufferCall,
    is_refused_alias,
)
from hpccoll.interop.mpi4py.datatypes import LOCATING, OPS, Element, Op, list_elements
from hpccoll.interop.mpi4py.layout import SCRATCH_BYTES, VIEW_WORDS, Interposition, Method, Region
from hpccoll.interop.mpi4py.messages import Message
from hpccoll.native import machine_code, signals
from hpccoll.native.layout import Box, Status
from hpccoll.planning.assembler import Adjustments, AssembledProgram, assemble, choose_protocol
from hpccoll.planning.planner import Request, meeting
from hpccoll.runtime.program_cache import Key
from hpccoll.schedules import registry
from hpccoll.schedules.algorithms import direct
from hpccoll.schedules.collectives import COLLECTIVES

DECLINED = Status.DECLINED.value
PREPARED = True
PACKING_TAG = 32767  # for messages to this rank itself, on the group's own communicator
COLLECTIVE_OF = {
    Method.Allreduce: "all_reduce",
    Method.Reduce: "reduce",
    Method.Bcast: "broadcast",
    Method.Allgather: "all_gather",
    Method.Alltoall: "all_to_all",
    Method.Scan: "scan",
    Method.Exscan: "exclusive_scan",
    **dict.fromkeys(SCATTERING, "reduce_scatter"),
    **dict.fromkeys(GATHERS, "gather"),
    **dict.fromkeys(SCATTERS, "scatter"),
    Method.Allgatherv: "all_gather",
    Method.Alltoallv: "all_to_all",
    Method.Alltoallw: "all_to_all",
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
    def bits(names: tuple[str, ...]) -> int:
        return sum(1 << index for index, op in enumerate(OPS) if op.name in names)

    rows = [
        layout.Element(
            datatype=id(element.datatype),
            handle=element.datatype.handle & datatypes.HANDLE_MASK,
            dtype=id(np.dtype(element.code)) if element.is_inferred else 0,
            itemsize=element.itemsize,
            ops=bits(element.ops),
            value_bytes=element.value_bytes,
            scan_ops=bits(element.scan_ops),
        )
        for element in list_elements()
    ]
    return (layout.Element * len(rows))(*rows)


_OP_TABLE = (layout.KnownOp * len(OPS))(
    *(layout.KnownOp(id(op), op.handle & datatypes.HANDLE_MASK) for op, _ in OPS)
)
_ORIGINALS = [
    original.call if method is Method.Reduce_scatter else original.function
    for method, original in zip(Method, ON_BUFFERS, strict=True)
]


def _with_host_array(spec: Any) -> Any:
    """Put an ndarray, which the compiled entry can read, in place of one that has only DLPack."""
    owner = messages.owner_of(spec)
    if isinstance(owner, np.ndarray) or not hasattr(owner, "__dlpack__"):
        return spec
    try:
        if messages.is_on_device(owner):
            return spec
        array = np.from_dlpack(owner)
    except (BufferError, RuntimeError, TypeError, ValueError):  # such as of a dtype NumPy lacks
        return spec
    return array if owner is spec else [array, *spec[1:]]


class Buffers:
    def __init__(self, group: GroupState) -> None:
        self.endpoint = endpoint = group.endpoint
        self.rank, self.size = endpoint.host.rank, endpoint.host.size
        self.is_one_node = endpoint.links.shared_memory and not endpoint.links.mpi
        self._group = group
        self._arrays: dict[int, NDArray[Any]] = {}  # by address
        self._regions = [Region(scratch=self._allocate(BYTE, SCRATCH_BYTES)) for _ in range(2)]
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
            dense_count=sum(each.ops != LOCATING for each in list_elements()),
            element_count=len(self._elements),
            ops=ctypes.addressof(_OP_TABLE),
            op_count=len(_OP_TABLE),
            op_type=id(MPI.Op),
            text=id(str),
            datatype_of_code=id(messages.datatype_of_code),
            datatype_of_format=id(messages.datatype_of_format),
            originals=id(_ORIGINALS),
            datatype_type=id(MPI.Datatype),
            handle_mask=datatypes.HANDLE_MASK,
            type_maps=id(datatypes.addresses),
            is_one_node=self.is_one_node,
            outgoing=self._new_blocks(),
            incoming=self._new_blocks(),
            counts=self._allocate(np.int64, self.size),
            displacements=self._allocate(np.int64, self.size),
            buffer_view=self._allocate(np.int64, VIEW_WORDS),
            sent=ctypes.addressof(self._regions[0]),
            received=ctypes.addressof(self._regions[1]),
            scratch=self._allocate(BYTE, SCRATCH_BYTES),
            thread_function=thread_function(),
            finish=id(self._finish),
        )
        self.address = ctypes.addressof(self._interposition)
        self.enter = endpoint.program_cache.builtin(
            *machine_code.MPI4PY_BUFFERS, self._interposition
        )
        self._in_use: BufferCall | None = None

    def _allocate(self, dtype: Any, count: int) -> int:
        array = np.zeros(count, dtype)
        self._arrays[array.ctypes.data] = array
        return array.ctypes.data

    def _new_blocks(self) -> layout.Blocks:
        count = self.size if self.is_one_node else 0  # only such a group has a use for boxes
        return layout.Blocks(self._allocate(Box, count), self._allocate(np.int64, self.size + 1))

    def enter_with_arrays(
        self, method: Method, comm: MPI.Comm, x: Any, out: Any, op: Any, root: Any
    ) -> int:
        """Offer a call that it has declined to the compiled entry again, if that may help."""
        sendbuf, recvbuf = _with_host_array(x), _with_host_array(out)
        if sendbuf is x and recvbuf is out:
            return DECLINED
        return self.enter(method, comm, sendbuf, recvbuf, op, root)

    def is_valid(self, call: BufferCall) -> bool:
        """Make the checks that only MPI can, such as whether a datatype has been committed."""
        with contextlib.suppress(MPI.Exception, OverflowError):
            for message in call.messages:
                if not (message.is_dense and message.datatype.is_predefined):
                    self.endpoint.comm.Send_init(message.spec(), self.rank, PACKING_TAG).Free()
            return not is_refused_alias(call, self.rank)
        return False

    def run(self, call: BufferCall) -> None:
        for message in call.messages:
            datatypes.learn(message.datatype)
        if call.is_empty:
            return
        self._in_use = call  # after an interrupt, peers may still reach its memory
        if call.method >= Method.Gather:
            self._run_on_blocks(call)
        else:
            self._run(call)
        self._in_use = None

    def _run(self, call: BufferCall) -> None:
        method, sent, received, root, op, element, counts, *_ = call
        source: Any = None if sent is None else self._bytes_of(sent, element, is_read=True)
        target: Any = None
        if received is not None:
            is_read = method is Method.Exscan or (sent is None and method is not Method.Bcast)
            target = self._bytes_of(received, element, is_read)
            if source is None and method is Method.Alltoall:
                source = target
            if source is not None and np.may_share_memory(source, target):
                source = source.copy()

        datatype = element.datatype if element else MPI.BYTE
        if source is not None:
            sendbuf: object = [source, datatype]
        else:
            sendbuf = [target, datatype] if method is Method.Bcast else MPI.IN_PLACE
        options = (op and op.op, counts or root, PREPARED)
        arguments = (method, MPI.COMM_NULL, sendbuf, [target, datatype], *options)
        status = self.enter(*arguments)
        if status == DECLINED:
            nbytes = call.messages[0].entries * element.itemsize if element else call.block_bytes
            self.prepare(method, nbytes, root, op, element)
            status = self.enter(*arguments)
        self.finish(status)
        if received is not None:
            self._write_back(target, received, element)

    def _run_on_blocks(self, call: BufferCall) -> None:
        """Datatypes go through MPI here. The next call has boxes for those that suit one."""
        self._check_own_block(call)
        incoming = [self._block_of(message, is_read=False) for message in call.incoming]
        packed: dict[int, NDArray[np.uint8]] = {}  # an all-gather lists one message for all
        for message in call.outgoing:
            if id(message) not in packed:
                block = self._block_of(message, is_read=True)
                is_written = any(np.may_share_memory(block, other) for other in incoming)
                packed[id(message)] = block.copy() if is_written else block
        outgoing = [packed[id(message)] for message in call.outgoing]
        self.prepare(call.method, 0, call.root)
        self._set_blocks(self._interposition.outgoing, outgoing)
        self._set_blocks(self._interposition.incoming, incoming)
        arguments = (call.method, MPI.COMM_NULL, outgoing, incoming, None, call.root)
        self.finish(self.enter(*arguments, PREPARED))
        for block, message in zip(incoming, call.incoming, strict=True):
            if message is not None:
                self._write_back(block, message, None)

    def _check_own_block(self, call: BufferCall) -> None:
        sent, received = (
            message.nbytes if (message := side[self.rank]) else 0
            for side in (call.outgoing, call.incoming)
        )
        if sent != received:
            with self.endpoint.refusing_on_error():
                raise MismatchError(
                    f"in {call.method.name}, rank {self.rank} sends itself {sent} bytes, "
                    f"but expects {received}"
                )

    def _block_of(self, message: Message | None, is_read: bool) -> NDArray[np.uint8]:
        return NOTHING if message is None else self._bytes_of(message, None, is_read)

    def _set_blocks(self, blocks: layout.Blocks, arrays: Sequence[NDArray[np.uint8]]) -> None:
        boxes = self._arrays[blocks.boxes]
        boxes["address"], boxes["loop_count"] = [each.ctypes.data for each in arrays], 0
        self._arrays[blocks.bounds][1:] = np.cumsum([each.size for each in arrays])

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
        dtype = _dtype_of(element) if element else BYTE
        count = block_bytes // dtype.itemsize
        counts = range(count, count + 1)
        has_blocks = method in (Method.Allgather, Method.Alltoall)
        if method is Method.Barrier:
            program = planner.program(meeting("barrier"), 0)
        elif method >= Method.Gather:
            program = self._program_on_boxes(method, root)
        else:
            name = COLLECTIVE_OF[method]
            request = Request(name, name, dtype, op.name if op else None, root)
            if has_blocks:
                nbytes = COLLECTIVES[name].agreed_bytes(self.size * block_bytes)
                program = planner.program(request, nbytes)
            else:
                program = planner.program(request, block_bytes)
                counts = planner.counts_like(request, count)
        assert isinstance(program, AssembledProgram)
        self.endpoint.host.reserve(program)
        key = Key(method, op and op.op, None, element and element.datatype)
        self.endpoint.program_cache.add(key, root, counts, 1, program, has_blocks)

    def _program_on_boxes(self, method: Method, root: int | None) -> AssembledProgram:
        """It is a direct all-to-all, less the edges that a root's call does not use."""
        algorithm = registry.find("all_to_all", "direct")
        if root is not None:
            algorithm = algorithm._replace(
                rounds=direct.to_root if method in GATHERS else direct.from_root
            )
        request = Request(COLLECTIVE_OF[method], "all_to_all", BYTE, None, root, algorithm)
        task, host = self._group.planner.task(request, 0), self.endpoint.host
        # Blocks that go one way are copied twice, but by two cores at once.
        wanted = Adjustments(single_copy=None if root is None else False)
        protocol = choose_protocol(task, self.endpoint.links, wanted)
        return assemble(task, protocol, host.fifos.edge_of if host.fifos else {})

    def _bytes_of(
        self, message: Message, element: Element | None, is_read: bool
    ) -> NDArray[np.uint8]:
        """A reduction's elements are as in an array, and anything else is packed."""
        if _is_usable(message, element):
            memory = MPI.buffer.fromaddress(message.address, message.nbytes)
            return np.frombuffer(cast(memoryview, memory), np.uint8)
        plain = np.empty(
            message.entries * element.itemsize if element else message.nbytes, np.uint8
        )
        if is_read and plain.size:
            self._copy(message.spec(), [plain, element.datatype if element else MPI.PACKED])
        return plain

    def _write_back(
        self, plain: NDArray[np.uint8], message: Message, element: Element | None
    ) -> None:
        if _is_usable(message, element) or not plain.size:
            return
        if element is None and message.nbytes in UNPACKED_BYTES and not message.on_device:
            _unpack(plain, message)
        else:
            self._copy([plain, element.datatype if element else MPI.PACKED], message.spec())

    def _copy(self, source: Any, target: Any) -> None:
        """MPI knows every datatype, and reaches device memory if the program's call would."""
        self.endpoint.comm.Sendrecv(source, self.rank, PACKING_TAG, target, self.rank, PACKING_TAG)


def _dtype_of(element: Element) -> np.dtype[Any]:
    if element.ops == LOCATING:
        return np.dtype(",".join(element.code), align=True)
    return np.dtype(np.dtype(element.code).name)


def _is_usable(message: Message, element: Element | None) -> bool:
    return message.is_dense and message.address % (element.itemsize if element else 1) == 0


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
