"""Point-to-point calls that `post` declines. Only two ranks make one, so it has no number."""

import ctypes
import math
import pickle
from collections.abc import Generator, Hashable
from typing import Any

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe, template_of
from hpccoll.arrays.buffer import Buffer, Template, check_writable
from hpccoll.arrays.devices import Streams
from hpccoll.arrays.dtypes import BYTE, REDUCIBLE, DType, named, native
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.config.values import check_integer
from hpccoll.errors import MismatchError
from hpccoll.group.calls.call import Stage, on_unmoved_tensors
from hpccoll.native import signals
from hpccoll.native.cuda import new_array
from hpccoll.native.message_layout import (
    ANY_DTYPE,
    ENVELOPE_BYTES,
    LAST_TAG,
    MOST_DIMENSIONS,
    MOST_DTYPES,
    Envelope,
    PayloadRoute,
    Phase,
    Trait,
    Transfer,
)
from hpccoll.native.post_layout import queue_of
from hpccoll.runtime.host import failure
from hpccoll.runtime.scheduler import CompiledOperation, Job, Operation

# A dtype that has no code is pickled, and goes ahead as a message of its own.
PICKLED_DTYPE = MOST_DTYPES
AS_PICKLED = MOST_DTYPES + 1

TAGS = range(LAST_TAG + 1)

Queued = tuple[Job, Hashable]


class Advance(CompiledOperation):
    """Takes a transfer on until it is at rest."""

    def __init__(self, endpoint: Endpoint, transfer: Transfer) -> None:
        self._endpoint = endpoint
        self._transfer = transfer
        is_outgoing = transfer.phase in (Phase.TO_SEND, Phase.SENDING)
        self.label = f"{'send' if is_outgoing else 'recv'}(tag={transfer.tag})"

    @property
    def can_be_dropped(self) -> bool:
        return self._transfer.phase == Phase.AWAITING_ENVELOPE

    def step(self, time_slice: int) -> int:
        return self._endpoint.point_to_point.advance(self._transfer, time_slice)

    def failure(self, status: int) -> Exception:
        return failure(self._endpoint.host, status)

    def progress(self) -> int:
        return self._transfer.progress

    def awaited(self) -> set[int]:
        return {self._transfer.peer}


class Connection:
    """One direction between this rank and `peer`, on one tag."""

    def __init__(self, endpoint: Endpoint, peer: int, tag: int) -> None:
        self._endpoint = endpoint
        self._point_to_point = endpoint.point_to_point
        self._peer = peer
        self._tag = tag

    def send(self, x: Buffer, template: Template, stays: bool) -> Job:
        """`stays` promises that this rank waits for the job."""
        if len(x.shape) > MOST_DIMENSIONS:
            raise ValueError(f"x has {len(x.shape)} dimensions, and {MOST_DIMENSIONS} is the most")
        stage = Stage(self._endpoint.comm, [x])
        code = self._point_to_point.code_of(template.dtype)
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
        stage = Stage(self._endpoint.comm, [target])
        streams = Streams.current() if target is None else None
        return self.go_on_receiving(self._incoming(stays), x, target, stage, streams)

    def go_on_receiving(
        self,
        transfer: Transfer,
        x: Any,
        target: Buffer | None,
        stage: Stage,
        streams: Streams | None,
    ) -> Job:
        yield Advance(self._endpoint, transfer)
        if transfer.phase == Phase.IDLE:
            return x
        dtype = yield from self._dtype_sent(stage, transfer)
        traits = transfer.envelope.traits
        shape = tuple(_shape_in(transfer))
        sent = Template(shape, dtype, bool(traits & Trait.TORCH), bool(traits & Trait.ON_DEVICE))
        if target is None:
            x, target = new_array(sent, streams)
            stage = Stage(self._endpoint.comm, [target])
        self._check(sent, target)
        self._point_to_point.code_of(native(target.dtype))

        def body(_source: Buffer | None, plain: Buffer | None) -> Job:
            assert plain is not None
            transfer.phase = Phase.RECEIVING
            return self._carry(stage, transfer, plain)

        yield from stage.run(None, target, body, is_elementwise=True)
        return x

    def _outgoing(self, source: Buffer, code: int, shape: tuple[int, ...] = ()) -> Transfer:
        envelope = Envelope(nbytes=source.nbytes, dtype=code, ndim=len(shape))
        transfer = self._point_to_point.new_transfer(
            phase=Phase.TO_SEND, peer=self._peer, tag=self._tag
        )
        transfer.envelope = envelope
        _shape_in(transfer)[:] = shape
        return transfer

    def _incoming(self, stays: bool) -> Transfer:
        return self._point_to_point.new_transfer(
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
        if is_outgoing and plain.on_device:  # its envelope goes first, and settles the route
            transfer.stop = 0
            yield Advance(self._endpoint, transfer)
            transfer.stop = plain.nbytes
        route = transfer.envelope.route
        is_aware = route == PayloadRoute.MPI and self._endpoint.links.cuda_aware
        if not plain.on_device or is_aware or route == PayloadRoute.IPC or plain.nbytes == 0:
            yield Advance(self._endpoint, transfer)
            return
        assert stage.gpu is not None
        piece_bytes = self._point_to_point.context.piece_bytes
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

    @signals.deferred
    def submit(
        self, x: Any, dest: Any, out: Any, source: Any, tag: Any, name: str, is_async: bool
    ) -> Any:
        """Queue a send and a receive, either of which may be skipped. `name` is that of `out`."""
        jobs = self._jobs(x, dest, out, source, tag, name, stays=not is_async)
        return self._endpoint.start(*jobs) if is_async else self._endpoint.run_together(*jobs)

    def go_on_receiving(self, transfer: Transfer, out: Any, streams: Streams | None) -> Job:
        """Take a message whose envelope `post` has not expected."""
        target = None if out is None else describe(out, "out")
        connection = Connection(self._endpoint, transfer.peer, transfer.tag)
        return connection.go_on_receiving(
            transfer, out, target, Stage(self._endpoint.comm, []), streams
        )

    def _queue(self, is_receive: bool, peer: int, tag: int) -> int:
        return queue_of(is_receive, peer, tag, len(self._ranks))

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
            sent, target = describe(adapt.as_array(x), "x"), describe(out, "out")
            if sent.on_device == target.on_device and sent.shares_memory(target):
                raise ValueError(
                    "out overlaps x, so what arrives could overwrite what is being sent"
                )
        return jobs

    def _sending(self, x: Any, dest: Any, tag: int, stays: bool) -> Queued:
        dest = check_integer("dest", dest, self._ranks)
        array = adapt.as_array(x)
        buffer = describe(array, "x")
        connection = Connection(self._endpoint, dest, tag)
        job = connection.send(buffer, template_of(array, buffer), stays)
        return on_unmoved_tensors(job, [buffer]), self._queue(False, dest, tag)

    def _receiving(self, x: Any, name: str, source: Any, tag: int, stays: bool) -> Queued:
        source = check_integer("source", source, self._ranks)
        target = None if x is None else describe(x, name)
        if target is not None:
            check_writable(target, name)
        job = Connection(self._endpoint, source, tag).receive(x, target, stays)
        return on_unmoved_tensors(job, [target]), self._queue(True, source, tag)


def _skipped(result: Any) -> Queued:
    def job() -> Job:
        yield from ()
        return result

    return job(), "skipped"
