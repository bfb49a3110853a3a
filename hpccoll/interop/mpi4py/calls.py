"""Decides whether a call can be taken over.

No rank may decide alone. So a call is passed on only for what MPI requires all ranks to agree on,
or because it is invalid, and then MPI raises before it sends anything.
"""

from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import mpi4py
from mpi4py import MPI

from hpccoll.interop.mpi4py.datatypes import Element, Op, find_element, find_op
from hpccoll.interop.mpi4py.layout import Method, Pickling
from hpccoll.interop.mpi4py.messages import (
    Message,
    integer_of,
    integers,
    is_in_place,
    owner_of,
    read,
    read_equal,
    read_vector,
    read_with_types,
)

SCATTERING = (Method.Reduce_scatter, Method.Reduce_scatter_block)
SCANS = (Method.Scan, Method.Exscan)
REDUCING = (Method.Allreduce, Method.Reduce, *SCANS, *SCATTERING)
GATHERS, SCATTERS = (Method.Gather, Method.Gatherv), (Method.Scatter, Method.Scatterv)
ROOTED = (Method.Reduce, Method.Bcast, *GATHERS, *SCATTERS)
ROOTED_ON_OBJECTS = (Pickling.reduce, Pickling.bcast, Pickling.gather, Pickling.scatter)
INVALID = "invalid arguments"
NO_COUNTS = "no recvcounts, so mpi4py exchanges them itself"

# mpi4py reads these as it is imported, and never again.
PICKLE = MPI.pickle
REDUCES_BY_TREE = bool(mpi4py.rc.fast_reduce)

NO_RESULT = object()  # what the compiled entry returns for a call that it declines


class Original(NamedTuple):
    """One of mpi4py's methods, and what picks its operands from the arguments of an entry."""

    function: Callable[..., Any]
    operands_of: Callable[[tuple[Any, ...]], tuple[Any, ...]]

    def call(self, *arguments: Any) -> Any:
        return self.function(*self.operands_of(arguments))


def _original_on_buffers(method: Method) -> Original:
    comm, sendbuf, recvbuf, op, root = range(5)
    function = getattr(MPI.Intracomm, method.name)
    if method is Method.Barrier:
        return Original(function, itemgetter(slice(sendbuf)))
    if method is Method.Reduce_scatter:  # its counts stand in for a root
        return Original(function, itemgetter(comm, sendbuf, recvbuf, root, op))
    buffers = [sendbuf] if method is Method.Bcast else [sendbuf, recvbuf]
    options = [op] * (method in REDUCING) + [root] * (method in ROOTED)
    return Original(function, itemgetter(comm, *buffers, *options))


def _original_on_objects(method: Pickling) -> Original:
    comm, obj, op, root = range(4)
    options = [op] * (method <= Pickling.reduce) + [root] * (method in ROOTED_ON_OBJECTS)
    return Original(getattr(MPI.Comm, method.name), itemgetter(comm, obj, *options))


ON_BUFFERS = list(map(_original_on_buffers, Method))
ON_OBJECTS = list(map(_original_on_objects, Pickling))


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

    @property
    def is_empty(self) -> bool:
        """Whether all ranks know that there is nothing to do."""
        return bool(self.sent or self.received) and self.block_bytes == 0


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
    root = rank_of(root, size) if method in ROOTED else None
    if method in ROOTED and root is None:
        return INVALID
    try:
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
    ops = () if element is None else element.scan_ops if method in SCANS else element.ops
    if known_op is not None and known_op.name not in ops:
        name = first.datatype.name or "a derived datatype"
        return f"{_name_of(known_op.op)} is not supported on {name}"
    return BufferCall(method, sent, received, root, known_op, element if known_op else None, counts)


def _name_of(op: MPI.Op) -> str:
    names = (name for name, each in vars(MPI).items() if isinstance(each, MPI.Op) and each == op)
    return next((f"MPI_{name}" for name in names), "an op of the program's")


def rank_of(root: Any, size: int) -> int | None:
    """Return None if it is invalid."""
    try:
        rank = integer_of(root)
    except (OverflowError, TypeError, ValueError):
        return None
    return rank if 0 <= rank < size else None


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
    counts = [whole.entries] * size if counts is None else integers(counts, size)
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
    if sendbuf is None or owner_of(sendbuf) is MPI.IN_PLACE:
        return incoming, incoming
    outgoing[:] = _read_each(method, sendbuf, False, size)
    return outgoing, incoming


def _read_each(method: Method, spec: Any, must_write: bool, size: int) -> list[Message]:
    if method in (Method.Gather, Method.Scatter):
        return read_equal(spec, must_write, size)
    return (read_with_types if method is Method.Alltoallw else read_vector)(spec, must_write, size)


def is_refused_alias(call: BufferCall, rank: int) -> bool:
    """MPI forbids giving one buffer twice, but some libraries allow it, and programs rely on it."""
    sent, received = call.sent, call.received
    if sent is None or received is None or not sent.address or call.is_empty:
        return False
    if call.method in SCATTERING:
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
