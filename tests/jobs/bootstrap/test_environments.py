"""Machines that deny something, and messages beyond what MPI can count."""

import ctypes
import errno
import json
import platform
import struct
import tempfile

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, ProcessGroup
from support import limits
from support.calls import BASIC_COLLECTIVES, Call, assert_equal, check, contribution, use_the_world
from support.jobs import assert_clean, in_job, run_function

PROCESS_VM_READV = {"x86_64": 310, "aarch64": 270}.get(platform.machine())


def check_large_calls(group):
    for collective in BASIC_COLLECTIVES:
        check(group, Call(collective, limits.MANY_SEGMENTS_BYTES // 4))


def check_large_exchanges(group):
    shape = (group.size, limits.MANY_SEGMENTS_BYTES // 4)
    everyones = np.stack([contribution(rank, shape, "float32") for rank in range(group.size)])
    own = everyones[group.rank]
    for _ in range(2):
        assert_equal(group.all_gather(own), np.concatenate(everyones))
        assert_equal(group.all_to_all(own), everyones[:, group.rank])


def tuned_for_single_copy(world):
    from hpccoll.bootstrap.launchers import library_name

    setting = {"mpi": library_name(), "node_sizes": [world.size], "shared_memory": True}
    rules = {name: [{"single_copy": True}] for name in ("all_gather", "all_to_all")}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"format_version": 1, **setting, "rules": rules}, file)
        file.flush()
        path = world.broadcast_object(file.name)
        return ProcessGroup(world.comm, CollectiveConfig(tuning_file=path))


def links_of(group):
    return str(group.explain("barrier"))


def deny_own_system_call(number):
    """Make it fail in this process, as a container's seccomp profile does."""
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    fail, allow = 0x0005_0000 | errno.EPERM, 0x7FFF_0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(answer, 0, 0, fail), (answer, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(filter_mode), program) == 0


@pytest.mark.skipif(PROCESS_VM_READV is None, reason="the system call's number is not known")
@in_job(2)
def test_all_do_without_single_copy_when_one_rank_is_denied_it():
    world = hpccoll.init()
    with tuned_for_single_copy(world) as group:
        check_large_exchanges(group)
    if world.rank == 1:
        deny_own_system_call(PROCESS_VM_READV)
    with tuned_for_single_copy(world) as group:
        assert "shared memory" in links_of(group)
        assert "single copy" not in links_of(group)
        check_large_exchanges(group)


@pytest.mark.slow
def test_eight_ranks_share_a_cold_compile_cache(tmp_path):
    job = run_function(8, use_the_world, env={"HPCCOLL_CACHE_DIR": str(tmp_path)})
    assert_clean(job, 8)
    assert {path.suffix for path in tmp_path.iterdir()} == {".o"}


@pytest.mark.slow
def test_the_compile_cache_may_be_unwritable(tmp_path):
    obstacle = tmp_path / "file"  # unlike permissions, this stops root too
    obstacle.touch()
    job = run_function(2, use_the_world, env={"HPCCOLL_CACHE_DIR": str(obstacle / "cache")})
    assert_clean(job, 2)


@pytest.mark.slow
@in_job(2, timeout=300)
def test_a_message_of_more_than_2_gib():
    world = hpccoll.init()
    x = np.empty(2**31 + 8, np.uint8)
    body, tail = x[:-8], x[-8:]
    for shared_memory in (True, False):
        with ProcessGroup(world.comm, CollectiveConfig(shared_memory=shared_memory)) as group:
            body[...], tail[...] = group.rank + 1, 10
            group.all_reduce(x)
            group.reduce(x, root=1)
            group.broadcast(x, root=1)
            assert (body.min(), body.max(), tail.tolist()) == (6, 6, [40] * 8)
