"""MPI requests made from Python, and whom they are waiting for."""

from collections.abc import Callable
from typing import TypeAlias

from mpi4py import MPI

from hpccoll.engine.operation import Steps

Pending: TypeAlias = list[tuple[int, MPI.Request]]  # each with its peer


def raw_bytes(address: int, nbytes: int) -> list[object]:
    """Describe host or device memory to mpi4py, which then neither reads nor checks it."""
    return [MPI.buffer.fromaddress(address, nbytes), MPI.BYTE]


class Requests:
    def __init__(self) -> None:
        self._waits: dict[int, Pending] = {}

    def complete(self, pending: Pending, on_arrival: Callable[[int], None] | None = None) -> Steps:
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
