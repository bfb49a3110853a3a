"""Random legal mpi4py calls. The same seed makes the same call on any communicator."""

import collections
import enum
import operator
import random
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np
from mpi4py import MPI
from mpi4py.util import dtlib

from support.mpi4py_buffers import Buffers, Element

COUNTS = (0, 1, 1, 1, 2, 3, 6, 7, 16, 63, 255, 1026, 4099)
LONG_COUNTS = (33_001, 140_002)
SHORT_COUNT = 16
LONG_SHARE = 0.04
PAIRS_SHARE = 0.15
MOST_RECORDS = 255  # more have a test of their own
INTEGERS = "bBhHiIlLqQ"
OPS_BY_CODES = {
    INTEGERS: ("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR"),
    "fddddg": ("SUM", "SUM", "PROD", "MIN", "MAX"),
    "FD": ("SUM", "PROD"),
    "?": ("LAND", "LOR", "LXOR"),
}


class Colour(enum.IntEnum):
    RED = 1


class Metres(float):
    def __add__(self, other):
        return Metres(float(self) + other)


NUMBERS = (1, -3, 0, True, False, 0.5, -0.0, 2.0, np.float64(1.5), np.float32(2), np.int64(3))
# Any rank's member of a family can be combined with any other's, by each of the family's ops.
FAMILIES = [
    ((0.5, -2.0, 0.0, -0.0, 8.0), ("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "LXOR")),
    ((1.0, float("nan"), float("inf"), -float("inf")), ("SUM", "MIN", "MAX")),
    ((0, 5, -7, 2**62, 2**63 - 1, -(2**63), 2**64, 10**30), ("SUM", "PROD", "MAX", "BAND", "BXOR")),
    ((True, False), ("SUM", "PROD", "MIN", "LAND", "LOR", "LXOR", "BAND", "BOR", "BXOR")),
    ((np.True_, np.False_, True), ("SUM", "MAX", "LAND", "LOR", "BOR")),
    ((np.float64(0.25), np.float64(-4)), ("SUM", "PROD", "MIN", "MAX")),
    ((np.int8(2), np.uint8(2), np.int32(-1), np.float16(2), np.uint64(1)), ("SUM", "MAX")),
    ((np.longlong(2), np.int64(1), np.longdouble(3), np.intc(1)), ("SUM", "MIN")),
    (NUMBERS, ("SUM", "PROD", "MIN", "MAX", "LAND", "LOR", "REPLACE", "NO_OP")),
    ((1, 1.0, True, np.float32(1), Colour.RED), ("MIN", "MAX", "SUM")),
    ((1 + 2j, 3, 0.5, np.complex64(1j), np.complex128(2)), ("SUM",)),
    ((Metres(2), 1.0, Fraction(1, 4), 2, Colour.RED), ("SUM", "MAX")),
    ((Decimal("0.1"), 3), ("SUM", "PROD")),
    ((np.arange(3.0), np.ones(3, np.int32), 2, 0.5, np.array(4.0)), ("SUM", "PROD")),
    ((np.ones((2, 2), order="F"), np.ones((40_000, 1, 1))), ("SUM",)),
    (("a", "", "bc" * 400), ("SUM", "MIN", "LOR")),
    (([1], [], [None, "x"]), ("SUM", "LAND")),
    (({1}, {2, 3}, frozenset({3})), ("BOR", "BAND")),
    ((collections.Counter("ab"), collections.Counter("b")), ("SUM",)),
    (((1.0, 0), (1, 1), (-2.5, 2)), ("MINLOC", "MAXLOC", "SUM")),
    ((None, 0, 3.5), ("LOR", "LAND")),
]
OBJECTS = (
    *(member for members, _ in FAMILIES for member in members),
    *(b"", bytes(100_000), bytearray(b"ab"), {"dt": 0.1}, range(3), np.datetime64("2000-01-02")),
    *(np.str_("text"), np.timedelta64(3, "s"), ValueError("no"), MPI.SUM, MPI.DOUBLE, "\ud800"),
)


def portrait(value):
    """Tells apart what `==` does not: types, signed zeros, NaNs and memory order."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.flags.writeable, value.tobytes()
    if isinstance(value, MPI.Op | MPI.Datatype):
        return value.handle
    return type(value), repr(value)


def _keep_left_digits(left, right, datatype):
    """Associative, but it does not commute."""
    left, right = np.frombuffer(left, np.int64), np.frombuffer(right, np.int64)
    right[:] = np.where(left != 0, left, right)


class Call:
    def __init__(self, comm, seed):
        self.comm = comm
        self.shared = random.Random(seed)  # draws alike on all ranks
        self.own = random.Random(f"{seed} {comm.rank}")
        self.buffers = Buffers(self.own)
        self.story = self.buffers.story
        self.root = self.shared.randrange(comm.size)
        self.count = self.shared.choice(
            LONG_COUNTS if self.shared.random() < LONG_SHARE else COUNTS
        )
        self.is_reduced = False
        self._first_contents = None
        self._numbers = np.random.default_rng(self.own.getrandbits(32))

    def outcome(self, kind):
        """Make a call of this kind, and return all that it may have changed."""
        self.story.append(f"{kind.__name__}, count {self.count}, root {self.root}")
        returned = kind(self)
        self.buffers.free()
        return returned, self._first_contents, self.buffers.contents(self.is_reduced)

    def invoke(self, method, **arguments):
        """Any leading part of the arguments goes by position, and a default may be left out."""
        for name, default in (("root", 0), ("op", MPI.SUM)):
            if list(arguments)[-1:] == [name] and arguments[name] is default and self.toss():
                del arguments[name]
        by_position = list(arguments)[: self.own.randint(0, len(arguments))]
        self.story.append(f"{method} with {by_position} by position")
        leading = [arguments.pop(name) for name in by_position]
        if method[0].isupper():  # Python may read the first call, and compiled code the second
            restore = self.buffers.saved()
            getattr(self.comm, method)(*leading, **arguments)
            self._first_contents = self.buffers.contents(self.is_reduced)
            restore()
        return getattr(self.comm, method)(*leading, **arguments)

    def toss(self):
        return self.own.random() < 0.5

    def any_root(self):
        return self.own.choice([int, int, np.int64])(self.root)

    def in_place(self):
        return self.buffers.pick({"IN_PLACE": lambda: MPI.IN_PLACE, "None": lambda: None})

    def small_values(self, dtype):
        """No order of summing or multiplying these rounds or overflows."""
        lowest, highest = {"u": (0, 2), "b": (0, 1)}.get(dtype.kind, (-2, 2))

        def fill(count):
            real, imaginary = self._numbers.integers(lowest, highest + 1, (2, count))
            return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

        return fill

    def any_bits(self, dtype):
        return lambda count: np.frombuffer(self._numbers.bytes(count * dtype.itemsize), dtype)

    def operands(self):
        """Return an op, and a maker of messages. mpi4py wants one datatype for both of a call's."""
        if self.shared.random() < PAIRS_SHARE:
            return self.pairs()
        self.is_reduced = True
        codes = self.shared.choice([*OPS_BY_CODES, INTEGERS, "fddddg"])
        code, op = self.shared.choice(codes), self.shared.choice(OPS_BY_CODES[codes])
        self.story.append(f"{op} of {code!r}")
        datatype, dtype = Element.of(code)
        fill = self.any_bits(dtype) if op.startswith("B") else self.small_values(dtype)
        spelling = self.own.choice([None, None, datatype, code])

        def message(is_read_only=False, count=self.count, blocks=1):
            if spelling is None:
                return self.buffers.inferred(fill, count, blocks, is_read_only)
            return self.buffers.explicit(spelling, fill, count, blocks, is_read_only)

        return getattr(MPI, op), message

    def pairs(self):
        """The same for the ops that locate an extreme. There are many ties."""
        self.is_reduced = True
        name = self.shared.choice(["DOUBLE_INT", "FLOAT_INT", "LONG_INT", "TWOINT", "SHORT_INT"])
        self.story.append(name)
        datatype = getattr(MPI, name)
        dtype = dtlib.to_numpy_dtype(datatype)

        def message(is_read_only=False, count=self.count, blocks=1):
            values = np.zeros(count * blocks, dtype)
            for field in dtype.names:
                values[field] = self._numbers.integers(-2, 3, len(values))
            return [self.buffers.hold(values), count, datatype]

        return self.shared.choice([MPI.MINLOC, MPI.MAXLOC]), message

    def counts(self):
        """Return one for each rank. They may all be equal, and often some are 0."""
        choices = [self.count] if self.shared.random() < 0.2 else [0, 1, 2, SHORT_COUNT, self.count]
        return [self.shared.choice(choices) for _ in range(self.comm.size)]

    def uneven_cargo(self):
        """Return makers of messages: of one block, for a `v` call, and for `Alltoallw`."""
        code, unit = self.shared.choice("bhifddD"), self.shared.choice([1, 2, 6])
        self.story.append(f"of {code!r} in units of {unit}")
        datatype, dtype = Element.of(code)
        fill, buffers = self.any_bits(dtype), self.buffers

        def single(count, is_read_only=False, may_derive=True):
            choices = {
                "inferred": lambda: buffers.inferred(fill, count * unit, 1, is_read_only),
                "datatype": lambda: buffers.explicit(datatype, fill, count * unit, 1, is_read_only),
            }
            if may_derive:
                choices["derived"] = lambda: buffers.derived(datatype, fill, count * unit)
            return buffers.pick(choices)

        def of_each(make):
            def message(counts, *args, **kwargs):
                self.story.append(str(counts))
                return make(datatype, fill, [each * unit for each in counts], unit, *args, **kwargs)

            return message

        return single, of_each(buffers.vector), of_each(buffers.with_types)

    def cargo(self, may_derive=True):
        """Return a maker of messages that have one type signature, however they are described."""
        code = self.shared.choice("bBhiIlqfdddFD")
        self.story.append(f"of {code!r}")
        datatype, dtype = Element.of(code)
        fill, buffers, count = self.any_bits(dtype), self.buffers, self.count

        def message(blocks=1, is_read_only=False):
            shape = (fill, count, blocks, is_read_only)
            choices = {
                "inferred": lambda: buffers.inferred(*shape),
                "datatype": lambda: buffers.explicit(datatype, *shape),
                "typecode": lambda: buffers.explicit(code, *shape),
            }
            if may_derive:
                choices["derived"] = lambda: buffers.derived(datatype, fill, count, blocks)
            return buffers.pick(choices)

        return message


def all_reduce(call):
    op, message = call.operands()
    sent = call.in_place() if call.shared.random() < 0.4 else message(is_read_only=True)
    return call.invoke("Allreduce", sendbuf=sent, recvbuf=message(), op=op)


def reduce(call):
    op, message = call.operands()
    if call.comm.rank == call.root:
        sent, received = call.in_place() if call.toss() else message(is_read_only=True), message()
    else:
        ignored = {"None": lambda: None, "no buffer": object, "a buffer": message}
        sent, received = message(is_read_only=True), call.buffers.pick(ignored)
    return call.invoke("Reduce", sendbuf=sent, recvbuf=received, op=op, root=call.any_root())


def scan(call):
    op, message = call.operands()
    sent = call.in_place() if call.shared.random() < 0.4 else message(is_read_only=True)
    return call.invoke(
        call.shared.choice(["Scan", "Exscan"]), sendbuf=sent, recvbuf=message(), op=op
    )


def reduce_scatter(call):
    (op, message), counts = call.operands(), call.counts()
    sent, received = message(True, sum(counts)), message(count=counts[call.comm.rank])
    given = None if call.shared.random() < 0.1 else call.buffers.integers(counts)
    return call.invoke("Reduce_scatter", sendbuf=sent, recvbuf=received, recvcounts=given, op=op)


def reduce_scatter_block(call):
    op, message = call.operands()
    sent = message(is_read_only=True, blocks=call.comm.size)
    return call.invoke("Reduce_scatter_block", sendbuf=sent, recvbuf=message(), op=op)


def reduce_scatter_in_place(call):
    """Only the start of the buffer is defined afterwards."""
    comm, is_block = call.comm, call.shared.random() < 0.5
    # MPICH aborts if a block overlaps the place that it moves to.
    counts = [call.count] * comm.size if is_block else sorted(call.counts(), reverse=True)
    whole = call.small_values(np.dtype(float))(sum(counts))
    if is_block:
        comm.Reduce_scatter_block(call.in_place(), whole)
    else:
        comm.Reduce_scatter(call.in_place(), whole, counts, MPI.MAX)
    return whole[: counts[comm.rank]].tobytes()


def reduce_by_user_op(call):
    op = MPI.Op.Create(_keep_left_digits, commute=False)
    fill = call.small_values(np.dtype(np.int64))
    sent, received = (call.buffers.inferred(fill, call.count) for _ in range(2))
    method = call.shared.choice(["Allreduce", "Reduce", "Scan"])
    rooted = {"root": call.root} if method == "Reduce" else {}
    call.invoke(method, sendbuf=sent, recvbuf=received, op=op, **rooted)
    op.Free()


def broadcast(call):
    message = call.cargo()(is_read_only=call.comm.rank == call.root)
    return call.invoke("Bcast", buf=message, root=call.any_root())


def broadcast_records(call):
    """Each rank pads the same fields in its own way."""
    dtype = np.dtype("i1,f8,i4", align=call.toss())
    record = call.buffers.commit(dtlib.from_numpy_dtype(dtype))
    count = min(call.count, MOST_RECORDS)
    held = call.buffers.hold(call.any_bits(np.dtype("u1"))(count * dtype.itemsize))
    return call.invoke("Bcast", buf=[held, record], root=call.root)


def all_gather(call):
    # Intel MPI's own result is wrong for some derived datatypes.
    message = call.cargo(may_derive=MPI.get_vendor()[0] != "Intel MPI")
    sent = call.in_place() if call.shared.random() < 0.3 else message(is_read_only=True)
    return call.invoke("Allgather", sendbuf=sent, recvbuf=message(call.comm.size))


def all_to_all(call):
    message, size = call.cargo(), call.comm.size
    sent = call.in_place() if call.shared.random() < 0.3 else message(size, is_read_only=True)
    return call.invoke("Alltoall", sendbuf=sent, recvbuf=message(size))


def _rooted(call, method, own, whole):
    """`own` and `whole` make the messages, given whether they are only read."""
    is_gather = method.startswith("Gather")
    if call.comm.rank == call.root:
        mine = call.in_place() if call.own.random() < 0.3 else own(is_gather)
        roots = whole(not is_gather)
    else:
        mine, roots = own(is_gather), call.own.choice([None, object(), [None, [1], None, "d"]])
    sent, received = (mine, roots) if is_gather else (roots, mine)
    return call.invoke(method, sendbuf=sent, recvbuf=received, root=call.any_root())


def gather_or_scatter(call):
    message, method = call.cargo(), call.shared.choice(["Gather", "Scatter"])
    return _rooted(call, method, partial(message, 1), partial(message, call.comm.size))


def gather_or_scatter_unevenly(call):
    (single, vector, _), counts = call.uneven_cargo(), call.counts()
    method = call.shared.choice(["Gatherv", "Scatterv"])
    return _rooted(call, method, partial(single, counts[call.comm.rank]), partial(vector, counts))


def all_gather_unevenly(call):
    (single, vector, _), counts = call.uneven_cargo(), call.counts()
    is_in_place = call.shared.random() < 0.3
    # Beyond two ranks, Open MPI's own call can hang if the ranks' datatypes differ in size.
    may_derive = MPI.get_vendor()[0] != "Open MPI" or call.comm.size <= 2
    own = partial(single, counts[call.comm.rank], is_read_only=True, may_derive=may_derive)
    sent = call.in_place() if is_in_place else own()
    # MPICH cuts long blocks by each rank's own datatype, and so fails if those differ.
    received = vector(counts, may_derive=may_derive and max(counts) <= SHORT_COUNT)
    return call.invoke("Allgatherv", sendbuf=sent, recvbuf=received)


def all_to_all_unevenly(call):
    _, vector, with_types = call.uneven_cargo()
    method, message = call.shared.choice([("Alltoallv", vector), ("Alltoallw", with_types)])
    rank, counts = call.comm.rank, np.array([call.counts() for _ in range(call.comm.size)])
    if call.shared.random() < 0.3:
        received = message(np.maximum(counts, counts.T)[rank].tolist())
        sent = call.in_place() if call.toss() else [MPI.IN_PLACE, *received[1:]]
    else:
        sent, received = message(counts[rank].tolist(), True), message(counts[:, rank].tolist())
    return call.invoke(method, sendbuf=sent, recvbuf=received)


def barrier(call):
    return call.comm.Barrier() if call.toss() else call.comm.barrier()


def reduce_object(call):
    members, ops = call.shared.choice(FAMILIES)
    name = call.shared.choice(ops)
    mine = (call.shared if call.shared.random() < 0.3 else call.own).choice(members)
    call.story.append(f"{name} of {mine!r:.60}")
    op = operator.add if name == "SUM" and call.own.random() < 0.2 else getattr(MPI, name)
    with np.errstate(all="ignore"):
        if call.shared.random() < 0.7:
            result = call.invoke("allreduce", sendobj=mine, op=op)
        else:
            result = call.invoke("reduce", sendobj=mine, op=op, root=call.any_root())
    return portrait(result), portrait(mine), _is_shared(result, mine)


def all_reduce_by_function(call):
    mine = call.own.choice(NUMBERS)
    return portrait(call.invoke("allreduce", sendobj=mine, op=lambda left, right: [left, right]))


def broadcast_object(call):
    is_root = call.comm.rank == call.root
    mine = call.own.choice(OBJECTS if is_root else (None, 1.0, lambda: "does not pickle"))
    call.story.append(f"{mine!r:.60}")
    result = call.invoke("bcast", obj=mine, root=call.any_root())
    return portrait(result), _is_shared(result, mine)


def gather_objects(call):
    mine = call.own.choice(call.shared.choice([NUMBERS, OBJECTS]))
    call.story.append(f"{mine!r:.60}")
    if call.shared.random() < 0.5:
        results = call.invoke("allgather", sendobj=mine)
    else:
        results = call.invoke("gather", sendobj=mine, root=call.any_root())
    return type(results), [(portrait(each), _is_shared(each, mine)) for each in results or []]


def scatter_objects(call):
    items = call.own.choices(call.shared.choice([NUMBERS, OBJECTS]), k=call.comm.size)
    containers = {
        "list": lambda: items,
        "tuple": lambda: tuple(items),
        "iterator": lambda: iter(items),
        "rows": lambda: np.ones((len(items), 2)),
        "keys": lambda: dict(enumerate(items)),
        "None": lambda: None,
    }
    result = call.invoke("scatter", sendobj=call.buffers.pick(containers), root=call.any_root())
    return portrait(result), _is_shared(result, items[call.comm.rank])


def _is_shared(result, mine):
    return result is mine and isinstance(mine, list | dict | set | bytearray | np.ndarray)


def call_left_to_mpi(call):
    comm, mine = call.comm, call.own.randrange(100)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size

    choices = [
        lambda: comm.scan(mine),
        lambda: comm.alltoall([mine] * comm.size),
        lambda: comm.sendrecv(mine, after, source=before, recvtag=0),
    ]
    return call.shared.choice(choices)()


def call_among_pending_requests(call):
    """A receive from anyone must not catch the call's messages, and must advance meanwhile."""
    comm = call.comm
    if comm.size == 1:  # there is no peer to leave a request with
        return call.shared.choice(TAKEN_OVER)(call)
    fill = call.small_values(np.dtype(float))
    sent, received, total = (fill(LONG_COUNTS[0]) for _ in range(3))
    comm.Ibarrier().Wait()  # no earlier message is still on its way
    requests = [comm.Iallreduce(MPI.IN_PLACE, total), comm.Irecv(received)]
    sends_first = call.toss()
    comm.Ibarrier().Wait()  # every receive is posted
    if sends_first:
        comm.Ssend(sent, (comm.rank + 1) % comm.size, tag=7)
    returned = call.shared.choice(TAKEN_OVER)(call)
    if not sends_first:
        comm.Ssend(sent, (comm.rank + 1) % comm.size, tag=7)
    MPI.Request.Waitall(requests)
    return returned, received.tobytes(), total.tobytes()


TAKEN_OVER = (
    all_reduce,
    reduce,
    broadcast,
    all_gather,
    all_to_all,
    barrier,
    scan,
    reduce_scatter,
    reduce_scatter_block,
    reduce_scatter_in_place,
    gather_or_scatter,
    gather_or_scatter_unevenly,
    all_gather_unevenly,
    all_to_all_unevenly,
    reduce_object,
    gather_objects,
    scatter_objects,
    broadcast_object,
)
KINDS = (
    *TAKEN_OVER,
    reduce_by_user_op,
    broadcast_records,
    all_reduce_by_function,
    call_left_to_mpi,
    call_among_pending_requests,
)
