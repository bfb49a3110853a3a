"""Starts MPI if it can, and runs the checks that are then possible."""

import os
import platform
import socket
import sys
from functools import partial
from importlib import metadata

import hpccoll
from hpccoll.bootstrap.devices import launcher_local_rank
from hpccoll.cli.doctor import gpus, settings
from hpccoll.cli.doctor.deadline import watch_start_up
from hpccoll.cli.doctor.findings import Finding, Findings, describe_error, failure, ok
from hpccoll.cli.doctor.report import Report
from hpccoll.errors import LaunchError

# Under an mpiexec or Flux inside a job, SLURM's numbers the launcher's daemons. RANK is torchrun's.
RANK_VARIABLES = (
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID"),
    *("FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "SLURM_PROCID", "RANK"),
)
PACKAGES = ("mpi4py", "numpy", "numba")

LOAD_REMEDY = (
    "Load the site's MPI module, or set MPI4PY_LIBMPI to the path of its libmpi.so. On a "
    "workstation, install one: pip install mpich."
)
START_REMEDY = (
    "Check that every rank starts and can load MPI, and that the launcher suits the library: use "
    "its own mpiexec, srun --mpi=pmix for Open MPI, or srun --mpi=pmi2 for the others."
)


def run(seconds: float) -> int:
    """Return the exit status. Only rank 0 fails, lest the launcher end it before it has spoken."""
    report = Report()
    rank = _launcher_rank()

    def give_up(reason: str) -> None:
        report.add("launch", [[failure(reason, START_REMEDY)]])
        report.finish()

    if_stuck = partial(give_up, f"MPI did not start in {seconds:g} s")
    if_dead = partial(give_up, "the process was ended while MPI started; see MPI's own message")
    try:
        with watch_start_up(seconds, rank, if_stuck, if_dead):
            bad_launch = _start_mpi()
    except (ImportError, OSError, RuntimeError) as error:
        return _run_without_mpi(report, rank, error)
    if bad_launch and rank > 0:
        return 0

    from hpccoll.cli.doctor.examination import Examination  # imports MPI

    return Examination(report, seconds).run(_software(), bad_launch)


def _launcher_rank() -> int:
    """Tell processes apart where MPI cannot."""
    values = (os.environ.get(variable, "") for variable in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _start_mpi() -> Finding | None:
    """Start it as `init` does, and return what is wrong with the launch."""
    from hpccoll.bootstrap import launch

    try:
        launch.start()
    except LaunchError as error:
        remedy = "Launch as this says, and run the doctor again. What follows is of one process."
        return failure(str(error), remedy)
    return None


def _run_without_mpi(report: Report, rank: int, error: Exception) -> int:
    problem = f"mpi4py cannot load or start MPI: {'; '.join(str(error).splitlines())}"
    if rank > 0:
        # Rank 0 cannot be told, and its own node may be sound.
        if launcher_local_rank() == 0:
            print(f"hpccoll doctor: {socket.gethostname()}: {problem}", file=sys.stderr)
        return 0
    report.add("software", [list(_software())])
    report.add("MPI", [[failure(problem, LOAD_REMEDY)]])
    report.add("config", [settings.read_config().findings])
    report.add("GPUs", [list(gpus.check(gpus.look(), node=[]))])
    report.add("compile cache", [list(settings.check_cache())])
    return report.finish()


def _software() -> Findings:
    versions = [f"hpccoll {hpccoll.__version__}", f"Python {platform.python_version()}"]
    for package in PACKAGES:
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError as error:
            yield failure(describe_error(error), f"pip install {package}")
    yield ok(", ".join(versions))
