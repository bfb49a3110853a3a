"""Starts MPI for an application, gives each rank its GPU, and makes its failure the job's."""

import contextlib
import io
import os
import sys
from functools import cache
from types import TracebackType

from mpi4py import MPI

from hpccoll.bootstrap import launchers
from hpccoll.bootstrap.ending import job_end, shutdown
from hpccoll.config import CollectiveConfig
from hpccoll.errors import LaunchError
from hpccoll.native import cuda_runtime


def start() -> MPI.Intracomm:
    if not MPI.Is_initialized():
        MPI.Init_thread()
        shutdown.must_finalize = True
    if MPI.Is_finalized():
        raise LaunchError("MPI has been finalised, and cannot be started again")
    if MPI.COMM_WORLD.size == 1:
        launchers.check_lone_process()
    else:
        job_end.take_charge()
        shutdown.watch_for_the_end()
        _wrap_excepthook()
    return MPI.COMM_WORLD


def connect(config: CollectiveConfig) -> None:
    """Collective. It has no timeout of its own, so call it when the ranks have just met."""
    if MPI.COMM_WORLD.size > 1:
        job_end.config = config
        job_end.connect()


@cache
def _wrap_excepthook() -> None:
    """The hook ends nothing: consoles call it too, and another may hold back what it prints."""
    print_exception = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        job_end.check_before_joining_threads()
        if print_exception is not sys.__excepthook__ or sys.stderr is None:
            print_exception(kind, error, trace)
            return
        # Collected first, since launchers interleave the ranks' writes.
        with contextlib.redirect_stderr(io.StringIO()) as text:
            print_exception(kind, error, trace)
        sys.stderr.write(text.getvalue())

    sys.excepthook = hook


# SLURM's comes last: under an mpiexec or Flux inside a job, it numbers the launcher's daemons.
LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "PMI_LOCAL_RANK",
    "FLUX_TASK_LOCAL_ID",
    "JSM_NAMESPACE_LOCAL_RANK",
    "SLURM_LOCALID",
)


def launcher_local_rank() -> int | None:
    """Return this rank's number on its node, which is needed before MPI can be asked."""
    values = (os.environ.get(variable, "") for variable in LOCAL_RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def select(local_rank: int) -> None:
    """A rank that sees one GPU takes it, and ranks that outnumber the GPUs share them evenly."""
    cuda = cuda_runtime.load()
    cuda.select_device(local_rank % cuda.device_count())
