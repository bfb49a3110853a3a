"""The MPI link, as device calls use it. Its tags and greetings are those of the host's link."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from mpi4py import MPI

from hpccoll.engine.host import HostEngine, copy_record
from hpccoll.engine.layout import GREETING_BYTES, TAGS_PER_LANE, UNUSED_TAG, Fingerprint
from hpccoll.engine.mismatch import unexpected_message

GREETING_TAG = 0  # the first lane's; one greeting per edge serves all lanes

Payload = tuple[int, int, int]  # a peer, an address and a length
Pending = list[tuple[int, MPI.Request]]


class Messenger:
    def __init__(self, comm: MPI.Intracomm, host: HostEngine) -> None:
        self._comm = comm
        self._host = host
        self._waits: dict[int, Pending] = {}
        self._greetings: dict[int, Any] = {}

    def greet(self, receivers: set[int], senders: set[int]) -> Iterator[None]:
        """Exchange fingerprints, and raise before any receive is posted if one differs."""
        ours = self._host.state.fingerprint
        self._greetings = {peer: ctypes.create_string_buffer(GREETING_BYTES) for peer in senders}
        receives = [
            (peer, self._comm.Irecv([greeting, MPI.BYTE], peer, GREETING_TAG))
            for peer, greeting in self._greetings.items()
        ]
        greeting = [bytes(ours), MPI.BYTE]
        sends = [(peer, self._comm.Isend(greeting, peer, GREETING_TAG)) for peer in receivers]
        yield from self.complete(receives, self._check_greeting)
        yield from self.complete(sends)

    def _check_greeting(self, peer: int) -> None:
        ours, theirs = self._host.state.fingerprint, Fingerprint.from_buffer(self._greetings[peer])
        if (theirs.digest, theirs.nbytes) != (ours.digest, ours.nbytes):
            calls = self._host.recent_calls()
            raise unexpected_message(self._comm.rank, calls, peer, copy_record(theirs))

    def send(self, payloads: Iterable[Payload], lane: int) -> Pending:
        return _post(self._comm.Isend, payloads, lane)

    def receive(self, payloads: Iterable[Payload], lane: int) -> Pending:
        return _post(self._comm.Irecv, payloads, lane)

    def complete(
        self, pending: Pending, on_arrival: Callable[[int], None] | None = None
    ) -> Iterator[None]:
        self._waits[id(pending)] = pending
        for peer, request in pending:
            while request and not request.Test():
                yield
            if on_arrival is not None:
                on_arrival(peer)
        del self._waits[id(pending)]

    def awaited(self) -> set[int]:
        requests = (entry for pending in self._waits.values() for entry in pending)
        return {peer for peer, request in requests if not request.Get_status()}

    def keep_mpi_moving(self) -> None:
        self._comm.Iprobe(MPI.ANY_SOURCE, UNUSED_TAG)


def _post(function: Callable[..., MPI.Request], payloads: Iterable[Payload], lane: int) -> Pending:
    tag = lane * TAGS_PER_LANE + 1
    return [
        (peer, function([MPI.buffer.fromaddress(address, nbytes), MPI.BYTE], peer, tag))
        for peer, address, nbytes in payloads
    ]
