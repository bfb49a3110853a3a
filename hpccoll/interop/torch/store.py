"""A key-value store for torch that travels over MPI, so it needs no port and no shared folder.

hpccoll's groups do not use it. Gloo's and NCCL's groups beside them do, and so may the program.
As with torch's TCPStore, a thread of rank 0 holds the keys.
"""

import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from mpi4py import MPI

from hpccoll.bootstrap.setup import duplicate
from hpccoll.group.process_group import ProcessGroup

SERVER = 0
REQUEST_TAG = 0
REPLY_TAGS = range(1, 2**15)  # used in turn, so that a late reply is not taken for the next
SHORTEST_PAUSE_SECONDS = 1e-4
LONGEST_PAUSE_SECONDS = 0.05
PAUSE_PER_SECOND_WAITED = 0.1

Value = str | bytes


def _pause(waiting_since: float) -> None:
    """A blocking MPI call would spin on a core that the program needs."""
    seconds = PAUSE_PER_SECOND_WAITED * (time.monotonic() - waiting_since)
    time.sleep(min(SHORTEST_PAUSE_SECONDS + seconds, LONGEST_PAUSE_SECONDS))


class Server:
    """It serves until MPI is finalized, since other ranks may outlast rank 0's program."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._keys = dist.HashStore()
        self._keys.set_timeout(timedelta(milliseconds=1))  # clients wait, and the server never does
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name="hpccoll-store", daemon=True)
        # MPI deletes the attributes of COMM_SELF first thing in MPI_Finalize.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self._stop), None)
        self._thread.start()

    def _stop(self, *_attribute: object) -> None:
        self._is_stopped = True
        if not sys.is_finalizing():  # by then Python has stopped the thread
            self._thread.join()

    def _serve(self) -> None:
        status, idle_since = MPI.Status(), time.monotonic()
        while not self._is_stopped:
            request = self._comm.improbe(tag=REQUEST_TAG, status=status)
            if request is None:
                _pause(idle_since)
                continue
            reply_tag, method, arguments = request.recv()
            try:
                reply = getattr(self._keys, method)(*arguments)
            except Exception as error:
                reply = dist.DistStoreError(f"{method} failed in the store: {error}")
            self._comm.send(reply, status.source, reply_tag)
            idle_since = time.monotonic()


class MpiStore(dist.Store):  # type: ignore[misc]
    def __init__(self, comm: MPI.Intracomm) -> None:
        super().__init__()
        self._comm = comm
        self._reply_tags = itertools.cycle(REPLY_TAGS)

    def set(self, key: str, value: Value) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> Any:
        self.wait([key])
        return self._ask("get", key)

    def add(self, key: str, amount: int) -> Any:
        return self._ask("add", key, amount)

    def append(self, key: str, value: Value) -> None:
        self._ask("append", key, value)

    def compare_set(self, key: str, expected: Value, desired: Value) -> Any:
        return self._ask("compare_set", key, expected, desired)

    def delete_key(self, key: str) -> Any:
        return self._ask("delete_key", key)

    def num_keys(self) -> Any:
        return self._ask("num_keys")

    def check(self, keys: Sequence[str]) -> Any:
        return self._ask("check", keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._poll(lambda: self.check(keys), timeout, f"a rank to set {', '.join(keys)}")

    def clone(self) -> "MpiStore":
        return self  # any thread may use it

    def _ask(self, method: str, *arguments: object) -> Any:
        tag = next(self._reply_tags)
        sending = self._comm.isend((tag, method, arguments), SERVER, REQUEST_TAG)
        probe = functools.partial(self._comm.improbe, SERVER, tag)
        reply = self._poll(probe, None, f"rank {SERVER} to answer").recv()
        sending.wait()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _poll(self, attempt: Callable[[], Any], timeout: timedelta | None, awaited: str) -> Any:
        """To torch, a timeout of zero is none."""
        seconds = (self.timeout if timeout is None else timeout).total_seconds()
        started = time.monotonic()
        while not (outcome := attempt()):
            if 0 < seconds <= time.monotonic() - started:
                raise dist.DistStoreError(
                    f"rank {self._comm.rank} has waited {seconds:g} s in the store for {awaited}"
                )
            _pause(started)
        return outcome


@functools.cache  # which also keeps it alive: torch holds only its C++ half
def shared_store(world: ProcessGroup) -> MpiStore:
    """Collective, the first time."""
    comm = duplicate(world.comm, world.config)
    if comm.rank == SERVER:
        Server(comm)
    return MpiStore(comm)
