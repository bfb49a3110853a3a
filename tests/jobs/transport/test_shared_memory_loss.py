"""A node that cannot have shared memory says why, once, and its results stay right."""

import ctypes
import mmap
import os
import platform
import resource
import socket
import sys

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, ProcessGroup
from hpccoll.cli import main
from jobs.bootstrap.test_environments import check_large_calls, deny_own_system_call, links_of
from jobs.cli.test_doctor import said
from support import launch, memory
from support.jobs import assert_finished, in_job, run_function
from support.two_nodes import BLOCK

pytestmark = pytest.mark.waits

MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}.get(platform.machine())
CLONE_NEWNS = 0x20000
NOBODY = 65534
NOTICE = "shared memory is unavailable"
# Otherwise MPI's own shared memory fails between namespaces, before hpccoll has started.
MPI_BETWEEN_NAMESPACES = {
    "UCX_TLS": "sysv,self",
    "MPIR_CVAR_CH4_CMA_ENABLE": "0",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "PMIX_MCA_gds": "hash",
}


def notices(job):
    return [line for line in job.stderr.splitlines() if NOTICE in line]


def assert_one_notice(job, ranks, *words):
    assert_finished(job, ranks)
    assert job.status == 0, job
    assert len(notices(job)) == 1, job
    for word in (socket.gethostname(), *words):
        assert word in notices(job)[0], job


def require(*command):
    if launch.run([*command, "true"]).status != 0:
        pytest.skip(f"{' '.join(command)} is not allowed here")


@in_job(2)
def test_python_needs_no_memfd_create_of_its_own():
    vars(os).pop("memfd_create", None)  # conda's builds have none
    world = hpccoll.init()
    assert "shared memory" in links_of(world)
    assert memory.is_shared(world.empty(2**20, "float32"))


def refuse_memfd():
    deny_own_system_call(MEMFD_CREATE)


def limit_file_sizes():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def limit_open_files():
    lowest_free = os.dup(0)
    os.close(lowest_free)
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, hard))


def limit_address_space():
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * mmap.PAGESIZE
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + 8 * 2**20, hard))


def hide_proc():
    libc = ctypes.CDLL(None)
    recursively_private = ctypes.c_ulong(0x4000 | 0x40000)
    assert libc.unshare(CLONE_NEWNS) == 0
    assert libc.mount(None, b"/", None, recursively_private, None) == 0
    assert libc.mount(b"none", b"/proc", b"tmpfs", ctypes.c_ulong(0), None) == 0


def become_another_user():
    os.seteuid(NOBODY)


def make_groups_after(fault, culprit):
    world = hpccoll.init()
    world.all_reduce(np.ones(1))  # loads the kernel while it can
    limits = {
        kind: resource.getrlimit(kind) for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_AS)
    }
    user = os.geteuid()
    if world.rank == culprit:
        globals()[fault]()
    groups = [ProcessGroup(world.comm), world.split(0, key=-world.rank), world.split(0)]
    os.seteuid(user)
    for kind, limit in limits.items():
        resource.setrlimit(kind, limit)
    assert "shared memory" not in links_of(groups[0])
    for group in groups:
        assert (group.all_reduce(np.ones(100_000)) == world.size).all()


@pytest.mark.parametrize(
    ("fault", "culprit", "cause", "remedy"),
    [
        ("refuse_memfd", 0, "memfd_create failed", "seccomp"),
        ("limit_file_sizes", 1, "limit on file sizes", "ulimit -f"),
        ("limit_open_files", 1, "too many open files", "ulimit -n"),
        ("limit_address_space", 1, "cannot reserve and map", "ulimit -v"),
        ("hide_proc", 1, "/proc does not show", "Mount /proc"),
        ("become_another_user", 1, "may not open each other's files", "one user"),
    ],
)
def test_the_cause_and_remedy_are_given_once(fault, culprit, cause, remedy):
    if fault == "refuse_memfd" and MEMFD_CREATE is None:
        pytest.skip("the system call's number is not known")
    if fault in ("hide_proc", "become_another_user"):
        require("unshare", "--mount")
    assert_one_notice(run_function(2, make_groups_after, fault, culprit), 2, cause, remedy)


def under(*wrapper, program):
    """Run `program` with each rank under a command of its own."""
    require(*wrapper)
    enter = f"import os, sys; os.execvp('{wrapper[0]}', [*{wrapper}, sys.executable, *{program}])"
    return launch.mpiexec(2, "-c", enter, env=MPI_BETWEEN_NAMESPACES)


@pytest.mark.parametrize("options", [("--pid", "--fork", "--mount-proc"), ("--map-root-user",)])
def test_a_namespace_for_each_rank_is_named(options):
    program = "import hpccoll; w = hpccoll.init(); w.split(0); assert w.all_reduce(1.0) == 2"
    job = under("unshare", *options, program=["-c", program])
    assert job.status == 0, job
    assert len(notices(job)) == 1, job
    assert "different PID or user namespaces. Run a node's ranks in one" in notices(job)[0], job


def doctor_after(fault):
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        globals()[fault]()
    sys.exit(main(["doctor"]))


@pytest.mark.skipif(MEMFD_CREATE is None, reason="the system call's number is not known")
def test_the_doctor_gives_the_same_cause_in_its_report_alone():
    job = run_function(2, doctor_after, "refuse_memfd")
    assert "memfd_create failed" in said(job, "warn", "shared memory"), job
    assert (job.status, notices(job)) == (0, []), job


def cut_into_nodes_and_fail():
    world = hpccoll.init()
    if world.rank % 2:
        limit_file_sizes()
    with ProcessGroup(world.comm, CollectiveConfig(num_devices=2)) as group:
        assert "shared memory" not in links_of(group)
        check_large_calls(group)
    x = world.empty(2**20, "float32")
    x[...] = 1
    assert not memory.is_shared(x)
    assert (world.all_reduce(x) == world.size).all()


def test_all_fall_back_together_and_a_host_of_two_declared_nodes_speaks_once():
    assert_one_notice(run_function(4, cut_into_nodes_and_fail), 4, "ulimit -f")


def fail_on_the_last_node():
    world = hpccoll.init()
    if world.rank == world.size - 1:
        limit_file_sizes()
    for _ in range(2):
        assert world.split(0).all_reduce(1.0) == world.size


def test_only_the_node_at_fault_speaks(rig):
    with rig.placing(BLOCK):
        job = run_function(BLOCK.ranks, fail_on_the_last_node)
    assert_finished(job, BLOCK.ranks)
    assert len(notices(job)) == 1, job
    assert f" on {rig.nodes[-1].name}," in notices(job)[0], job


def allocate_without_shared_memory():
    world = hpccoll.init()
    limit_file_sizes()
    assert not any(memory.is_shared(world.empty(2**20, "float32")) for _ in range(2))


def test_empty_says_so_too():
    assert_one_notice(run_function(2, allocate_without_shared_memory), 2, "ulimit -f")


@in_job(2, env={"HPCCOLL_SHARED_MEMORY": "off"})
def test_nothing_is_said_to_one_who_turned_it_off():
    world = hpccoll.init()
    limit_file_sizes()
    assert "shared memory" not in links_of(world.split(0))
    assert not memory.is_shared(world.empty(2**20, "float32"))
