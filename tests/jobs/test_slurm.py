"""The scripts in jobs/, and launches that go wrong, under a real SLURM on two nodes."""

import contextlib
import os
import shlex
import shutil
import signal
import sys
import time

import pytest

import hpccoll
from support import launch
from support.slurm import POLL_SECONDS, private_slurm
from support.two_nodes import RigUnavailableError

pytestmark = pytest.mark.slow

JOBS = launch.TESTS.parent / "jobs"
RANKS = 4
TWO_BY_TWO = ("-N2", "--ntasks-per-node=2")
CLEANUP_SECONDS = 30
PRINT_SIZE = "import hpccoll; print(f'size {hpccoll.init().size}')"
KILL_A_RANK = "from jobs.test_slurm import kill_the_last_rank; kill_the_last_rank()"


@pytest.fixture(scope="module")
def slurm():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(private_slurm())
        except RigUnavailableError as reason:
            if os.environ.get("HPCCOLL_TEST_REQUIRE_SLURM") == "1":
                raise
            pytest.skip(str(reason))
        yield made, made.processes()


@pytest.fixture
def cluster(slurm):
    """Whatever becomes of a test's jobs, only the daemons may outlive them."""
    cluster, daemons = slurm
    yield cluster
    deadline = time.monotonic() + CLEANUP_SECONDS
    while left := cluster.processes() - daemons:
        assert time.monotonic() < deadline, f"still running: {left}"
        time.sleep(POLL_SECONDS)


@pytest.fixture(scope="module")
def library():
    program = "from hpccoll.group.launchers import library_name; print(library_name())"
    return launch.run([sys.executable, "-c", program]).stdout.strip()


@pytest.fixture(scope="module")
def plugin(library):
    return "pmix" if library.startswith("Open MPI") else "pmi2"


def submit(cluster, program, *options, env=None):
    return cluster.sbatch(*options, JOBS / "program.sbatch", "-c", program, env=env)


def with_srun(folder, script):
    """Return an environment whose srun runs `script` first, and then the real one."""
    wrapper = folder / "srun"
    wrapper.write_text(f'#!/bin/sh\n{script}\nexec {shlex.quote(shutil.which("srun"))} "$@"\n')
    wrapper.chmod(0o755)
    return {"PATH": os.pathsep.join([str(folder), launch.PROGRAMS, os.environ["PATH"]])}


def test_the_benchmark_script_runs_unchanged(cluster, plugin):
    job = cluster.sbatch(*TWO_BY_TWO, JOBS / "bench.sbatch")
    assert job.status == 0, job
    lines = job.stdout.splitlines()
    assert {"# ranks: 4", "# nodes: 2", "# wrong elements: 0"} <= set(lines), job
    sizes = [int(line.split()[0]) for line in lines if not line.startswith("#")]
    assert (sizes[0], sizes[-1]) == (8, 16 * 2**20), job
    assert f"srun --mpi={plugin} " in job.stderr, job
    assert "passing over" not in job.stderr, job


def kill_the_last_rank():
    """The others sleep, so that only the launcher can end them."""
    world = hpccoll.init()
    world.barrier()
    if world.rank == RANKS - 1:
        print(f"dying with {os.environ['OMP_NUM_THREADS']} threads")
        signal.raise_signal(signal.SIGKILL)
    time.sleep(3600)


def test_a_program_gets_its_cpus_and_a_killed_rank_ends_the_job(cluster):
    job = submit(cluster, KILL_A_RANK, *TWO_BY_TWO, "--cpus-per-task=2")
    assert f"--ntasks={RANKS} --cpus-per-task=2 " in job.stderr, job
    assert "dying with 2 threads" in job.stdout, job
    assert job.status != 0, job


def test_without_plugins_mpiexec_launches_and_a_killed_rank_ends_the_job(cluster, tmp_path):
    env = with_srun(tmp_path, '[ "$1" != --mpi=list ] || exec echo none')
    job = submit(cluster, KILL_A_RANK, *TWO_BY_TWO, env=env)
    assert f"mpiexec -n {RANKS} " in job.stderr, job
    assert "dying with 1 threads" in job.stdout, job
    assert job.status != 0, job


def test_a_plugin_that_is_listed_but_does_not_work_is_passed_over(cluster, plugin, tmp_path):
    env = with_srun(tmp_path, f'[ "$1" != --mpi={plugin} ] || shift')
    job = submit(cluster, PRINT_SIZE, "-N2", "--ntasks=3", "--cpus-per-task=2", env=env)
    assert f"passing over srun --mpi={plugin}" in job.stderr, job
    assert job.status == 0, job
    assert job.stdout.count("size 3") == 3, job


def test_plain_srun_is_a_launch_error(cluster, library, plugin):
    job = cluster.run("srun", "-N2", "-n2", sys.executable, "-c", PRINT_SIZE)
    assert job.status != 0, job
    assert "size" not in job.stdout, job
    assert f"LaunchError: srun started 2 processes, but {library}" in job.stderr, job
    assert f"Use srun --mpi={plugin}" in job.stderr, job


def test_srun_with_the_other_plugin_is_a_launch_error(cluster, library, plugin):
    (other,) = {"pmi2", "pmix"} - {plugin}
    job = cluster.run("srun", "-N2", "-n2", f"--mpi={other}", sys.executable, "-c", PRINT_SIZE)
    assert job.status != 0, job
    assert f"srun --mpi={other} started 2 processes, but {library}" in job.stderr, job
    assert f"Use srun --mpi={plugin}" in job.stderr, job


def test_one_process_in_a_larger_job_is_fine(cluster):
    launchers = ["", "srun -N1 -n1", "mpiexec -n 1"]
    command = shlex.join([sys.executable, "-c", PRINT_SIZE])
    script = " && ".join(f"{launcher} {command}" for launcher in launchers)
    job = cluster.sbatch(*TWO_BY_TWO, "--wrap", script)
    assert job.status == 0, job
    assert job.stdout.count("size 1") == len(launchers), job
