"""Decides whether a buffer call can be taken over.

No rank may decide alone. So a call is passed on only for what MPI requires all ranks to agree on,
or because it is invalid, and then MPI raises before it sends anything.
"""

from functools import cache
from typing import Any, NamedTuple

from mpi4py import MPI

from hpccoll.engine.takeover_layout import Method
from hpccoll.interop import messages
from hpccoll.interop.elements import Element, Op, find_element, find_op
from hpccoll.interop.messages import Message

REDUCING = (Method.Allreduce, Method.Reduce)
ROOTED = (Method.Reduce, Method.Bcast)
INVALID = "invalid arguments"
OTHER_OP = "the op is not supported"
OTHER_DATATYPE = "the datatype is not supported with this op"
EMPTY = "nothing to send"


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
