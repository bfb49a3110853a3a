"""Messages between two ranks, over MPI.

A header opens each one, and the payload follows on the same tag only once it is known to fit.
"""

import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from mpi4py import MPI

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.dtypes import BYTE, native
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.layout import FIRST_USER_TAG, GREETING_PAYLOAD_BYTES
from hpccoll.engine.operation import Job, Stepped, Steps
from hpccoll.engine.requests import raw_bytes
from hpccoll.engine.results import new_array
from hpccoll.engine.staging import Stage
from hpccoll.engine.trace_format import Kind
from hpccoll.errors import MismatchError

# Within any MPI's counts, and small enough to stage through pooled pinned memory.
PIECE_BYTES = 32 * 1024 * 1024


class Header(NamedTuple):
    template: Template
    payload: bytes | None  # of a short host message


class _Wait(Stepped):
    def __init__(self, is_done: Callable[[], object], peer: int, label: str) -> None:
        def steps() -> Steps:
            while not is_done():
                yield

        super().__init__(steps())
        self.label = label
        self._peer = peer

    def awaited(self) -> set[int]:
        return {self._peer}


class Channel:
    """One direction between this rank and `peer`, on one tag."""

    def __init__(self, endpoint: Endpoint, peer: int, tag: int) -> None:
        self._endpoint = endpoint
        self._comm = endpoint.comm
        self._peer = peer
        self._user_tag = tag
        self._tag = FIRST_USER_TAG + tag

    def send(self, x: Buffer, template: Template) -> Job:
        stage = Stage(self._comm, [x])
        label = f"send(tag={self._user_tag})"

        def body(source: Buffer | None, _target: Buffer | None) -> Job:
            assert source is not None
            self._trace(Kind.SEND_BEGIN, source.nbytes)
            is_short = not source.on_device and source.nbytes <= GREETING_PAYLOAD_BYTES
            payload = ctypes.string_at(source.address, source.nbytes) if is_short else None
            request = self._comm.isend(Header(template, payload), self._peer, self._tag)
            self._endpoint.side_channel.sent[self._peer] += 1  # closing accounts for every header
            yield _Wait(request.Test, self._peer, label)
            if not is_short:
                yield from self._move(stage, source, label, is_outgoing=True)
            self._trace(Kind.SEND_END, source.nbytes)

        return stage.run(x, None, body, is_elementwise=True)

    def receive(self, x: Any, target: Buffer | None) -> Job:
        """Receive into `x`, whose buffer is `target`, or into a new array."""
        stage = Stage(self._comm, [target])
        return self._receive(stage, x, target)

    def _receive(self, stage: Stage, x: Any, target: Buffer | None) -> Job:
        label = f"recv(tag={self._user_tag})"
        arrived: list[MPI.Message] = []

        def has_arrived() -> bool:
            if message := self._comm.improbe(self._peer, self._tag):
                arrived.append(message)
            return bool(arrived)

        self._trace(Kind.RECEIVE_BEGIN, target.nbytes if target else 0)
        opening = _Wait(has_arrived, self._peer, label)
        opening.can_be_dropped = True
        yield opening
        header: Header = arrived[0].recv()
        self._endpoint.side_channel.received += 1
        if target is None:
            x = new_array(header.template, beside=None)
            target = describe(x, "x")
            stage = Stage(self._comm, [target])
        self._check(header.template, target)

        def body(_source: Buffer | None, plain: Buffer | None) -> Job:
            assert plain is not None
            if header.payload is None:
                yield from self._move(stage, plain, label, is_outgoing=False)
            elif plain.on_device:
                yield from stage.copy([(plain, describe(header.payload, "payload"))])
            else:
                ctypes.memmove(plain.address, header.payload, plain.nbytes)

        yield from stage.run(None, target, body, is_elementwise=True)
        self._trace(Kind.RECEIVE_END, target.nbytes)
        return x

    def _trace(self, kind: Kind, nbytes: int) -> None:
        if trace := self._endpoint.host.trace:
            trace.message(kind, self._peer, self._user_tag, nbytes)

    def _check(self, sent: Template, target: Buffer) -> None:
        count = math.prod(sent.shape)
        if (count, sent.dtype) != (target.size, native(target.dtype)):
            raise MismatchError(
                f"ranks disagree about a message with tag {self._user_tag}:\n"
                f"  rank {self._peer}: send({count} x {sent.dtype})\n"
                f"  rank {self._comm.rank}: recv({target.size} x {native(target.dtype)})"
            )

    def _move(self, stage: Stage, plain: Buffer, label: str, is_outgoing: bool) -> Job:
        # A synchronous send cannot be left behind, unreceived, in a communicator that is freed.
        post = self._comm.Issend if is_outgoing else self._comm.Irecv
        gpu = None if self._endpoint.links.cuda_aware else stage.gpu
        pinned = gpu.borrow(min(plain.nbytes, PIECE_BYTES), pinned=True) if gpu else None
        for start in range(0, plain.nbytes, PIECE_BYTES):
            nbytes = min(PIECE_BYTES, plain.nbytes - start)
            piece = Buffer(
                plain.address + start, (nbytes,), (1,), BYTE, True, plain, on_device=True
            )
            wire = piece._replace(address=pinned.address) if pinned else piece
            if pinned and is_outgoing:
                yield from stage.copy([(wire, piece)])
            request = post(raw_bytes(wire.address, nbytes), self._peer, self._tag)
            yield _Wait(request.Test, self._peer, label)
            if pinned and not is_outgoing:
                yield from stage.copy([(piece, wire)])
        if gpu and pinned:
            gpu.pool.return_memory(pinned, pinned=True)
