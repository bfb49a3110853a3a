"""Starts jobs on any MPI, under a timeout.

HPCCOLL_TEST_MPIEXEC replaces the launcher, and may hold flags: "srun --mpi=pmix".
"""

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from hpccoll_kernels import notices

TESTS = Path(__file__).parent.parent
PROGRAMS = str(Path(sys.executable).parent)  # an MPI wheel puts its launcher here
DEFAULT_SECONDS = 120  # leaves room for a cold compile cache
GRACE_SECONDS = 5

# Each MPI ignores the others' variables, so there is no need to know which one is installed.
ALWAYS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# Otherwise a rank that waits in MPI spins away its whole time slice.
WHEN_OVERSUBSCRIBED = {
    "I_MPI_SPIN_COUNT": "1",
    "I_MPI_THREAD_YIELD": "2",
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # idle threads of BLAS spin too
# Open MPI's launcher and its child both make the child's process group. On a busy machine the
# launcher may come second, and says so, although nothing is wrong.
LOST_RACE = re.compile(r"^\[\S+\] plm:ssh: Warning: setpgid\(.*\n", re.MULTILINE)
# Whether a job has to compile, and how long that takes, depends on the tests before and beside it.
SLOW_COMPILATION = f"hpccoll: {notices.SLOW_COMPILATION}\n"


class JobError(Exception):
    """A job could not start, or did not end."""


class Job(NamedTuple):
    status: int
    stdout: str
    stderr: str
    slow_compilations: int = 0  # the lines that said so, which are left out of `stderr`

    def __eq__(self, other):
        """Whether the cache was warm is no part of what a job has done."""
        return self[:3] == other[:3]

    __hash__ = None

    def __repr__(self):
        return f"exit status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


def mpiexec(ranks, *arguments, env=None, **options):
    """Run `python *arguments` on `ranks` ranks. The options are those of `run`."""
    jobs_at_once = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    is_oversubscribed = ranks * jobs_at_once > len(os.sched_getaffinity(0))
    defaults = ALWAYS | (WHEN_OVERSUBSCRIBED | ONE_THREAD if is_oversubscribed else {})
    unset = {name: value for name, value in defaults.items() if name not in os.environ}
    command = [*_launcher(), "-n", ranks, sys.executable, *arguments]
    return run(command, env=unset | (env or {}), **options)


def run(command, *, env=None, timeout=DEFAULT_SECONDS, capture=True, meanwhile=None):
    """Run `command` to its end, with `env` added to the environment.

    `meanwhile` is called with the `Popen` as soon as it has started.
    """
    command = [str(word) for word in command]
    output = subprocess.PIPE if capture else None
    with subprocess.Popen(
        command,
        env=_environment() | (env or {}),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            if meanwhile is not None:
                meanwhile(process)
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            last_words = _end(process)
            message = f"still running after {timeout} s: {shlex.join(command)}\n{last_words}"
            raise JobError(message) from None
        except BaseException:
            _end(process)
            raise
    return job_of(process.returncode, stdout, stderr)


def job_of(status, stdout, stderr):
    if stderr is None:
        return Job(status, stdout, stderr)
    rest = LOST_RACE.sub("", stderr).replace(SLOW_COMPILATION, "")
    return Job(status, stdout, rest, stderr.count(SLOW_COMPILATION))


@functools.cache
def is_hydra():
    """MPICH's launcher ends a job whose rank calls `os._exit(0)`, but reports success."""
    return "HYDRA" in run([*_launcher(), "--version"]).stdout


def _launcher():
    if chosen := os.environ.get("HPCCOLL_TEST_MPIEXEC"):
        return shlex.split(chosen)
    if found := shutil.which("mpiexec", path=_environment()["PATH"]):
        return [found]
    raise JobError("there is no mpiexec: install an MPI, or set HPCCOLL_TEST_MPIEXEC")


def _environment():
    environment = dict(os.environ)
    for name, first in (("PATH", PROGRAMS), ("PYTHONPATH", str(TESTS))):
        environment[name] = os.pathsep.join(filter(None, [first, environment.get(name)]))
    return environment


def _end(process):
    """End the process group that `run` made, and return what it had printed."""
    # Ranks may be in groups of their own, so the launcher gets the chance to end them first.
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return "\n".join(filter(None, process.communicate(timeout=GRACE_SECONDS)))
    return ""
