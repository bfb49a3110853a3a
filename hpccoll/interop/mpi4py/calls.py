"""Reads buffers by mpi4py's rules, and decides whether a call on them can be taken over.

No rank may decide alone. So a call is passed on only for what MPI requires all ranks to agree on,
or because it is invalid, and then MPI raises before it sends anything.
"""

import contextlib
import itertools
import operator
import struct
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py.layout import Method

BYTE_CODE = "B"
DLPACK_CPU = 1
NATIVE_ORDER = "@<" if sys.byteorder == "little" else "@>!"


class Message(NamedTuple):
    owner: Any
    address: int
    entries: int  # in each block
    blocks: int
    datatype: MPI.Datatype
    block_bytes: int  # of the type signature
    on_device: bool

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes

    @property
    def is_dense(self) -> bool:
        """Whether its bytes lie in host memory just as they travel."""
        return bool(self.address) and not self.on_device and _is_dense(self.datatype)

    def part(self, first: int, entries: int) -> "Message":
        """Return one block, which starts at the entry `first`."""
        address, nbytes = self.address + first * self.datatype.extent, entries * self.datatype.size
        return self._replace(address=address, entries=entries, blocks=1, block_bytes=nbytes)

    def spec(self) -> list[Any]:
        """Describe all blocks to mpi4py."""
        memory = MPI.buffer.fromaddress(self.address, 0) if self.address else MPI.BOTTOM
        return [memory, self.entries * self.blocks, self.datatype]


def is_in_place(sendbuf: object) -> bool:
    """`IN_PLACE` is also a buffer, so it may be given with a datatype, which is then ignored."""
    if isinstance(sendbuf, list | tuple) and sendbuf and sendbuf[0] is MPI.IN_PLACE:
        _, count, displacement, datatype = _fields(sendbuf)
        read([b"", count, displacement, datatype], must_write=False)
        return True
    return sendbuf is MPI.IN_PLACE or sendbuf is None


def read(spec: Any, *, must_write: bool, blocks: int = 1) -> Message:
    owner, count, displacement, datatype = _fields(spec)
    if owner is MPI.IN_PLACE:
        raise ValueError("this buffer cannot be in place")
    address, length, on_device = 0, 0, False
    if owner is not None and owner is not MPI.BOTTOM:
        memory = MPI.buffer.frombuffer(owner, readonly=not must_write)
        address, length = memory.address, memory.nbytes
        code, on_device = _element_of(owner, needs_code=datatype is None)
        datatype = code if datatype is None else datatype
    if not isinstance(datatype, MPI.Datatype):
        datatype = MPI.Datatype.fromcode(datatype)
    if not datatype:  # MPI would report it to a handler that may end the job
        raise ValueError("the datatype is null")

    extent = datatype.extent
    if displacement is not None and (displacement := operator.index(displacement)):
        if displacement < 0 or not 0 < displacement * extent <= length:
            raise ValueError("the displacement is out of bounds")
        address, length = address + displacement * extent, length - displacement * extent
    if count is None:
        count, remainder = divmod(length, extent * blocks) if length else (0, 0)
        if remainder:
            raise ValueError("the buffer is not a whole number of blocks")
    count = operator.index(count)
    if count < 0 or (count and owner is None):
        raise ValueError("the count is out of bounds")
    return Message(owner, address, count, blocks, datatype, count * datatype.size, on_device)


def _fields(spec: Any, pair: Any = list | tuple) -> tuple[Any, Any, Any, Any]:
    """Return the buffer, the count, the displacement and the datatype.

    A count of the type `pair` includes the displacement.
    """
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    displacement = datatype = None
    if len(spec) == 2:
        owner, count = spec
        if isinstance(count, MPI.Datatype | str):
            count, datatype = None, count
    elif len(spec) == 3:
        owner, count, datatype = spec
    else:
        owner, count, displacement, datatype = spec
        return owner, count, displacement, datatype
    if isinstance(count, pair):
        count, displacement = count
    return owner, count, displacement, datatype


