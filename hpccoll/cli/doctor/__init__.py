"""`hpccoll doctor`: checks the installation and the launch, and says how to mend them.

It starts MPI if it can, and runs the checks that are then possible.
"""

import argparse
import os
import platform
import socket
import sys
import threading
from functools import partial
from importlib import metadata
from typing import Any

import hpccoll
from hpccoll.bootstrap.launchers import launcher_local_rank
from hpccoll.cli.doctor import checks
from hpccoll.cli.doctor.deadline import watch_start_up
from hpccoll.cli.doctor.report import Finding, Findings, Report, describe_error, failure, ok
from hpccoll.config.values import to_positive_seconds
from hpccoll.errors import LaunchError

LONGEST_SECONDS = threading.TIMEOUT_MAX / 100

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


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check MPI, the nodes and the launch",
        description="Check MPI, the nodes and the launch. Start it alone, or as you start a job.",
    )
    parser.set_defaults(command=lambda options: _run(options.timeout))
    parser.add_argument(
        "--timeout", type=_seconds, default="120s", help="the deadline of each step (default: 120s)"
    )


def _seconds(text: str) -> float:
    try:
        return min(to_positive_seconds(text), LONGEST_SECONDS)
    except ValueError:
        message = f"must be a time above zero, such as 30s or 5min, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _run(seconds: float) -> int:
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
    report.add("config", [checks.read_config().findings])
    report.add("GPUs", [list(checks.check_gpus(checks.look_for_gpus(), node=[]))])
    report.add("compile cache", [list(checks.check_cache())])
    return report.finish()


def _software() -> Findings:
    versions = [f"hpccoll {hpccoll.__version__}", f"Python {platform.python_version()}"]
    for package in PACKAGES:
        try:
            versions.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError as error:
            yield failure(describe_error(error), f"pip install {package}")
    yield ok(", ".join(versions))
