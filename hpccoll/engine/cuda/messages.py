"""The MPI link, as device calls use it. Its tags and greetings are those of the host's link."""

import ctypes
from collections.abc import Callable, Iterable
from typing import TypeAlias

from mpi4py import MPI

from hpccoll.engine.cuda.program import DeviceProgram
from hpccoll.engine.extent import Extent
from hpccoll.engine.host import HostEngine, copy_record
from hpccoll.engine.layout import GREETING_BYTES, TAGS_PER_LANE, Cutting, Fingerprint
from hpccoll.engine.mismatch import unexpected_message
from hpccoll.engine.operation import Steps
from hpccoll.engine.placement import Span
from hpccoll.engine.requests import Pending, Requests, raw_bytes

GREETING_TAG = 0  # the first lane's; one greeting per edge serves all lanes

Payload: TypeAlias = tuple[int, int, int]  # a peer, an address and a length


class Messenger(Requests):
    def __init__(self, comm: MPI.Intracomm, host: HostEngine) -> None:
        super().__init__()
        self._comm = comm
        self._host = host

    def greet(self, program: DeviceProgram, extent: Extent) -> Steps:
        """Number the call and exchange fingerprints, raising before any receive is posted."""
        task = program.task
        nbytes = traced_bytes = extent.agreed_bytes(task)
        if extent.blocks is not None and program.cutting is Cutting.RAGGED:
            traced_bytes = extent.blocks.input_bounds[-1] * task.dtype.itemsize
        detail = task.types_digest ^ extent.detail
        self._host.begin_elsewhere(extent.sign(task.signature), nbytes, detail, traced_bytes)

        def fingerprint(span: Span) -> Fingerprint:
            ours = Fingerprint.from_buffer_copy(self._host.state.fingerprint)
            if extent.blocks is not None and program.cutting is Cutting.RAGGED:
                low, high = extent.blocks.limits(span)
                ours.nbytes = high - low
            return ours

        def check(peer: int) -> None:
            ours, theirs = fingerprint(program.senders[peer]), Fingerprint.from_buffer(inbox[peer])
            if (theirs.digest, theirs.nbytes) != (ours.digest, ours.nbytes):
                calls = self._host.recent_calls()
                record = copy_record(theirs)
                raise unexpected_message(self._comm.rank, calls, peer, record, ours.nbytes)

        inbox = {peer: ctypes.create_string_buffer(GREETING_BYTES) for peer in program.senders}
        receives = [
            (peer, self._comm.Irecv([greeting, MPI.BYTE], peer, GREETING_TAG))
            for peer, greeting in inbox.items()
        ]
        sends = [
            (peer, self._comm.Isend([bytes(fingerprint(span)), MPI.BYTE], peer, GREETING_TAG))
            for peer, span in program.receivers.items()
        ]
        yield from self.complete(receives, check)
        yield from self.complete(sends)

    def end_call(self) -> None:
        self._host.end_elsewhere()

    def send(self, payloads: Iterable[Payload], lane: int) -> Pending:
        return _post(self._comm.Isend, payloads, lane)

    def receive(self, payloads: Iterable[Payload], lane: int) -> Pending:
        return _post(self._comm.Irecv, payloads, lane)


def _post(function: Callable[..., MPI.Request], payloads: Iterable[Payload], lane: int) -> Pending:
    tag = lane * TAGS_PER_LANE + 1
    return [(peer, function(raw_bytes(address, n), peer, tag)) for peer, address, n in payloads]
