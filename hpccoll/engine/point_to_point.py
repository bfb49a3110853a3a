"""The general path of messages between two ranks: any array, blocking or not."""

import ctypes
import math
import pickle
from collections.abc import Generator
from typing import Any

import numpy as np

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.dtypes import BYTE, REDUCIBLE, DType, named, native
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.host_call import failure
from hpccoll.engine.layout import Status
from hpccoll.engine.message_layout import (
    ANY_DTYPE,
    ENVELOPE_BYTES,
    MOST_DIMENSIONS,
    MOST_DTYPES,
    Envelope,
    Phase,
    Route,
    Trait,
    Transfer,
)
from hpccoll.engine.operation import Job, Operation
from hpccoll.engine.results import new_array
from hpccoll.engine.scheduler import NANOSECONDS
from hpccoll.engine.staging import Stage
from hpccoll.errors import MismatchError

# A dtype that has no code is pickled, and goes ahead as a message of its own.
PICKLED_DTYPE = MOST_DTYPES
AS_PICKLED = MOST_DTYPES + 1


class Advance(Operation):
    """Takes a transfer on until it is at rest."""

    def __init__(self, endpoint: Endpoint, transfer: Transfer, keeping: object = None) -> None:
        self._endpoint = endpoint
        self._transfer = transfer
        self._array = keeping
        is_outgoing = transfer.phase in (Phase.TO_SEND, Phase.SENDING)
        self.label = f"{'send' if is_outgoing else 'recv'}(tag={transfer.tag})"

    def advance(self, patience: float) -> bool:
        status = self._endpoint.post_office.advance(self._transfer, int(patience * NANOSECONDS))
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
        self._office = endpoint.post_office
        self._peer = peer
        self._tag = tag

    def send(self, x: Buffer, template: Template, stays: bool) -> Job:
        """`stays` promises that this rank waits for the job."""
        if len(x.shape) > MOST_DIMENSIONS:
            raise ValueError(f"x has {len(x.shape)} dimensions, and {MOST_DIMENSIONS} is the most")
        stage = Stage(self._endpoint.comm, [x])
        code = self._office.code_of(template.dtype)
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
        self._office.code_of(native(target.dtype))

        def body(_source: Buffer | None, plain: Buffer | None) -> Job:
            assert plain is not None
            transfer.phase = Phase.RECEIVING
            return self._carry(stage, transfer, plain)

        yield from stage.run(None, target, body, is_elementwise=True)
        return x

    def _outgoing(self, source: Buffer, code: int, shape: tuple[int, ...] = ()) -> Transfer:
        envelope = Envelope(nbytes=source.nbytes, dtype=code, ndim=len(shape))
        transfer = self._office.new_transfer(phase=Phase.TO_SEND, peer=self._peer, tag=self._tag)
        transfer.envelope = envelope
        _shape_in(transfer)[:] = shape
        return transfer

    def _incoming(self, stays: bool) -> Transfer:
        return self._office.new_transfer(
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
        piece_bytes = self._office.post.piece_bytes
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
