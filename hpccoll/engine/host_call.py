"""One run of the compiled engine, as an operation."""

import ctypes
from typing import Any

from mpi4py import MPI

from hpccoll.engine.host import HostEngine, copy_record
from hpccoll.engine.layout import RESUME, Program, Status
from hpccoll.engine.mismatch import unexpected_message
from hpccoll.engine.operation import Operation
from hpccoll.engine.scheduler import NANOSECONDS
from hpccoll.errors import GroupBrokenError, HpccollError


class HostCall(Operation):
    def __init__(
        self, host: HostEngine, header: Program | None, source: int, target: int, units: int
    ) -> None:
        """With no header, it goes on with the call that the lean entry has begun."""
        self._host = host
        self._header = header
        program = RESUME if header is None else ctypes.addressof(header)
        self._arguments: tuple[Any, ...] = (program, source, target, units)

    def advance(self, patience: float) -> bool:
        program, source, target, units = self._arguments
        self._arguments = (RESUME, 0, 0, 0)
        status = self._host.run(program, source, target, units, int(patience * NANOSECONDS))
        if status not in (Status.DONE, Status.WAITING):
            raise failure(self._host, status)
        return status == Status.DONE

    def progress(self) -> int:
        return self._host.state.progress

    def awaited(self) -> set[int]:
        return self._host.awaited()


def failure(host: HostEngine, status: int) -> HpccollError:
    state = host.state
    if status == Status.MISMATCH:
        theirs = copy_record(state.culprit_fingerprint)
        calls = host.recent_calls()
        return unexpected_message(host.rank, calls, state.culprit, theirs, state.expected_bytes)
    if status == Status.OP_RAISED:
        call = copy_record(state.fingerprint)
        return GroupBrokenError(
            f"the op's function raised an exception on rank {host.rank} in call {call.number}, "
            f"{call}. Numba has printed it on that rank's stderr"
        )
    if status == Status.MPI_FAILED:
        reason = MPI.Get_error_string(state.error_code)
        return GroupBrokenError(f"a message to or from rank {state.culprit} failed: {reason}")
    return GroupBrokenError(
        f"the kernel could not copy from rank {state.culprit}'s array: "
        "that rank has died, or its array is not in ordinary memory"
    )
