"""Telling launchers apart by their variables. test_slurm.py does it under the real ones."""

import sys

import pytest

from hpccoll import LaunchError
from hpccoll.bootstrap import job_step, launchers
from hpccoll.bootstrap.launchers import launcher_local_rank
from support import launch

MPICH, OPEN_MPI = "MPICH 5.0.2", "Open MPI 5.0.11"
BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}
STEP = BATCH | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
PMI2_STEP = STEP | {"PMI_SIZE": "4", "PMI_FD": "9"}
PMIX_STEP = STEP | {"PMIX_RANK": "0"}
TERMINAL = {"SLURM_PTY_PORT": "4000"}
HYDRA = {"PMI_SIZE": "6", "PMI_FD": "9", "MPI_LOCALNRANKS": "3"}
PRTE = {"OMPI_COMM_WORLD_SIZE": "6", "PMIX_RANK": "0"}
TORCH = {"RANK": "0", "WORLD_SIZE": "6"}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none"}
PRINT_SIZE = "import hpccoll; print(f'size {hpccoll.init().size}')"


@pytest.fixture
def pretend(monkeypatch):
    def set_up(library, variables):
        monkeypatch.setattr(launchers, "library_name", lambda: library)
        monkeypatch.setattr(launchers.os, "environ", variables)

    return set_up


@pytest.mark.parametrize(
    ("library", "variables", "launcher", "remedy"),
    [
        (MPICH, STEP, "srun started 4", "Use srun --mpi=pmi2"),
        (OPEN_MPI, STEP, "srun started 4", "Use srun --mpi=pmix"),
        (OPEN_MPI, PMI2_STEP, "srun --mpi=pmi2 started 4", "Use srun --mpi=pmix"),
        (OPEN_MPI, PMIX_STEP, "srun --mpi=pmix started 4", "cannot use pmix: use the mpiexec"),
        (MPICH, PMIX_STEP, "srun --mpi=pmix started 4", "Use srun --mpi=pmi2"),
        (MPICH, STEP | TERMINAL | {"SLURM_PROCID": "1"}, "srun started 4", "--mpi=pmi2"),
        (MPICH, PRTE, "Open MPI's mpiexec started 6", f"came with {MPICH}. To load"),
        (MPICH, STEP | PRTE, "Open MPI's mpiexec started 6", "or srun --mpi=pmi2"),
        (OPEN_MPI, STEP | HYDRA, "MPICH's mpiexec started 6", "or srun --mpi=pmix"),
        (OPEN_MPI, HYDRA | {"I_MPI_HYDRA_UUID": "1"}, "Intel MPI's mpiexec", "MPI4PY_LIBMPI"),
        (OPEN_MPI, {"PMI_SIZE": "2"}, "a launcher that set PMI_SIZE", "Use the mpiexec"),
    ],
)
def test_the_error_names_launcher_library_and_remedy(pretend, library, variables, launcher, remedy):
    pretend(library, variables)
    with pytest.raises(LaunchError) as caught:
        launchers.check_lone_process()
    message = str(caught.value)
    assert message.startswith(launcher)
    assert library in message
    assert remedy in message


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="no launcher"),
        pytest.param(BATCH, id="batch script"),
        pytest.param(STEP | {"SLURM_STEP_NUM_TASKS": "1"}, id="srun -n1"),
        pytest.param(STEP | TERMINAL, id="interactive shell"),
        pytest.param(STEP | HYDRA | {"PMI_SIZE": "1"}, id="Hydra -n 1, over srun"),
        pytest.param(STEP | PRTE | {"OMPI_COMM_WORLD_SIZE": "1"}, id="Open MPI -n 1, over srun"),
        pytest.param({"PMI_SIZE": "²", "SLURM_STEP_NUM_TASKS": ""}, id="not numbers"),
        pytest.param(TORCHRUN | {"WORLD_SIZE": "1"}, id="torchrun with one worker"),
        pytest.param(TORCH | HYDRA | {"PMI_SIZE": "1"}, id="Hydra -n 1, with torch's variables"),
    ],
)
def test_a_process_that_is_meant_to_be_alone_passes(pretend, variables):
    pretend(MPICH, variables)
    launchers.check_before_start()
    launchers.check_lone_process()


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        (TORCHRUN, "torchrun"),
        (TORCH, "a launcher that set RANK and WORLD_SIZE"),
        # Under srun, MPI would abort or hang as it starts: nothing answers on this PMI_FD.
        (TORCHRUN | PMI2_STEP, "torchrun"),
        (TORCHRUN | PMI2_STEP | {"SLURM_STEP_NUM_TASKS": "1", "PMI_SIZE": "1"}, "torchrun"),
    ],
)
@pytest.mark.parametrize("way", ["init", "run"])
def test_torchrun_is_refused(tmp_path, way, variables, launcher):
    unedited = tmp_path / "unedited.py"
    unedited.write_text("from mpi4py import MPI; print(MPI.COMM_WORLD.size)")
    arguments = {"init": ["-c", PRINT_SIZE], "run": ["-m", "hpccoll", "run", str(unedited)]}[way]
    job = launch.run([sys.executable, *arguments], env=launch.ALWAYS | variables)
    assert (job.status, job.stdout) == (1, ""), job
    assert f"LaunchError: {launcher} started 6 processes" in job.stderr, job
    assert "Use mpiexec -n 6 python" in job.stderr, job


