"""Decides whether a buffer call can be taken over.

No rank may decide alone. So a call is passed on only for what MPI requires all ranks to agree on,
or because it is invalid, and then MPI raises before it sends anything.
"""

import struct
from functools import cache
from typing import Any, NamedTuple

from mpi4py import MPI

from hpccoll.interop.mpi4py import messages
from hpccoll.interop.mpi4py.layout import Method
from hpccoll.interop.mpi4py.messages import Message

ARITHMETIC = ("sum", "prod")
ORDERING = ("min", "max")
BITWISE = ("band", "bor", "bxor")
LOGICAL = ("land", "lor")
ALL_OPS = ARITHMETIC + ORDERING + BITWISE + LOGICAL
COMPLEX_CODES = "DF"
OPS_OF_CODE = {
    "?": LOGICAL,
    **dict.fromkeys(COMPLEX_CODES, ARITHMETIC),
    **dict.fromkeys("df", ARITHMETIC + ORDERING),
}
CODE_OF_BITS = {8: "b", 16: "h", 32: "i", 64: "q"}

REDUCING = (Method.Allreduce, Method.Reduce)
ROOTED = (Method.Reduce, Method.Bcast)
INVALID = "invalid arguments"
OTHER_OP = "the op is not supported"
OTHER_DATATYPE = "the datatype is not supported with this op"
EMPTY = "nothing to send"


class Op(NamedTuple):
    op: MPI.Op
    name: str


class Element(NamedTuple):
    datatype: MPI.Datatype
    code: str  # NumPy's, for the dtype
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
    return [e for e in elements if e.datatype and e.datatype.size == e.itemsize]


@cache
def _elements_by_handle() -> dict[int, Element]:
    return {element.datatype.handle: element for element in reversed(list_elements())}


_OPS = [Op(getattr(MPI, name.upper()), name) for name in ALL_OPS]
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

    @property
    def messages(self) -> list[Message]:
        return [message for message in (self.sent, self.received) if message is not None]

    @property
    def block_bytes(self) -> int:
        return self.messages[0].block_bytes if self.messages else 0


def examine(
    method: Method, sendbuf: Any, recvbuf: Any, op: Any, root: Any, rank: int, size: int
) -> BufferCall | str:
    """Return the call, or the reason for passing it on."""
    if method is Method.Barrier:
        return BufferCall(method)
    known_op = find_op(op)
    if method in REDUCING and known_op is None:
        return OTHER_OP
    try:
        root = check_root(root, size) if method in ROOTED else None
        sent, received = _read(method, sendbuf, recvbuf, root == rank, size)
    except Exception:
        return INVALID
    first = sent or received
    assert first is not None
    element = find_element(first.datatype)
    if known_op is not None and (element is None or known_op.name not in element.ops):
        return OTHER_DATATYPE
    if first.block_bytes == 0:
        return EMPTY
    return BufferCall(method, sent, received, root, known_op, element if known_op else None)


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
        return None, messages.read(sendbuf, must_write=True)
    if method is Method.Bcast or (method is Method.Reduce and not is_root):
        return messages.read(sendbuf, must_write=False), None
    received = messages.read(recvbuf, must_write=True, blocks=1 if method in REDUCING else size)
    if messages.is_in_place(sendbuf):
        return None, received
    sent = messages.read(sendbuf, must_write=False, blocks=size if method is Method.Alltoall else 1)
    if sent.block_bytes != received.block_bytes:
        raise ValueError("the buffers differ in length")
    if method in REDUCING and sent.datatype != received.datatype:
        raise ValueError("the buffers differ in datatype")
    return sent, received


def is_refused_alias(call: BufferCall, rank: int) -> bool:
    """MPI forbids giving one buffer twice, but some libraries allow it, and programs rely on it."""
    sent, received = call.sent, call.received
    if sent is None or received is None or not sent.address:
        return False
    own_block = rank * received.block_bytes if call.method is Method.Allgather else 0
    if sent.address != received.address + own_block:
        return False
    return _refuses_alias(call.method, is_single=sent.entries == 1)


@cache
def _refuses_alias(method: Method, is_single: bool) -> bool:
    both = [bytearray(1 if is_single else 2), MPI.UNSIGNED_CHAR]
    try:
        getattr(MPI.Comm, method.name)(MPI.COMM_SELF, both, both)
    except MPI.Exception:
        return True
    return False
