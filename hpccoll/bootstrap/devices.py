"""Gives each rank of a node its own GPU."""

import os

from hpccoll.native import cuda_runtime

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
