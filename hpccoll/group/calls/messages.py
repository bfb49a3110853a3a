"""Point-to-point calls on any array. They take no number, since only two ranks make them."""

import ctypes
import math
import pickle
from collections.abc import Callable, Generator, Hashable
from typing import Any

import numpy as np

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.buffer import Buffer, Template, check_writable
from hpccoll.arrays.dtypes import BYTE, REDUCIBLE, DType, named, native
from hpccoll.arrays.kinds import template_of
from hpccoll.arrays.libraries import is_tensor
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.errors import MismatchError
from hpccoll.group.calls.dispatch import numpy_view
from hpccoll.native import signals
from hpccoll.native.layout import Status
from hpccoll.native.message_layout import (
    ANY_DTYPE,
    ENVELOPE_BYTES,
    LAST_TAG,
    MOST_DIMENSIONS,
    MOST_DTYPES,
    Envelope,
    Phase,
    Route,
    Trait,
    Transfer,
)
from hpccoll.planning.request import check_integer
from hpccoll.runtime.host import failure
from hpccoll.runtime.operation import Failed, Job, Operation, only
from hpccoll.runtime.program_cache import decline
from hpccoll.runtime.queues import QueuedRequest
from hpccoll.runtime.results import new_array
from hpccoll.runtime.scheduler import NANOSECONDS
from hpccoll.runtime.staging import Stage, on_unmoved_tensors
from hpccoll.runtime.work import Work

# A dtype that has no code is pickled, and goes ahead as a message of its own.
PICKLED_DTYPE = MOST_DTYPES
AS_PICKLED = MOST_DTYPES + 1

TAGS = range(LAST_TAG + 1)
TORCH = Trait.TORCH.value
ONLY_START = True

Queued = tuple[Job, Hashable]


class Advance(Operation):
    """Takes a transfer on until it is at rest."""

    def __init__(self, endpoint: Endpoint, transfer: Transfer, keeping: object = None) -> None:
        self._endpoint = endpoint
        self._transfer = transfer
        self._array = keeping
        is_outgoing = transfer.phase in (Phase.TO_SEND, Phase.SENDING)
        self.label = f"{'send' if is_outgoing else 'recv'}(tag={transfer.tag})"

    def advance(self, time_slice: float) -> bool:
        status = self._endpoint.point_to_point.advance(
            self._transfer, int(time_slice * NANOSECONDS)
        )
        if status not in (Status.DONE, Status.WAITING):
            raise failure(self._endpoint.host, status)
        self.can_be_dropped = self._transfer.phase == Phase.AWAITING_ENVELOPE
        return status == Status.DONE

    def progress(self) -> int:
        return self._transfer.progress

    def awaited(self) -> set[int]:
        return {self._transfer.peer}


