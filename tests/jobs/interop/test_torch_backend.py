"""torch.distributed's calls, groups, futures and errors on `hpccoll.torch`."""

import gc
import os
import sys
import threading
import time
import weakref
from datetime import timedelta

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

import hpccoll.torch  # noqa: E402
from support import launch  # noqa: E402
from support.jobs import assert_finished, in_job, run_function  # noqa: E402
from support.torch_calls import assert_equal, check_every_call  # noqa: E402

BRIEF = timedelta(seconds=1)
AMPLE_SECONDS = 60


def start(**options):
    hpccoll.torch.init_process_group(**options)
    return dist.get_rank()


@in_job(3)
def test_every_call_gives_what_one_process_computes():
    rank = start()
    check_every_call(None)
    for members in ([2, 0], [1]):
        group = dist.new_group(members, sort_ranks=False)
        if rank in members:
            assert hpccoll.torch.group_of(group).all_gather_object(rank) == members
            check_every_call(group, [torch.float32])
    with torch.inference_mode():
        check_every_call(None, [torch.float16])


@in_job(2)
def test_groups_come_and_go_and_the_store_is_shared():
    world = hpccoll.init(hpccoll.CollectiveConfig(timeout=77))
    for generation in range(3):
        rank = start()
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        assert [int(os.environ[name]) for name in names] == [world.rank, 2, world.rank, 2]
        assert dist.get_backend() == "hpccoll"
        assert hpccoll.torch.group_of().config.timeout == 77

        store = dist.distributed_c10d._get_default_store()
        assert not store.check([f"key {rank}"])
        store.set(f"key {rank}", str(generation))
        assert store.get(f"key {1 - rank}") == str(generation).encode()
        assert sorted(world.all_gather_object(store.add("count", 1))) == [1, 2]
        assert len(set(world.all_gather_object(store.compare_set("first", "", str(rank))))) == 1
        with pytest.raises(dist.DistStoreError, match=r"for a rank to set .*never"):
            store.wait(["never"], timedelta(seconds=0.05))

        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        gloo, slow = dist.new_group(backend="gloo"), dist.new_group(timeout=timedelta(hours=1))
        assert hpccoll.torch.group_of(slow).config.timeout == 3600
        for group, total in [(mesh["dp"].get_group(), 3), (mesh["tp"].get_group(), rank + 1)]:
            x = torch.tensor(rank + 1)
            dist.all_reduce(x, group=group)
            assert x == total
        dist.barrier(gloo)
        with pytest.raises(TypeError, match="not one of gloo"):
            hpccoll.torch.group_of(gloo)

        if rank == 0:  # as with Gloo, it waits for nobody
            dist.destroy_process_group(slow)
        dist.barrier()
        behind = hpccoll.torch.group_of()
        dist.destroy_process_group()
        with pytest.raises(ValueError, match="closed"):
            behind.barrier()


@in_job(2)
def test_futures_complete_by_themselves_and_free_their_tensors():
    rank = start()
    for length in (1, 1 << 20):
        x, outs = torch.ones(length), [torch.zeros(1), torch.zeros(1)]
        if rank == 1:
            dist.recv(torch.zeros(1), 0)  # so rank 0's calls cannot end at once
        works = [
            dist.all_reduce(x, async_op=True),
            dist.all_gather(outs, torch.ones(1), None, True),
        ]
        if rank == 0:
            assert not works[0].is_completed()
            with pytest.raises(hpccoll.CollectiveTimeout, match=r"after 0\.01 s"):
                works[0].wait(timedelta(milliseconds=10))
        has_ended = threading.Event()
        doubled = works[0].get_future().then(lambda done: done.value()[0] * 2)
        works[1].get_future().add_done_callback(lambda _, event=has_ended: event.set())
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        assert has_ended.wait(AMPLE_SECONDS)
        assert_equal(doubled.wait(), torch.full((length,), 4.0))
        assert_equal(outs, [torch.ones(1)] * 2)

    gc.disable()
    x = torch.ones(1 << 20)
    dist.all_reduce(x, async_op=True).get_future().wait()
    dist.barrier()
    alive = weakref.ref(x)
    del x
    assert alive() is None


@in_job(2)
def test_collectives_of_callbacks_keep_their_order_whenever_the_callbacks_run():
    rank = start()

    def reduce_again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    for step in range(12):
        futures = []
        for value in (1.0, 10.0, 100.0):
            time.sleep(0.03 if step % 3 == rank else 0)
            work = dist.all_reduce(torch.tensor([value]), async_op=True)
            futures.append(work.get_future().then(reduce_again))
        assert [future.wait().item() for future in futures] == [4, 40, 400]