def _element_of(owner: Any, needs_code: bool) -> tuple[str, bool]:
    """Return the type code of `owner`'s elements, and whether they are on a device."""
    ndarray: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if isinstance(owner, ndarray):  # some dtypes have no code
        return memoryview(owner).format.lstrip(NATIVE_ORDER) if needs_code else "", False
    try:
        return memoryview(owner).format.lstrip(NATIVE_ORDER), False
    except (BufferError, TypeError, ValueError):
        pass
    if interface := _cuda_interface_of(owner):
        return _code_of(interface["typestr"]) if needs_code else "", True
    on_device = owner.__dlpack_device__()[0] != DLPACK_CPU
    return _dlpack_code(owner, on_device) if needs_code else "", on_device


def _cuda_interface_of(owner: Any) -> Any:
    """torch raises for a dtype that only DLPack can describe."""
    try:
        return owner.__cuda_array_interface__
    except Exception:
        return None


def _dlpack_code(owner: Any, on_device: bool) -> str:
    import numpy as np

    if not on_device:
        with contextlib.suppress(BufferError, RuntimeError):
            return np.from_dlpack(owner).dtype.char
    # NumPy cannot import it, but libraries name their dtypes as NumPy does.
    name = str(getattr(owner, "dtype", "")).rpartition(".")[-1]
    if name == "complex32":
        raise TypeError("MPI has no datatype for pairs of halves")
    return _code_of(name)


def _code_of(dtype_name: str) -> str:
    """mpi4py sends a foreign array as bytes unless its numbers are of NumPy's own kinds."""
    import numpy as np

    try:
        dtype = np.dtype(dtype_name)
    except TypeError:
        return BYTE_CODE
    if not dtype.isnative:
        raise BufferError("the byte order is not native")
    return dtype.char if issubclass(dtype.type, np.number | np.bool) else BYTE_CODE


def _is_dense(datatype: MPI.Datatype) -> bool:
    if datatype.is_predefined:
        return datatype.size == datatype.extent
    if datatype.combiner not in (MPI.COMBINER_CONTIGUOUS, MPI.COMBINER_DUP):
        return False
    *_, (element,) = datatype.Get_contents()
    try:
        return _is_dense(element)
    finally:
        if not element.is_predefined:
            element.Free()


ARITHMETIC = ("sum", "prod")
ORDERING = ("min", "max")
BITWISE = ("band", "bor", "bxor")
LOGICAL = ("land", "lor")
ALL_OPS = ARITHMETIC + ORDERING + BITWISE + LOGICAL
LOCATING = ("minloc", "maxloc")
CODES_OF_PAIR = {
    "DOUBLE_INT": "di",
    "FLOAT_INT": "fi",
    "LONG_INT": "li",
    "TWOINT": "ii",
    "SHORT_INT": "hi",
}
COMPLEX_CODES = "DF"
OPS_OF_CODE = {
    "?": LOGICAL,
    **dict.fromkeys(COMPLEX_CODES, ARITHMETIC),
    **dict.fromkeys("df", ARITHMETIC + ORDERING),
}
CODE_OF_BITS = {8: "b", 16: "h", 32: "i", 64: "q"}

SCATTERING = (Method.Reduce_scatter, Method.Reduce_scatter_block)
REDUCING = (Method.Allreduce, Method.Reduce, Method.Scan, Method.Exscan, *SCATTERING)
GATHERS, SCATTERS = (Method.Gather, Method.Gatherv), (Method.Scatter, Method.Scatterv)
ROOTED = (Method.Reduce, Method.Bcast, *GATHERS, *SCATTERS)
INVALID = "invalid arguments"
NO_COUNTS = "no recvcounts, so mpi4py exchanges them itself"
EMPTY = "nothing to send"


class Op(NamedTuple):
    op: MPI.Op
    name: str


