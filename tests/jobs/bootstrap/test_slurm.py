"""The scripts in jobs/, and launches that go wrong, under a real SLURM on two nodes."""

import contextlib
import json
import os
import runpy
import shlex
import shutil
import signal
import sys
import time

import numpy as np
import pytest

import hpccoll
from support import launch
from support.slurm import JOB_SECONDS, POLL_SECONDS, private_slurm
from support.two_nodes import RigUnavailableError

pytestmark = pytest.mark.slow

JOBS = launch.TESTS.parent / "jobs"
RANKS = 4
TWO_BY_TWO = ("-N2", "--ntasks-per-node=2")
CLEANUP_SECONDS = 30
PRINT_SIZE = "import hpccoll; print(f'size {hpccoll.init().size}')"
KILL_A_RANK = "from jobs.bootstrap.test_slurm import kill_the_last_rank; kill_the_last_rank()"
PRINT_NODES = "import hpccoll; w = hpccoll.init(); print(f'{w.size} ranks on {w.num_nodes} nodes')"
SAVE_SLOWLY = "from jobs.bootstrap.test_slurm import save_slowly; save_slowly()"
NO_PLUGINS = '[ "$1" != --mpi=list ] || exec echo none'
SLOW_SAVE_SECONDS = 2
UNDER_WAY = ("RUNNING", "SIGNALING", "COMPLETING")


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
    program = "from hpccoll.bootstrap.launchers import library_name; print(library_name())"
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
    env = with_srun(tmp_path, NO_PLUGINS)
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


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_whole_nodes_with_no_task_count_get_one_rank_each(cluster, tmp_path, launcher):
    env = with_srun(tmp_path, NO_PLUGINS) if launcher == "mpiexec" else None
    job = submit(cluster, PRINT_NODES, "-N2", "--exclusive", env=env)
    assert job.status == 0, job
    assert job.stdout.count("2 ranks on 2 nodes") == 2, job


def save_slowly():
    """Run the recipe, with a last rank that pauses in the middle of its checkpoint."""
    save = np.save

    def pause_and_save(file, state):
        if hpccoll.init().rank == RANKS - 1:
            print("pausing", flush=True)
            time.sleep(SLOW_SAVE_SECONDS)
        save(file, state)

    np.save = pause_and_save
    runpy.run_path(str(JOBS / "preemptible.py"), run_name="__main__")


def wait_for(is_ready, output):
    deadline = time.monotonic() + JOB_SECONDS
    while not is_ready():
        assert time.monotonic() < deadline, output.read_text()
        time.sleep(POLL_SECONDS)


def final_state(cluster, number, output):
    wait_for(lambda: cluster.state_of(number) not in UNDER_WAY, output)
    return cluster.state_of(number)


@contextlib.contextmanager
def running_recipe(cluster, folder, env=None):
    output = folder / "output"
    output.unlink(missing_ok=True)
    words = ["--exclusive", *TWO_BY_TWO, JOBS / "preemptible.sbatch", "-c", SAVE_SLOWLY, folder]
    with cluster.submitted(output, *words, env=env) as number:
        wait_for(lambda: "starting from" in output.read_text(), output)
        yield number, output


def step_of_whole_checkpoint(folder):
    step = json.loads((folder / "latest.json").read_text())["step"]
    for rank in range(RANKS):
        state = np.load(folder / f"step-{step}" / f"rank-{rank}.npy")
        assert np.array_equal(state, np.full(2**20, rank + step * RANKS))
    return step


def test_a_preempted_job_saves_on_every_rank_is_requeued_and_resumes(cluster, tmp_path):
    with running_recipe(cluster, tmp_path) as (number, output):
        urgent = ["--partition=urgent", "-N2", "--exclusive", "--wrap=true"]
        with cluster.submitted(tmp_path / "urgent", *urgent):
            assert final_state(cluster, number, output) == "PENDING", output.read_text()
    step = step_of_whole_checkpoint(tmp_path)

    # SLURM holds a requeued job back for two minutes, so a new one stands in for it.
    recipe = [JOBS / "preemptible.sbatch", JOBS / "preemptible.py", tmp_path]
    job = cluster.sbatch(*TWO_BY_TWO, *recipe, f"--steps={step + 3}")
    assert job.status == 0, job
    assert f"starting from step {step}\n" in job.stdout, job
    assert step_of_whole_checkpoint(tmp_path) == step + 3


def test_a_job_that_is_ended_with_no_grace_time_saves_before_the_kill(cluster, tmp_path):
    with running_recipe(cluster, tmp_path) as (number, output):
        cluster.run("scancel", number)
        assert final_state(cluster, number, output) == "CANCELLED"
    assert step_of_whole_checkpoint(tmp_path) > 0


def test_mpiexec_passes_the_warning_on_and_a_kill_spares_the_checkpoint(cluster, tmp_path):
    env = with_srun(tmp_path, NO_PLUGINS)
    with running_recipe(cluster, tmp_path, env) as (number, output):
        cluster.run("scancel", "--batch", "--signal=USR1", number)
        assert final_state(cluster, number, output) == "PENDING", output.read_text()
    step = step_of_whole_checkpoint(tmp_path)

    with running_recipe(cluster, tmp_path) as (number, output):
        cluster.run("scancel", "--batch", "--signal=USR1", number)
        wait_for(lambda: "pausing" in output.read_text(), output)
        cluster.run("scancel", "--signal=KILL", f"{number}.1")  # step 0 tried the launcher
        final_state(cluster, number, output)
    assert "saved" not in output.read_text()
    assert step_of_whole_checkpoint(tmp_path) == step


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