@in_job(2)
def test_what_it_cannot_do_is_refused_and_the_group_goes_on():
    rank = start()
    x, sparse = torch.ones(2), torch.eye(2).to_sparse()
    refusals = [
        (TypeError, "sparse", lambda: dist.all_reduce(sparse)),
        (TypeError, "sparse", lambda: dist.all_gather([sparse, sparse], sparse)),
        (TypeError, "sparse", lambda: dist.reduce_scatter_single(x, sparse)),
        (NotImplementedError, "any rank", lambda: dist.recv(x)),
        (ValueError, "tag must be", lambda: dist.send(x, 1 - rank, tag=32767)),
        (ValueError, "1 tensors for 2 ranks", lambda: dist.all_gather([x], x)),
        (ValueError, "has 2 elements", lambda: dist.all_gather([x, x], torch.ones(3))),
        (ValueError, "equally", lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3))),
        (ValueError, "out", lambda: dist.all_gather_single(torch.ones(3), x)),
        (ValueError, "not 3", lambda: dist.reduce_scatter_single(x, torch.ones(3))),
        (ValueError, "one tensor", lambda: dist.group.WORLD.allreduce([x, x])),
        (TypeError, "torch's options", lambda: dist.group.WORLD.broadcast(x, 0)),
        (NotImplementedError, "timeout", lambda: dist.group.WORLD.set_timeout(BRIEF)),
        (ValueError, "not 'nccl'", lambda: start(backend="nccl")),
        (ValueError, "twice", start),
    ]
    for error, words, call in refusals:
        with pytest.raises(error, match=words):
            call()
    dist.all_reduce(x)
    assert_equal(x, torch.full((2,), 2.0))


@in_job(2, check=assert_finished)
def test_a_mismatch_is_diagnosed_and_torch_can_start_again():
    rank = start()
    with pytest.raises(hpccoll.MismatchError, match=r"\[0, 1\] on rank 0, \[1, 0\] on rank 1"):
        dist.new_group([rank, 1 - rank], sort_ranks=False)
    with pytest.raises(hpccoll.MismatchError, match="all_reduce"):
        dist.all_reduce(
            torch.ones(2 + rank), group=dist.new_group(), async_op=True
        ).get_future().wait()
    with pytest.raises(hpccoll.MismatchError, match=r"(?s)float32.*int32|int32.*float32"):
        dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))
    dist.destroy_process_group()
    start()
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x == 2


@in_job(2, check=assert_finished)
def test_an_absent_rank_is_named_however_it_is_waited_for():
    rank = start()
    world = hpccoll.init()
    blocking, in_future, in_backward = (dist.new_group(timeout=BRIEF) for _ in range(3))
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(2, 2), process_group=in_backward, init_sync=False
    )
    if rank == 0:
        with pytest.raises(hpccoll.CollectiveTimeout) as raised:
            dist.all_reduce(torch.ones(1), group=blocking)
        assert raised.value.missing_ranks == [1]
        future = dist.all_reduce(torch.ones(1), group=in_future, async_op=True).get_future()
        with pytest.raises(RuntimeError, match=r"CollectiveTimeout.*rank 1"):
            future.then(lambda done: done.value()).wait()  # this wait is torch's own
        with pytest.raises(hpccoll.CollectiveTimeout, match="rank 1"):
            model(torch.ones(2)).sum().backward()
    world.barrier()

    dist.destroy_process_group()
    start(timeout=BRIEF)
    if rank == 0:
        with pytest.raises(hpccoll.CollectiveTimeout, match="rank 1"):
            dist.new_group()
    world.barrier()


def crash_on_rank_1():
    rank = start()
    try:
        assert rank == 0, "the cause"
        dist.barrier()
    finally:
        dist.destroy_process_group()


def test_one_ranks_exception_ends_the_job_and_is_shown():
    job = run_function(2, crash_on_rank_1)
    assert job.status != 0, job
    assert "[rank1]: AssertionError: the cause" in job.stderr, job


def test_importing_starts_nothing_and_another_release_of_torch_is_refused():
    program = """if True:
        import sys, pytest, torch
        release, torch.__version__ = torch.__version__, "2.4.1"
        with pytest.raises(ImportError, match=r"serves torch 2.13.x, and this is torch 2.4.1"):
            import hpccoll.torch
        torch.__version__ = release
        import hpccoll.torch
        assert "hpccoll" in torch.distributed.Backend.backend_list
        assert not {"mpi4py.MPI", "numba"} & set(sys.modules)
        with pytest.raises(hpccoll.LaunchError, match="rank 1 of 2 to torch, but rank 0 of 1"):
            hpccoll.torch.init_process_group(rank=1, world_size=2)
    """
    job = launch.run([sys.executable, "-c", program])
    assert (job.status, job.stderr) == (0, ""), job
