"""Runs a command on every task of a SLURM job, by a launcher that suits the MPI that mpi4py loads.

    python -m hpccoll.bootstrap.job_step COMMAND...

Whether a launcher suits depends on how both it and the library were built, which neither tells.
So each is tried on a program that only starts MPI, the likeliest first.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import mpi4py

from hpccoll.bootstrap.launchers import OPEN_MPI, SRUN, library_name, srun_plugin_for
from hpccoll.errors import LaunchError

SRUN_PLUGINS = ("cray_shasta", "pmix", "pmi2")
TRIAL_SECONDS = 120  # MPI is slow to start on many nodes
GRACE_SECONDS = 10
TASK_COUNT_VARIABLES = ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NTASKS_PER_GPU")
WRONG_SIZE = "import sys; from mpi4py import MPI; sys.exit(MPI.COMM_WORLD.size != {tasks})"
IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def main(command: list[str]) -> None:
    if not command:
        sys.exit("usage: python -m hpccoll.bootstrap.job_step COMMAND...")
    mpi4py.rc.initialize = False
    try:
        launch = [*choose_launcher(), *command]
    except LaunchError as error:
        sys.exit(f"hpccoll: {error}")
    _say(f"{library_name()}: {shlex.join(launch)}")
    for number in IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(launch[0], launch, os.environ)


def choose_launcher() -> list[str]:
    tasks = count_tasks(os.environ)
    for launcher in _candidates(tasks):
        failure = _trial(launcher, tasks)
        if failure is None:
            return launcher
        _say(f"passing over {shlex.join(launcher)}: {failure}")
    raise LaunchError(
        f"no launcher could start {tasks} ranks of {library_name()}. "
        "Load the cluster's MPI before submitting, and uninstall any MPI wheel"
    )


def task_layout(environment: Mapping[str, str]) -> str:
    """Return the tasks on each node, as SLURM writes them: "4(x2),3".

    Where the job asks for no number, SLURM lists each node's CPUs, but srun starts one task on it.
    """
    layout = environment.get("SLURM_TASKS_PER_NODE", "")
    if any(environment.get(variable) for variable in TASK_COUNT_VARIABLES):
        return layout
    return re.sub(r"(^|,)\d+", r"\g<1>1", layout)


def count_tasks(environment: Mapping[str, str]) -> int:
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", task_layout(environment))
    if not groups:
        raise LaunchError("this is not a SLURM job: submit the script with sbatch")
    return sum(int(tasks) * int(nodes or 1) for tasks, nodes in groups)


def _candidates(tasks: int) -> Iterator[list[str]]:
    offered = _offered_plugins()
    usual = srun_plugin_for(library_name())
    if usual in offered:
        yield _srun(usual, tasks)
    for program in _mpiexec_programs():
        yield _mpiexec(program, tasks)
    for plugin in offered:
        if plugin != usual:
            yield _srun(plugin, tasks)


def _offered_plugins() -> list[str]:
    if shutil.which(SRUN) is None:
        return []
    answer = subprocess.run([SRUN, "--mpi=list"], capture_output=True, text=True, check=False)
    words = (answer.stdout + answer.stderr).split()  # the stream depends on SLURM's version
    return [plugin for plugin in SRUN_PLUGINS if plugin in words]


def _srun(plugin: str, tasks: int) -> list[str]:
    # Without the flag, the survivors of a killed rank can wait in MPI until the time limit.
    launcher = [SRUN, f"--mpi={plugin}", "--kill-on-bad-exit=1", f"--ntasks={tasks}"]
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):
        launcher.append(f"--cpus-per-task={cpus}")  # some versions do not inherit it from sbatch
    return launcher


def _mpiexec(program: str, tasks: int) -> list[str]:
    """The ranks of a node share the job's CPUs there, however many each task was given."""
    # An mpiexec starts one daemon per node with srun, which would bind it like a single task.
    # It places the ranks by the layout, and would otherwise fill the first node's CPUs.
    layout = f"SLURM_TASKS_PER_NODE={task_layout(os.environ)}"
    launcher = ["env", "SLURM_CPU_BIND=none", layout, program, "-n", str(tasks)]
    if library_name().startswith(OPEN_MPI):
        launcher += ["--bind-to", "none"]
    return launcher


def _mpiexec_programs() -> list[str]:
    """The one that was installed with the loaded library, then the one on PATH."""
    library = _loaded_library()
    folders = library.parents if library else ()
    installed = shutil.which("mpiexec", path=os.pathsep.join(str(each / "bin") for each in folders))
    return list(dict.fromkeys(filter(None, [installed, shutil.which("mpiexec")])))


def _loaded_library() -> Path | None:
    mappings = Path("/proc/self/maps").read_text()
    found = re.search(r" (/.*/libmpi(ch|_\w+)?\.so[.\d]*)$", mappings, re.MULTILINE)
    return Path(found[1]) if found else None


def _trial(launcher: list[str], tasks: int) -> str | None:
    """Return why the launcher does not make one world of all the tasks, or None if it does."""
    with subprocess.Popen(
        [*launcher, sys.executable, "-c", WRONG_SIZE.format(tasks=tasks)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as trial:
        try:
            output, _ = trial.communicate(timeout=TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            _end(trial)
            return f"MPI had not started after {TRIAL_SECONDS} s"
    if trial.returncode == 0:
        return None
    return f"a trial ended with status {trial.returncode}\n{output}".strip()


def _end(launcher: subprocess.Popen[str]) -> None:
    launcher.terminate()  # first, so that it can end its ranks
    try:
        launcher.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        launcher.kill()


def _say(message: str) -> None:
    print(f"# hpccoll: {message}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