class Channel:
    """One direction between this rank and `peer`, on one tag."""

    def __init__(self, endpoint: Endpoint, peer: int, tag: int) -> None:
        self._endpoint = endpoint
        self._context = endpoint.point_to_point
        self._peer = peer
        self._tag = tag

    def send(self, x: Buffer, template: Template, stays: bool) -> Job:
        """`stays` promises that this rank waits for the job."""
        if len(x.shape) > MOST_DIMENSIONS:
            raise ValueError(f"x has {len(x.shape)} dimensions, and {MOST_DIMENSIONS} is the most")
        stage = Stage(self._endpoint.comm, [x])
        code = self._context.code_of(template.dtype)
        traits = Trait.TORCH * template.is_torch | Trait.ON_DEVICE * template.on_device

        def body(source: Buffer | None, _target: Buffer | None) -> Job:
            assert source is not None
            if code is None:
                pickled = describe(pickle.dumps(template.dtype), "dtype")
                yield from self._carry(stage, self._outgoing(pickled, PICKLED_DTYPE), pickled)
            transfer = self._outgoing(source, AS_PICKLED if code is None else code, x.shape)
            transfer.envelope.traits = traits
            transfer.stays = stays
            yield from self._carry(stage, transfer, source)

        return stage.run(x, None, body, is_elementwise=True)

    def receive(self, x: Any, target: Buffer | None, stays: bool) -> Job:
        """Receive into `x`, whose buffer is `target`, or into a new array."""
        return self.go_on_receiving(
            self._incoming(stays), x, target, Stage(self._endpoint.comm, [target])
        )

    def go_on_receiving(
        self, transfer: Transfer, x: Any, target: Buffer | None, stage: Stage
    ) -> Job:
        yield Advance(self._endpoint, transfer)
        if transfer.phase == Phase.IDLE:
            return x
        dtype = yield from self._dtype_sent(stage, transfer)
        if target is None and not transfer.envelope.traits:  # the commonest case, kept short
            x = np.empty(_shape_in(transfer)[:], dtype)
            transfer.phase, transfer.address = Phase.RECEIVING, x.ctypes.data
            transfer.nbytes = transfer.stop = x.nbytes
            yield Advance(self._endpoint, transfer, keeping=x)
            return x
        traits = transfer.envelope.traits
        shape = tuple(_shape_in(transfer))
        sent = Template(shape, dtype, bool(traits & Trait.TORCH), bool(traits & Trait.ON_DEVICE))
        if target is None:
            x = new_array(sent, beside=None)
            target = describe(x, "x")
            stage = Stage(self._endpoint.comm, [target])
        self._check(sent, target)
        self._context.code_of(native(target.dtype))

        def body(_source: Buffer | None, plain: Buffer | None) -> Job:
            assert plain is not None
            transfer.phase = Phase.RECEIVING
            return self._carry(stage, transfer, plain)

        yield from stage.run(None, target, body, is_elementwise=True)
        return x

    def _outgoing(self, source: Buffer, code: int, shape: tuple[int, ...] = ()) -> Transfer:
        envelope = Envelope(nbytes=source.nbytes, dtype=code, ndim=len(shape))
        transfer = self._context.new_transfer(phase=Phase.TO_SEND, peer=self._peer, tag=self._tag)
        transfer.envelope = envelope
        _shape_in(transfer)[:] = shape
        return transfer

    def _incoming(self, stays: bool) -> Transfer:
        return self._context.new_transfer(
            phase=Phase.TO_RECEIVE, peer=self._peer, tag=self._tag, dtype=ANY_DTYPE, stays=stays
        )

    def _dtype_sent(self, stage: Stage, transfer: Transfer) -> Generator[Operation, None, DType]:
        """If that takes a message of its own, `transfer` moves on to the next."""
        if transfer.envelope.dtype != PICKLED_DTYPE:
            return named(REDUCIBLE.names[transfer.envelope.dtype])
        pickled = bytearray(transfer.envelope.nbytes)
        transfer.phase = Phase.RECEIVING
        yield from self._carry(stage, transfer, describe(pickled, "dtype"))
        transfer.phase, transfer.dtype = Phase.TO_RECEIVE, ANY_DTYPE
        yield Advance(self._endpoint, transfer)
        dtype: DType = pickle.loads(pickled)
        return dtype

    def _check(self, sent: Template, target: Buffer) -> None:
        count = math.prod(sent.shape)
        if (count, sent.dtype) != (target.size, native(target.dtype)):
            raise MismatchError(
                f"ranks disagree about a message with tag {self._tag}:\n"
                f"  rank {self._peer}: send({count} x {sent.dtype})\n"
                f"  rank {self._endpoint.host.rank}: recv({target.size} x {native(target.dtype)})"
            )

    def _carry(self, stage: Stage, transfer: Transfer, plain: Buffer) -> Job:
        is_outgoing = transfer.phase == Phase.TO_SEND
        transfer.address, transfer.nbytes, transfer.stop = plain.address, plain.nbytes, plain.nbytes
        is_for_mpi = is_outgoing or transfer.envelope.route == Route.MPI
        is_direct = not plain.on_device or (is_for_mpi and self._endpoint.links.cuda_aware)
        if is_direct or plain.nbytes == 0:
            yield Advance(self._endpoint, transfer)
            return
        assert stage.gpu is not None
        piece_bytes = self._context.post.piece_bytes
        pinned = stage.gpu.borrow(min(plain.nbytes, piece_bytes), pinned=True)
        for start in range(0, plain.nbytes, piece_bytes):
            nbytes = min(piece_bytes, plain.nbytes - start)
            piece = Buffer(
                plain.address + start, (nbytes,), (1,), BYTE, True, plain, on_device=True
            )
            wire = piece._replace(address=pinned.address)
            if is_outgoing:
                yield from stage.copy([(wire, piece)])
            transfer.address, transfer.stop = pinned.address - start, start + nbytes
            yield Advance(self._endpoint, transfer)
            if not is_outgoing:
                yield from stage.copy([(piece, wire)])
        stage.gpu.pool.return_memory(pinned, pinned=True)


def _shape_in(transfer: Transfer) -> Any:
    envelope = transfer.envelope
    return (ctypes.c_int64 * envelope.ndim).from_address(
        ctypes.addressof(envelope) + ENVELOPE_BYTES
    )