class Element(NamedTuple):
    datatype: MPI.Datatype
    code: str  # NumPy's, for the dtype or for each field of a pair
    itemsize: int
    ops: tuple[str, ...]
    is_inferred: bool  # mpi4py gives arrays of that dtype this datatype


def _element(datatype: MPI.Datatype, is_inferred: bool, code: str) -> Element:
    itemsize = struct.calcsize(2 * code.lower() if code in COMPLEX_CODES else code)
    return Element(datatype, code, itemsize, OPS_OF_CODE.get(code, ALL_OPS), is_inferred)


@cache
def list_elements() -> list[Element]:
    """The compiled entry searches them in this order. MPI must have been started."""
    inferred = {
        "d": MPI.DOUBLE,
        "l": MPI.LONG,
        "f": MPI.FLOAT,
        "i": MPI.INT,
        "B": MPI.UNSIGNED_CHAR,
        "D": MPI.C_DOUBLE_COMPLEX,
        "F": MPI.C_FLOAT_COMPLEX,
        "?": MPI.C_BOOL,
        "q": MPI.LONG_LONG,
        "h": MPI.SHORT,
        "b": MPI.SIGNED_CHAR,
        "L": MPI.UNSIGNED_LONG,
        "Q": MPI.UNSIGNED_LONG_LONG,
        "I": MPI.UNSIGNED,
        "H": MPI.UNSIGNED_SHORT,
    }
    elements = [_element(datatype, True, code) for code, datatype in inferred.items()]
    elements.append(_element(MPI.BYTE, False, "B")._replace(ops=BITWISE))
    for bits, code in CODE_OF_BITS.items():
        elements.append(_element(getattr(MPI, f"INT{bits}_T"), False, code))
        elements.append(_element(getattr(MPI, f"UINT{bits}_T"), False, code.upper()))
    # Python programs often give these for NumPy's types, on some ranks or on all.
    aliases = [
        (MPI.DOUBLE_COMPLEX, "D"),
        (MPI.COMPLEX, "F"),
        (MPI.DOUBLE_PRECISION, "d"),
        (MPI.REAL8, "d"),
        (MPI.REAL4, "f"),
    ]
    elements += [_element(datatype, False, code) for datatype, code in aliases]
    elements = [e for e in elements if e.datatype and e.datatype.size == e.itemsize]
    for name, codes in CODES_OF_PAIR.items():
        datatype, itemsize = getattr(MPI, name), struct.calcsize(f"{codes}0{codes[0]}")
        if datatype and datatype.extent == itemsize:
            elements.append(Element(datatype, codes, itemsize, LOCATING, is_inferred=False))
    return elements


@cache
def _elements_by_handle() -> dict[int, Element]:
    return {element.datatype.handle: element for element in reversed(list_elements())}


_OPS = [Op(getattr(MPI, name.upper()), name) for name in ALL_OPS + LOCATING]
_OP_OF_HANDLE = {entry.op.handle: entry for entry in _OPS}


def find_element(datatype: MPI.Datatype) -> Element | None:
    return _elements_by_handle().get(datatype.handle)


def find_op(op: object) -> Op | None:
    return _OP_OF_HANDLE.get(op.handle) if isinstance(op, MPI.Op) else None


class BufferCall(NamedTuple):
    method: Method
    sent: Message | None = None  # None if in place, or not significant on this rank
    received: Message | None = None
    root: int | None = None
    op: Op | None = None
    element: Element | None = None
    counts: list[int] | None = None  # of a reduce-scatter
    outgoing: Sequence[Message | None] = ()  # by rank, where only a block's ends know its length
    incoming: Sequence[Message | None] = ()

    @property
    def messages(self) -> list[Message]:
        return list(filter(None, (self.sent, self.received, *self.outgoing, *self.incoming)))

    @property
    def block_bytes(self) -> int:
        """A length that all ranks know."""
        first = self.sent or self.received
        return first.block_bytes if first else 0


