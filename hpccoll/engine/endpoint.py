"""One rank's end of a group: its engine and links, and whether it can still be used."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from mpi4py import MPI

from hpccoll.arrays.buffer import Buffer
from hpccoll.config import CollectiveConfig
from hpccoll.engine import shutdown, signature
from hpccoll.engine.assembler import HostProgram
from hpccoll.engine.cuda.executor import DeviceCall
from hpccoll.engine.cuda.messages import Messenger
from hpccoll.engine.cuda.program import DeviceProgram
from hpccoll.engine.farewell import Farewell
from hpccoll.engine.host import HostEngine, copy_record
from hpccoll.engine.layout import State, Status
from hpccoll.engine.links import connect
from hpccoll.engine.mismatch import unexpected_message
from hpccoll.engine.node import Node
from hpccoll.engine.placement import Task
from hpccoll.engine.protocol import choose_protocol
from hpccoll.engine.shortcuts import Shortcuts
from hpccoll.engine.signature import CallRecord
from hpccoll.engine.watch import Operation, Watch
from hpccoll.errors import GroupBrokenError, HpccollError, MismatchError


class Endpoint:
    def __init__(self, comm: MPI.Intracomm, config: CollectiveConfig, node: Node) -> None:
        """Set up on `comm`, which it then owns. Collective."""
        self.comm = comm
        self.node = node
        self.in_flight: list[Any] = []  # whatever peers or MPI may still read or write
        self._owned = [comm]
        self._pid = os.getpid()
        self._retired_because: BaseException | None = None
        self.is_closed = False

        boxes, self.links = connect(comm, node, config)
        self.host = HostEngine(comm, node, boxes)
        self.shortcuts = Shortcuts(self.host.address, self.in_flight)
        self.watch = Watch(comm, config, self.host.recent_calls)
        shutdown.track(self)

    def compile(self, task: Task, nbytes: int) -> HostProgram:
        edges = self.host.mailboxes.edge_of if self.host.mailboxes else {}
        program = HostProgram(task, choose_protocol(task, nbytes, self.links), edges)
        self.host.reserve(program)
        return program

    def compile_for_device(self, task: Task) -> DeviceProgram:
        return DeviceProgram(task, is_direct=self.links.cuda_aware)

    def check_usable(self) -> None:
        if self.host.state.state == State.IDLE:
            return
        if os.getpid() != self._pid:
            raise GroupBrokenError("a group cannot be used in a forked child of its process")
        if self._retired_because is not None:
            cause = self._retired_because
            raise GroupBrokenError(f"the group broke earlier, with {cause!r}") from cause
        if self.is_closed:
            raise ValueError("the group is closed")
        raise GroupBrokenError(
            f"the group is still in call {self.host.state.fingerprint.number}: "
            "it was interrupted, or another thread is using it"
        )

    def refuse(self) -> None:
        """Give a refused call its number, so that peers that made it see a mismatch."""
        self.check_usable()
        self.host.record(signature.encode(signature.REFUSED))

    @contextlib.contextmanager
    def refusing_on_error(self) -> Iterator[None]:
        """Surround the preparation of a call, during which nothing is sent."""
        self.check_usable()
        try:
            yield
        except BaseException:
            self.refuse()
            raise

    def run(self, program: HostProgram, source: int, target: int, units: int, keep: Any) -> None:
        self.in_flight += (program, keep)
        self.finish(self.host.start(program.address, source, target, units))

    def prepare_on_device(
        self, program: DeviceProgram, x: Buffer, out: Buffer | None
    ) -> DeviceCall:
        return DeviceCall(program, Messenger(self.comm, self.host), x, out)

    def run_on_device(self, call: DeviceCall) -> None:
        task = call.program.task
        self.host.record(task.signature, call.units * task.dtype.itemsize)
        self.in_flight.append(call)
        self.host.state.state = State.RUNNING
        self.wait(call)
        self.host.state.state = State.IDLE

    def finish(self, status: int) -> None:
        """Complete the call for which the compiled engine has returned `status`."""
        if status == Status.DONE:
            self.in_flight.clear()
        else:
            self.wait(_HostCall(self, status))

    def wait(self, operation: Operation) -> None:
        try:
            self.watch.wait(operation)
        except BaseException as error:
            self.in_flight.append(operation)
            self._break(error)
            raise
        self.in_flight.clear()

    def mismatch(self, peer: int, theirs: CallRecord) -> MismatchError:
        return unexpected_message(self.comm.rank, self.host.recent_calls(), peer, theirs)

    def free_with_group(self, comm: MPI.Intracomm) -> None:
        self._owned.append(comm)

    def close(self) -> None:
        if farewell := self._begin_farewell(is_abandoned=False):
            self.wait(farewell)
            shutdown.finish_later(farewell.free(self._owned))

    def abandon(self) -> None:
        """Close without waiting. Safe in a finalizer, which runs when each rank pleases."""
        if not MPI.Is_finalized() and (farewell := self._begin_farewell(is_abandoned=True)):
            shutdown.finish_later(farewell.free(self._owned))

    def forget(self) -> None:
        """Stop the lean entry in a forked child, which shares its parent's mailboxes."""
        self.host.state.state = State.RETIRED

    def _begin_farewell(self, is_abandoned: bool) -> Farewell | None:
        if self.is_closed or os.getpid() != self._pid:
            return None
        if self.host.state.state == State.RUNNING:
            self._break(GroupBrokenError("the group was closed in the middle of a call"))
        self.is_closed = True
        is_healthy = self._retired_because is None and not MPI.Is_finalized()
        if is_healthy:
            self.host.record(signature.encode("close"))
            self.shortcuts.clear()
            self.host.release_scratch()
        self.host.state.state = State.RETIRED
        self.host.mailboxes = None
        digest = self.host.state.fingerprint.digest
        return Farewell(self.comm, self.watch, digest, is_abandoned) if is_healthy else None

    def _break(self, error: BaseException) -> None:
        self.host.state.state = State.RETIRED
        self._retired_because = error
        shutdown.keep_broken(self)
        if self.host.mailboxes is not None:
            self.host.mailboxes.withdraw_references()
        self.watch.announce(error)


class _HostCall:
    """A call that the compiled engine has begun."""

    def __init__(self, endpoint: Endpoint, status: int) -> None:
        self._endpoint = endpoint
        self._host = endpoint.host
        self._status: int | None = status
        self.awaited = self._host.awaited

    def progress(self) -> int:
        return self._host.state.progress

    def advance(self) -> bool:
        status = self._host.resume() if self._status is None else self._status
        self._status = None
        if status not in (Status.DONE, Status.WAITING):
            raise self._failure(status)
        return status == Status.DONE

    def _failure(self, status: int) -> HpccollError:
        state = self._host.state
        if status == Status.MISMATCH:
            return self._endpoint.mismatch(state.culprit, copy_record(state.culprit_fingerprint))
        if status == Status.MPI_FAILED:
            reason = MPI.Get_error_string(state.error_code)
            return GroupBrokenError(f"a message to or from rank {state.culprit} failed: {reason}")
        return GroupBrokenError(
            f"the kernel could not copy to or from rank {state.culprit}'s array: "
            "that rank has died, or its array is not in ordinary memory"
        )
