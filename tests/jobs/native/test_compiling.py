"""Jobs that have to compile, in programs that set Numba up in their own ways or block it."""

import math
import os
import re
import shutil
import sys
import time

import numpy as np
import pytest

import hpccoll
from hpccoll_kernels import compile_client, store
from support import launch
from support.calls import assert_usable
from support.jobs import assert_clean, assert_finished, run_function

DEBUGGING = {
    "NUMBA_BOUNDSCHECK": "1",
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_DEBUG_NRT": "1",
    "NUMBA_DEBUGINFO": "1",
    "NUMBA_ENABLE_CUDASIM": "1",
    "NUMBA_NRT_STATS": "1",
    "NUMBA_OPT": "0",
}
PLAIN_MPI4PY = """
import sys
import numpy as np
from mpi4py import MPI

comm = MPI.COMM_WORLD
for step in range(300):
    if (step, comm.rank) in [(0, 0), (200, 1)]:
        sys.modules["numba"] = None
    x = np.full(3, comm.rank + 1, "f8" if step < 250 else "i2")
    comm.Allreduce(MPI.IN_PLACE, x)
    assert x.tolist() == [3, 3, 3]
    assert comm.allreduce([comm.rank] * 999) == [0] * 999 + [1] * 999
"""


def use_the_world():
    assert_usable(hpccoll.init())


@pytest.fixture(scope="module")
def _warm_cache():
    assert_clean(run_function(2, use_the_world), 2)


@pytest.fixture
def cache_without(_warm_cache, tmp_path):
    """Return the variable for a copy of the usual cache that lacks some files."""

    def copy(*patterns):
        ignore = shutil.ignore_patterns(*patterns, "*.o.*")  # other tests may be writing drafts
        shutil.copytree(store.directory(), tmp_path / "cache", ignore=ignore)
        return {store.DIRECTORY_VARIABLE: str(tmp_path / "cache")}

    return copy


def compiled_files(folder, pattern):
    return {path.name: path.read_bytes() for path in folder.glob(pattern)}


def reduce_beside_own_numba_code(folder, is_jit_disabled):
    os.chdir(folder)
    import numba

    @numba.njit
    def element(x, index):
        return x[index]

    def hypotenuse(a, b):
        return element((math.hypot(a, b), min(a, b)), 0)

    world = hpccoll.init()
    assert world.all_reduce(np.ones(99, "f2"), "max").tolist() == [1] * 99
    assert world.all_reduce(3.0 + world.rank, hpccoll.reduction(hypotenuse)) == 5
    assert hasattr(numba.njit(hypotenuse), "py_func") != is_jit_disabled
    assert numba.njit(lambda group: group.all_reduce(1))(world) == 2
    with pytest.raises(IndexError):
        element(np.ones(3), 3)


@pytest.mark.parametrize(
    ("variables", "yaml"),
    [
        ({"NUMBA_DISABLE_JIT": "1"}, ""),
        pytest.param(DEBUGGING, "", marks=pytest.mark.slow),
        pytest.param({}, "disable_jit: 1", marks=pytest.mark.slow),
    ],
)
def test_numbas_settings_apply_to_the_programs_code_alone(cache_without, tmp_path, variables, yaml):
    if yaml:
        pytest.importorskip("yaml")
        (tmp_path / ".numba_config.yaml").write_text(yaml)
    kernel = "max_float16_to_float16-*.o"
    env = cache_without(kernel) | variables
    is_jit_disabled = variables != DEBUGGING
    job = run_function(2, reduce_beside_own_numba_code, str(tmp_path), is_jit_disabled, env=env)
    assert_finished(job, 2)

    usual = tmp_path / "usual"
    program = "from hpccoll_kernels.cpu import *; from numpy import dtype as d; "
    program += "reduction_kernel('max', d('f2'), d('f2'))"
    launch.run([sys.executable, "-c", program], env={store.DIRECTORY_VARIABLE: str(usual)})
    assert compiled_files(tmp_path / "cache", kernel) == compiled_files(usual, kernel) != {}


@pytest.mark.parametrize(
    "missing", [("sum_uint16*", "*.exchange-*"), pytest.param(("*",), marks=pytest.mark.slow)]
)
def test_a_program_that_blocks_numba_is_taken_over(cache_without, tmp_path, missing):
    (tmp_path / "program.py").write_text(PLAIN_MPI4PY)
    command = ("-m", "hpccoll", "run", "--report", tmp_path / "program.py")
    job = launch.mpiexec(2, *command, env=cache_without(*missing))
    assert job.status == 0, job
    assert re.search(r"Allreduce +172 .* hpccoll\n", job.stderr), job


@pytest.mark.slow
def test_the_report_says_when_one_rank_cannot_compile(tmp_path):
    prelude = f"""
import os, sys
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    os.environ["HPCCOLL_CACHE_DIR"], sys.executable = {str(tmp_path / "empty")!r}, "/bin/false"
"""
    (tmp_path / "program.py").write_text(prelude + PLAIN_MPI4PY)
    job = launch.mpiexec(2, "-m", "hpccoll", "run", "--report", tmp_path / "program.py")
    assert job.status == 0, job
    assert re.search("Allreduce +172 .* MPI: the engine is not in", job.stderr), job


def reduce_with_numba_blocked():
    sys.modules["numba"] = None
    world = hpccoll.init()
    assert world.all_reduce(np.full(3, 3, "u1"), "prod").tolist() == [9, 9, 9]
    with pytest.raises(ImportError, match="blocked `import numba`"):
        world.all_reduce(1.0, hpccoll.reduction(math.hypot))
    with pytest.raises(ChildProcessError):  # the compiler is none of the program's children
        os.wait()


def test_the_plain_calls_need_no_numba_in_the_program(cache_without):
    assert_clean(run_function(2, reduce_with_numba_blocked, env=cache_without("prod_uint8*")), 2)


def slow_build(seconds):
    time.sleep(seconds)
    return b"code"


def wait_for_slow_compilations():
    world = hpccoll.init()

    def fetch(name):
        store.fetch(name, lambda: compile_client.run(f"{__name__}:slow_build", 2.1))

    world.barrier()
    started, busy = time.monotonic(), time.thread_time()
    fetch("for all ranks")
    if world.rank == 0:
        fetch("for one rank")
    world.barrier()
    assert time.thread_time() - busy < (time.monotonic() - started) / 3


def test_a_slow_compilation_is_announced_once_and_the_other_ranks_sleep(cache_without):
    job = run_function(3, wait_for_slow_compilations, env=cache_without())
    assert_clean(job, 3)
    assert job.slow_compilations == 1


@pytest.mark.slow
def test_a_cache_that_others_can_write_to_is_reported_once(cache_without, tmp_path):
    env = cache_without()
    (tmp_path / "cache").chmod(0o777)
    job = run_function(2, use_the_world, env=env)
    assert_finished(job, 2)
    [line] = job.stderr.splitlines()
    assert f"other users can write to {tmp_path / 'cache'}" in line
    assert store.DIRECTORY_VARIABLE in line