def examine(
    method: Method, sendbuf: Any, recvbuf: Any, op: Any, root: Any, rank: int, size: int
) -> BufferCall | str:
    """Return the call, or the reason for passing it on."""
    if method is Method.Barrier:
        return BufferCall(method)
    known_op, counts = find_op(op), root if method is Method.Reduce_scatter else None
    if method in REDUCING and known_op is None:
        return f"{_name_of(op)} is not supported" if isinstance(op, MPI.Op) else INVALID
    if method is Method.Reduce_scatter and counts is None:
        return NO_COUNTS
    try:
        root = check_root(root, size) if method in ROOTED else None
        if method >= Method.Gather:
            outgoing, incoming = _read_blocks(method, sendbuf, recvbuf, root, rank, size)
            return BufferCall(method, root=root, outgoing=outgoing, incoming=incoming)
        sent: Message | None
        received: Message | None
        if method in SCATTERING:
            sent, received, counts = _read_scattering(sendbuf, recvbuf, counts, rank, size)
        else:
            sent, received = _read(method, sendbuf, recvbuf, root == rank, size)
    except Exception:
        return INVALID
    first = sent or received
    assert first is not None
    element = find_element(first.datatype)
    if known_op is not None and (element is None or known_op.name not in element.ops):
        name = first.datatype.name or "a derived datatype"
        return f"{_name_of(known_op.op)} is not supported on {name}"
    if first.block_bytes == 0:
        return EMPTY
    return BufferCall(method, sent, received, root, known_op, element if known_op else None, counts)


def _name_of(op: MPI.Op) -> str:
    names = (name for name, each in vars(MPI).items() if isinstance(each, MPI.Op) and each == op)
    return next((f"MPI_{name}" for name in names), "an op of the program's")


def check_root(root: Any, size: int) -> int:
    """mpi4py takes as a root whatever number converts to an int."""
    if not (hasattr(root, "__int__") or hasattr(root, "__index__")):
        raise TypeError("the root is not a number")
    number = int(root)
    if not 0 <= number < size:
        raise ValueError("the root is out of range")
    return number


def _read(
    method: Method, sendbuf: Any, recvbuf: Any, is_root: bool, size: int
) -> tuple[Message | None, Message | None]:
    if method is Method.Bcast and not is_root:
        return None, read(sendbuf, must_write=True)
    if method is Method.Bcast or (method is Method.Reduce and not is_root):
        return read(sendbuf, must_write=False), None
    received = read(recvbuf, must_write=True, blocks=1 if method in REDUCING else size)
    if is_in_place(sendbuf):
        return None, received
    sent = read(sendbuf, must_write=False, blocks=size if method is Method.Alltoall else 1)
    if sent.block_bytes != received.block_bytes:
        raise ValueError("the buffers differ in length")
    if method in REDUCING and sent.datatype != received.datatype:
        raise ValueError("the buffers differ in datatype")
    return sent, received


def _read_scattering(
    sendbuf: Any, recvbuf: Any, counts: Any, rank: int, size: int
) -> tuple[Message, Message, list[int]]:
    """Return all that this rank gives, its part of the result, and the counts."""
    received = read(recvbuf, must_write=True)
    if is_in_place(sendbuf):
        whole = read(recvbuf, must_write=True, blocks=size if counts is None else 1)
    else:
        whole = read(sendbuf, must_write=False, blocks=size if counts is None else 1)
    counts = [whole.entries] * size if counts is None else _integers(counts, size)
    if whole.entries * whole.blocks != sum(counts) or whole.datatype != received.datatype:
        raise ValueError("the buffers do not fit the counts")
    if not is_in_place(sendbuf) and received.entries != counts[rank]:
        raise ValueError("the result does not fit its count")
    return whole.part(0, sum(counts)), received.part(0, counts[rank]), counts


