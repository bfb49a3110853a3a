"""Starts MPI for an application, and makes one rank's failure the whole job's."""

import os
import sys
import time
from functools import cache
from types import TracebackType

from mpi4py import MPI

from hpccoll.engine import shutdown
from hpccoll.errors import LaunchError
from hpccoll.group import forks

# SLURM_NTASKS is not among them: it is also set for a single process inside a batch script.
LAUNCHER_OF_SIZE_VARIABLE = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
    "PMI_SIZE": "the mpiexec of MPICH or Intel MPI",
}
# An abort can overtake the output that the launcher has yet to forward.
OUTPUT_GRACE_SECONDS = 0.1


def start() -> MPI.Intracomm:
    if not MPI.Is_initialized():
        MPI.Init_thread()
        shutdown.must_finalize = True
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalised, and cannot be started again")
    if MPI.COMM_WORLD.size == 1:
        _check_lone_process()
    else:
        _abort_on_uncaught_exception()
    forks.protect_parent()
    return MPI.COMM_WORLD


def library_name() -> str:
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _check_lone_process() -> None:
    for variable, launcher in LAUNCHER_OF_SIZE_VARIABLE.items():
        started = os.environ.get(variable, "")
        if started.isdigit() and int(started) > 1:
            flag = "pmix" if library_name().startswith("Open MPI") else "pmi2"
            raise LaunchError(
                f"{launcher} started {started} processes, but {library_name()} made each of them "
                f"rank 0 of 1. Use that library's own mpiexec, or srun --mpi={flag}"
            )


@cache
def _abort_on_uncaught_exception() -> None:
    print_exception = sys.excepthook
    pid = os.getpid()

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != pid or MPI.Is_finalized():
            print_exception(kind, error, trace)
            return
        try:
            sys.stderr.write(f"hpccoll: rank {MPI.COMM_WORLD.rank} failed, so the job is ending\n")
            print_exception(kind, error, trace)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(OUTPUT_GRACE_SECONDS)
        finally:
            MPI.COMM_WORLD.Abort(1)

    sys.excepthook = abort