@pytest.mark.slow
def test_the_real_torchrun_is_refused():
    pytest.importorskip("torch")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = launch.run([*torchrun, sys.executable, "-c", PRINT_SIZE], env=launch.ALWAYS)
    assert "LaunchError: torchrun started 2 processes" in job.stderr, job
    assert "size" not in job.stdout, job


@pytest.mark.parametrize("variables", [TORCH, TORCHRUN | {"WORLD_SIZE": "2"}])
def test_an_mpi_job_may_set_torchs_variables(variables):
    job = launch.mpiexec(2, "-c", PRINT_SIZE, env=variables)
    assert (job.status, job.stdout.count("size 2")) == (0, 2), job


@pytest.mark.parametrize("variable", ["FLUX_TASK_LOCAL_ID", "JSM_NAMESPACE_LOCAL_RANK"])
def test_flux_and_jsrun_give_the_local_rank_even_inside_slurm(pretend, variable):
    pretend(MPICH, {variable: "3", "SLURM_LOCALID": "0"})
    assert launcher_local_rank() == 3


def test_only_mpich_is_refused_pmix_before_it_starts():
    describe = "from mpi4py import MPI; print(MPI.Get_library_version())"
    build = launch.run([sys.executable, "-c", describe], env={"MPI4PY_RC_INITIALIZE": "0"}).stdout
    check = (
        "import sys; from hpccoll.bootstrap import launchers; "
        "launchers.check_before_start(); assert 'mpi4py.MPI' not in sys.modules"
    )
    job = launch.run([sys.executable, "-c", check], env=PMIX_STEP)
    if build.startswith("MPICH") and "pmix" not in build:
        assert "LaunchError: srun --mpi=pmix started 4 processes, but MPICH" in job.stderr, job
        assert "Use srun --mpi=pmi2" in job.stderr, job
    else:
        assert job.status == 0, job


@pytest.mark.parametrize(("layout", "tasks"), [("1", 1), ("2(x2)", 4), ("12(x10),3,4(x2)", 131)])
def test_tasks_are_counted_from_their_layout(layout, tasks):
    variables = {"SLURM_TASKS_PER_NODE": layout, "SLURM_NTASKS": str(tasks)}
    assert job_step.count_tasks(variables) == tasks


def test_a_job_that_asks_for_no_tasks_has_one_on_each_node():
    cpus = {"SLURM_TASKS_PER_NODE": "128(x10),64,32(x2)"}
    assert job_step.task_layout(cpus) == "1(x10),1,1(x2)"
    assert job_step.count_tasks(cpus) == 13
    asked = {"SLURM_TASKS_PER_NODE": "4(x2)", "SLURM_NTASKS_PER_NODE": "4"}
    assert job_step.count_tasks(asked) == 8


def test_a_job_script_that_is_run_by_hand_says_to_submit_it():
    script = launch.TESTS.parent / "jobs" / "bench.sbatch"
    job = launch.run(["bash", script], env={"SLURM_TASKS_PER_NODE": ""})
    assert job.status == 1, job
    assert "submit the script with sbatch" in job.stderr, job
