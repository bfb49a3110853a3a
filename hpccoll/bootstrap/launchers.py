"""Knows the launchers: which one started this process, and which ones suit the loaded MPI."""

import ctypes
import importlib.util
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from hpccoll.errors import LaunchError

OPEN_MPI = "Open MPI"
SRUN = "srun"
VERSION_TEXT_BYTES = 1 << 16  # more than any library's MPI_MAX_LIBRARY_VERSION_STRING


class Launch(NamedTuple):
    launcher: str
    processes: int
    srun_plugin: str | None = None


def library_name() -> str:
    from mpi4py import MPI

    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def check_lone_process() -> None:
    """Call it when the world has one rank. Raises if the launcher meant there to be more."""
    launch = find_launch(os.environ)
    if launch is None or _is_under_torchrun(os.environ):
        _refuse_torch_workers()
    if launch is not None and launch.processes > 1:
        raise _error(launch, library_name(), "made each of them rank 0 of 1")


def check_before_start() -> None:
    """Call it before importing mpi4py.MPI: under PMIx, an MPICH without it aborts in MPI_Init."""
    launch = find_launch(os.environ)
    if launch is None:
        return
    # As in `srun torchrun`: the workers of one task would all claim that task's rank from MPI.
    if _is_under_torchrun(os.environ) and _count(os.environ, "WORLD_SIZE") != launch.processes:
        _refuse_torch_workers()
    if launch.processes == 1:
        return
    offers_only_pmix = "PMIX_RANK" in os.environ and "PMI_SIZE" not in os.environ
    if offers_only_pmix and (library := _mpich_without_pmix()):
        raise _error(launch, library, "was built without the PMIx that would join them")


def find_launch(environment: Mapping[str, str]) -> Launch | None:
    """Return the innermost launch: an mpiexec may itself use srun, to start one daemon per node.

    SLURM_NTASKS says nothing, since it is also set for a single process in a batch script.
    """
    if processes := _count(environment, "OMPI_COMM_WORLD_SIZE"):
        return Launch("Open MPI's mpiexec", processes)
    pmi_processes = _count(environment, "PMI_SIZE")
    if pmi_processes and "MPI_LOCALNRANKS" in environment:
        owner = "Intel MPI" if "I_MPI_HYDRA_UUID" in environment else "MPICH"
        return Launch(f"{owner}'s mpiexec", pmi_processes)
    tasks = _count(environment, "SLURM_STEP_NUM_TASKS")
    if tasks and not _is_interactive_shell(environment):
        return Launch(SRUN, tasks, _srun_plugin_in_use(environment))
    if pmi_processes and not tasks:
        return Launch("a launcher that set PMI_SIZE", pmi_processes)
    return None


def srun_plugin_for(library: str) -> str:
    return "pmix" if library.startswith(OPEN_MPI) else "pmi2"


def _is_under_torchrun(environment: Mapping[str, str]) -> bool:
    """RANK and WORLD_SIZE do not tell, since MPI jobs set them too, for torch.distributed."""
    return "TORCHELASTIC_RUN_ID" in environment


def _refuse_torch_workers() -> None:
    """Raise if this is one of several processes that only torch.distributed can join."""
    workers = _count(os.environ, "WORLD_SIZE")
    if workers <= 1 or "RANK" not in os.environ:
        return
    is_torchrun = _is_under_torchrun(os.environ)
    launcher = "torchrun" if is_torchrun else "a launcher that set RANK and WORLD_SIZE"
    raise LaunchError(
        f"{launcher} started {workers} processes, which MPI cannot join into one world. "
        f"Use mpiexec -n {workers} python PROGRAM instead, or srun with one task for each process"
    )


def _error(launch: Launch, library: str, fault: str) -> LaunchError:
    launcher = launch.launcher + (f" --mpi={launch.srun_plugin}" if launch.srun_plugin else "")
    return LaunchError(
        f"{launcher} started {launch.processes} processes, but {library}, "
        f"which mpi4py has loaded, {fault}. {_remedy(launch, library)}"
    )


def _remedy(launch: Launch, library: str) -> str:
    plugin = srun_plugin_for(library)
    own_mpiexec = f"the mpiexec that came with {library}"
    if launch.srun_plugin == plugin:
        return f"This build of it cannot use {plugin}: use {own_mpiexec}"
    if launch.launcher == SRUN:
        return f"Use srun --mpi={plugin} (see srun --mpi=list), or {own_mpiexec}"
    alternative = f", or srun --mpi={plugin}" if "SLURM_JOB_ID" in os.environ else ""
    return (
        f"Use {own_mpiexec}{alternative}. "
        "To load the launcher's own MPI instead, set MPI4PY_LIBMPI to its libmpi.so"
    )


def _mpich_without_pmix() -> str | None:
    """Return its name. None when in doubt, as for the libraries that are derived from MPICH."""
    # Importing the module would start MPI, so it is only loaded, for the libraries that it links.
    module = importlib.util.find_spec("mpi4py.MPI")
    if module is None:
        return None
    try:
        symbols = ctypes.CDLL(module.origin)
        text = ctypes.create_string_buffer(VERSION_TEXT_BYTES)
        symbols.MPI_Get_library_version(text, ctypes.byref(ctypes.c_int()))
    except (OSError, AttributeError):
        return None
    build = text.value.decode(errors="replace")
    version = re.match(r"MPICH Version:\s*(\S+)", build)
    if version is None or "pmix" in build.lower() or hasattr(symbols, "PMIx_Init"):
        return None
    return f"MPICH {version[1]}"


def _count(environment: Mapping[str, str], variable: str) -> int:
    text = environment.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _is_interactive_shell(environment: Mapping[str, str]) -> bool:
    """After `srun -n4 --pty bash`, what is typed runs in the first task alone."""
    return "SLURM_PTY_PORT" in environment and environment.get("SLURM_PROCID") == "0"


def _srun_plugin_in_use(environment: Mapping[str, str]) -> str | None:
    if "PMIX_RANK" in environment:
        return "pmix"
    return "pmi2" if "PMI_FD" in environment else None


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