class Messaging:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._ranks = range(endpoint.host.size)
        self.exchange: Callable[..., int] = decline  # the compiled entry, once it has been loaded

    @signals.deferred
    def start(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> Work:
        """Start a send and a receive, either of which may be skipped. `name` is that of `out`."""
        is_plain_send = out is None and source is None and type(dest) is type(tag) is int
        if is_plain_send and (work := self._start_plain_send(x, dest, tag)):
            return work
        return self._endpoint.start(*self._jobs(x, dest, out, source, tag, name, stays=False))

    def _start_plain_send(self, x: Any, dest: int, tag: int) -> Work | None:
        """After a stage's pass the caches are cold, and every line of Python is dear."""
        endpoint, queue = self._endpoint, ("send", dest, tag)
        self._load_compiled_entry()
        if endpoint.queues.has(queue) or not endpoint.queues.turn.acquire(blocking=False):
            return None
        try:
            sent = _as_ndarray(x, "x")
            status = self.exchange(sent, dest, None, None, tag, _traits_of(x), ONLY_START)
            if status == Status.DONE:
                return Work(endpoint.queues, [QueuedRequest(None)])
            if status == Status.DECLINED:
                return None
            rest = Advance(endpoint, endpoint.point_to_point.counter.outgoing, keeping=sent)
            job = only(rest if status == Status.WAITING else Failed(failure(endpoint.host, status)))
            return endpoint.start((job, queue))
        finally:
            endpoint.queues.turn.release()

    def _load_compiled_entry(self) -> None:
        if self.exchange is decline:
            self.exchange = signals.deferred(self._endpoint.point_to_point.open_counter)()

    def complete(
        self, status: int, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str
    ) -> Any:
        """Take over a blocking call from the compiled entry, and return what it received."""
        if status == Status.DECLINED:
            status = self._retry_on_views(x, dest, out, source, tag, name)
        if status == Status.DECLINED:
            return self._run(x, dest, out, source, tag, name)
        if status != Status.DONE:
            self._finish(status, dest, out, source, tag)
        return out

    @signals.deferred
    def _run(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> Any:
        return self._endpoint.run_together(*self._jobs(x, dest, out, source, tag, name, stays=True))

    def _retry_on_views(self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str) -> int:
        self._load_compiled_entry()
        sent = None if dest is None else _as_ndarray(x, "x")
        is_scalar = isinstance(out, scalars.SCALAR_TYPES)  # whose view would be a copy
        target = None if source is None or is_scalar else _as_ndarray(out, name)
        if target is not None and target is not out:
            note_write(out)
        return self.exchange(sent, dest, target, source, tag, _traits_of(x))

    @signals.deferred
    def _finish(self, status: int, dest: Any, out: Any, source: Any, tag: int) -> None:
        endpoint = self._endpoint
        counter = endpoint.point_to_point.counter
        jobs: list[Queued] = []
        if source is not None:
            channel, stage = Channel(endpoint, source, tag), Stage(endpoint.comm, [])
            job = channel.go_on_receiving(counter.incoming, out, describe(out, "out"), stage)
            jobs.append((job, ("recv", source, tag)))
        if dest is not None:
            jobs.append((only(Advance(endpoint, counter.outgoing)), ("send", dest, tag)))
        endpoint.finish_exchange(status, *jobs)

    def _jobs(
        self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str, stays: bool
    ) -> list[Queued]:
        """The first gives the result."""
        self._endpoint.check_usable()
        tag = check_integer("tag", tag, TAGS)
        jobs = [] if source is None else [self._receiving(out, name, source, tag, stays)]
        if source is None and (dest is None or out is not None):
            jobs.append(_skipped(out))
        if dest is not None:
            jobs.append(self._sending(x, dest, tag, stays))
        if dest is not None and source is not None and out is not None:
            sent, target = describe(scalars.as_array(x), "x"), describe(out, "out")
            if sent.on_device == target.on_device and sent.shares_memory(target):
                raise ValueError(
                    "out overlaps x, so what arrives could overwrite what is being sent"
                )
        return jobs

    def _sending(self, x: Any, dest: Any, tag: int, stays: bool) -> Queued:
        dest = check_integer("dest", dest, self._ranks)
        array = scalars.as_array(x)
        buffer = describe(array, "x")
        channel = Channel(self._endpoint, dest, tag)
        job = channel.send(buffer, template_of(array, buffer), stays)
        return on_unmoved_tensors(job, [buffer]), ("send", dest, tag)

    def _receiving(self, x: Any, name: str, source: Any, tag: int, stays: bool) -> Queued:
        source = check_integer("source", source, self._ranks)
        target = None if x is None else describe(x, name)
        if target is not None:
            check_writable(target, name)
        job = Channel(self._endpoint, source, tag).receive(x, target, stays)
        return on_unmoved_tensors(job, [target]), ("recv", source, tag)


def _traits_of(x: Any) -> int:
    return TORCH if type(x) is not np.ndarray and is_tensor(x) else 0


def _as_ndarray(x: Any, name: str) -> Any:
    return x if x is None or type(x) is np.ndarray else numpy_view(x, name)


def _skipped(result: Any) -> Queued:
    def job() -> Job:
        yield from ()
        return result

    return job(), "skipped"