def _read_blocks(
    method: Method, sendbuf: Any, recvbuf: Any, root: int | None, rank: int, size: int
) -> tuple[list[Message | None], list[Message | None]]:
    """Return what goes to each rank, and what comes from each."""
    outgoing: list[Message | None] = [None] * size
    incoming: list[Message | None] = [None] * size
    if root is not None:
        is_gather = method in GATHERS
        own, whole = (sendbuf, recvbuf) if is_gather else (recvbuf, sendbuf)
        ours, roots = (outgoing, incoming) if is_gather else (incoming, outgoing)
        if root == rank:
            roots[:] = _read_each(method, whole, is_gather, size)
        if root == rank and is_in_place(own):
            roots[rank] = None
        else:
            ours[root] = read(own, must_write=not is_gather)
        return outgoing, incoming
    incoming[:] = _read_each(method, recvbuf, True, size)
    if method is Method.Allgatherv:
        own = incoming[rank] if is_in_place(sendbuf) else read(sendbuf, must_write=False)
        return [own] * size, incoming
    outgoing[:] = incoming if is_in_place(sendbuf) else _read_each(method, sendbuf, False, size)
    return outgoing, incoming


def _read_each(method: Method, spec: Any, must_write: bool, size: int) -> list[Message]:
    if method in (Method.Gather, Method.Scatter):
        whole = read(spec, must_write=must_write, blocks=size)
        return [whole.part(rank * whole.entries, whole.entries) for rank in range(size)]
    if method is Method.Alltoallw:
        return _read_with_types(spec, must_write, size)
    owner, counts, displacements, datatype = _fields(spec, pair=tuple)
    whole = read([owner, None if counts is None else 0, None, datatype], must_write=must_write)
    if counts is None:
        share, extra = divmod(whole.entries, size)
        counts = [share + (rank < extra) for rank in range(size)]
    counts = [operator.index(counts)] * size if _is_integer(counts) else _integers(counts, size)
    if displacements is None:
        displacements = list(itertools.accumulate(counts[:-1], initial=0))
    elif _is_integer(displacements):
        displacements = [rank * operator.index(displacements) for rank in range(size)]
    starts = _integers(displacements, size, may_be_negative=True)
    return list(map(whole.part, starts, counts))


def _read_with_types(spec: Any, must_write: bool, size: int) -> list[Message]:
    owner, *places, datatypes = spec
    counts, offsets = places[0] if len(places) == 1 else places or (None, None)
    if counts is None and offsets is None and owner is not MPI.BOTTOM:
        counts, offsets = [1] * size, [0] * size
    if owner is None or len(datatypes) != size:
        raise ValueError("there must be a buffer, and a datatype for each rank")
    whole, messages = read([owner, 0, MPI.BYTE], must_write=must_write), []
    offsets = _integers(offsets, size, may_be_negative=True)
    for count, offset, datatype in zip(_integers(counts, size), offsets, datatypes, strict=True):
        if not isinstance(datatype, MPI.Datatype) or (count and not datatype):
            raise TypeError("that is no datatype")
        placed = whole._replace(address=whole.address + offset, datatype=datatype or MPI.BYTE)
        messages.append(placed.part(0, count))
    return messages


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def _integers(values: Any, size: int, may_be_negative: bool = False) -> list[int]:
    integers = [int(value) for value in values]
    if len(integers) != size or (min(integers) < 0 and not may_be_negative):
        raise ValueError("there must be a count for each rank")
    return integers


def is_refused_alias(call: BufferCall, rank: int) -> bool:
    """MPI forbids giving one buffer twice, but some libraries allow it, and programs rely on it."""
    sent, received = call.sent, call.received
    if sent is None or received is None or not sent.address or call.method in SCATTERING:
        return False
    own_block = rank * received.block_bytes if call.method is Method.Allgather else 0
    if sent.address != received.address + own_block:
        return False
    return _refuses_alias(call.method, is_single=sent.entries == 1)


@cache
def _refuses_alias(method: Method, is_single: bool) -> bool:
    both = [bytearray(1 if is_single else 2), MPI.UNSIGNED_CHAR]
    try:
        getattr(MPI.Intracomm, method.name)(MPI.COMM_SELF, both, both)
    except MPI.Exception:
        return True
    return False
