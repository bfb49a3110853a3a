"""Libraries that define MPI's functions too: profilers, and another program's MPI."""

import ctypes
import os
import shutil
from functools import partial

import numpy as np
import pytest

import hpccoll
from support import launch
from support.jobs import assert_clean, run_function
from support.two_nodes import Placement

pytestmark = pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")

FUNCTIONS = ("MPI_Isend", "MPI_Irecv", "MPI_Test")
OVER_MPI = {"HPCCOLL_SHARED_MEMORY": "off"}
# Every argument of these functions fits a word, in any MPI, so no header is needed.
PROFILER = """
typedef long word;
#define COUNT(name) \\
    long calls_of_##name; \\
    int P##name(word, word, word, word, word, word, word); \\
    int name(word a, word b, word c, word d, word e, word f, word g) { \\
        calls_of_##name++; \\
        return P##name(a, b, c, d, e, f, g); \\
    }
COUNT(MPI_Isend) COUNT(MPI_Irecv) COUNT(MPI_Test)
int MPIX_Query_cuda_support(void) { return 1; }
"""
STUBS = """
#include <stdlib.h>
int MPI_Isend(void) { abort(); }
int MPI_Irecv(void) { abort(); }
int MPI_Test(void) { abort(); }
int MPIX_Query_cuda_support(void) { abort(); }
"""
FEW_TAGS = """
int PMPI_Comm_get_attr(long, int, int **, int *);
int MPI_Comm_get_attr(long comm, int key, int **value, int *found) {
    static int bound = BOUND;
    int status = PMPI_Comm_get_attr(comm, key, value, found);
    if (key == TAG_UB) *value = &bound;
    return status;
}
"""


@pytest.fixture(scope="module")
def mpi():
    """The path of the MPI library, and its key for MPI_TAG_UB."""
    program = (
        "from mpi4py import MPI; from hpccoll.cli.doctor.examination import _library_path; "
        "print(_library_path(), MPI.TAG_UB, sep='\\n')"
    )
    return launch.mpiexec(1, "-c", program).stdout.splitlines()


def build(folder, source, *flags):
    (folder / "library.c").write_text(source)
    library = folder / "library.so"
    job = launch.run(["cc", "-shared", "-fPIC", "-o", library, folder / "library.c", *flags])
    assert job.status == 0, job
    return str(library)


def linked_to(library):
    return library, f"-Wl,-rpath,{os.path.dirname(library)}"


def count_calls(preloaded):
    from hpccoll.transport.mpi import library

    world = hpccoll.init()
    profiler = ctypes.CDLL(preloaded)
    counters = [ctypes.c_long.in_dll(profiler, f"calls_of_{name}") for name in FUNCTIONS]
    x, peer = np.ones(100_000), 1 - world.rank
    for call in (lambda: world.all_reduce(x), lambda: world.sendrecv(x, peer, None, peer)):
        for counter in counters:
            counter.value = 0
        assert (call() == 2).all()
        assert all(counter.value > 0 for counter in counters)
    query = ctypes.cast(profiler.MPIX_Query_cuda_support, ctypes.c_void_p)
    assert library.address_of("MPIX_Query_cuda_support") == query.value


def test_a_preloaded_profiler_sees_our_calls(tmp_path, mpi):
    profiler = build(tmp_path, PROFILER, *linked_to(mpi[0]))
    job = run_function(2, count_calls, profiler, env=OVER_MPI | {"LD_PRELOAD": profiler})
    assert_clean(job, 2)


def count_messages_between_nodes(preloaded):
    world = hpccoll.init()
    sends = ctypes.c_long.in_dll(ctypes.CDLL(preloaded), "calls_of_MPI_Isend")
    x, ones = np.arange(world.size) + world.size * world.rank, [1] * world.size
    transposed = np.arange(world.size) * world.size + world.rank

    def sent_by(call):
        """A rank that waits for long asks its peers why, so take the fewest of several calls."""
        counts = []
        for _ in range(5):
            sends.value = 0
            result = call()
            counts.append(world.comm.allreduce(sends.value))
        return result, min(counts)

    for algorithm, messages in ((None, 2), ("direct", 2 * 3 * 3)):
        result, count = sent_by(partial(world.all_to_all, x, recv_counts=ones, algorithm=algorithm))
        assert (result.tolist(), count) == (transposed.tolist(), messages)
    assert sent_by(lambda: world.gather(x, root=1))[1] == 1
    assert sent_by(world.plan("scatter", x, root=4).run) == (4 * world.size + world.rank, 1)


def test_short_blocks_cross_in_one_message_between_two_nodes(tmp_path, mpi, rig):
    profiler = build(tmp_path, PROFILER, *linked_to(mpi[0]))
    with rig.placing(Placement("three on each", (3, 3))):
        job = run_function(6, count_messages_between_nodes, profiler, env={"LD_PRELOAD": profiler})
    assert_clean(job, 6)


def load_after_mpi4py(stubs):
    import mpi4py.MPI  # noqa: F401

    ctypes.CDLL(stubs, ctypes.RTLD_GLOBAL)
    assert (hpccoll.init().all_reduce(np.ones(100_000)) == 2).all()


def test_an_mpi_that_mpi4py_is_not_bound_to_is_not_called(tmp_path):
    assert_clean(run_function(2, load_after_mpi4py, build(tmp_path, STUBS), env=OVER_MPI), 2)


def start_with_few_tags():
    with pytest.raises(hpccoll.LaunchError, match=r"end at 32895 \(MPI_TAG_UB\).* needs 32896"):
        hpccoll.init()


def test_an_mpi_with_too_few_tags_is_refused(tmp_path, mpi):
    library, key = mpi
    shim = build(tmp_path, FEW_TAGS, "-DBOUND=32895", f"-DTAG_UB={key}", *linked_to(library))
    assert_clean(run_function(2, start_with_few_tags, env={"LD_PRELOAD": shim}), 2)
