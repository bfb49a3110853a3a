"""Knows the launchers: which one started this process, and which ones suit the loaded MPI."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from hpccoll.errors import LaunchError

OPEN_MPI = "Open MPI"
SRUN = "srun"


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
    if launch is not None and launch.processes > 1:
        raise LaunchError(explain(launch, library_name(), in_slurm="SLURM_JOB_ID" in os.environ))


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


def explain(launch: Launch, library: str, *, in_slurm: bool) -> str:
    launcher = launch.launcher
    if launch.srun_plugin:
        launcher += f" --mpi={launch.srun_plugin}"
    fault = (
        f"{launcher} started {launch.processes} processes, but {library}, "
        "which mpi4py has loaded, made each of them rank 0 of 1"
    )
    plugin = srun_plugin_for(library)
    own_mpiexec = f"the mpiexec that came with {library}"
    if launch.srun_plugin == plugin:
        return f"{fault}. This build of it cannot use {plugin}: use {own_mpiexec}"
    if launch.launcher == SRUN:
        return f"{fault}. Use srun --mpi={plugin} (see srun --mpi=list), or {own_mpiexec}"
    alternative = f", or srun --mpi={plugin}" if in_slurm else ""
    return (
        f"{fault}. Use {own_mpiexec}{alternative}. "
        "To load the launcher's own MPI instead, set MPI4PY_LIBMPI to its libmpi.so"
    )


def srun_plugin_for(library: str) -> str:
    return "pmix" if library.startswith(OPEN_MPI) else "pmi2"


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
