"""Arrays that are not simply their memory, that share it, or that lose it."""

import random

import numba
import numpy as np
import pytest

import hpccoll

pytestmark = pytest.mark.mpi


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def calls_with(world, bad, good):
    """Every way to pass `bad`, beside arrays like `good`."""
    rank, size = world.rank, world.size
    mesh = hpccoll.Mesh(world, {"x": -1})
    return [
        lambda: world.all_reduce(bad),
        lambda: world.all_reduce(bad, async_op=True),
        lambda: world.all_reduce(good, out=bad),
        lambda: world.reduce(bad),
        lambda: world.broadcast(bad),
        lambda: world.scan(bad),
        lambda: world.all_gather(bad),
        lambda: world.gather(bad),
        lambda: world.scatter(bad, root=rank),
        lambda: world.reduce_scatter(bad),
        lambda: world.all_to_all(bad),
        lambda: world.all_reduce_many([good, bad]),
        lambda: world.exact_sum(bad),
        lambda: world.exact_dot(good, bad),
        lambda: world.plan("all_reduce", bad),
        lambda: world.explain("all_reduce", bad),
        lambda: world.send(bad, (rank + 1) % size),
        lambda: world.send(bad, (rank + 1) % size, async_op=True),
        lambda: world.recv(bad, (rank - 1) % size),
        lambda: mesh.halo(bad),
    ]


def assert_refused_everywhere(world, bad, good, words):
    world.all_reduce(good)  # so that the compiled entry knows calls like these
    for call in calls_with(world, bad, good):
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    assert world.all_reduce(1) == world.size


def test_a_masked_array_is_refused(world):
    assert_refused_everywhere(world, np.ma.masked_equal([1.0, -9.0] * 4, -9.0), np.ones(8), "mask")


def test_tensors_that_are_not_their_memory_are_refused(world, torch):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    freed, complexes = torch.ones(8), torch.ones(8, dtype=torch.complex64)
    freed.untyped_storage().resize_(0)
    for bad, words in [
        (torch.Tensor._make_wrapper_subclass(Wrapper, (8,)), "Wrapper"),
        (torch.ones(8).to_sparse(), "sparse"),
        (torch.ones(8, device="meta"), "meta"),
        (complexes.conj(), "conjugated"),
        (complexes.conj().imag, "negated"),
        (freed, "freed"),
        (torch._efficientzerotensor(8), "zero tensor"),
    ]:
        assert_refused_everywhere(world, bad, torch.ones(8), words)
    with pytest.raises(TypeError, match=r"torch\.func"):
        torch.vmap(world.all_reduce)(torch.ones(2, 8))


@pytest.mark.parametrize("length", [8, 400_000])
def test_memory_that_is_listed_twice_is_reduced_once(world, length):
    x, other = np.ones((2, length)), np.ones(3)
    column = np.ones((length, 2))[:, 0]
    listings = [
        [x, x],
        [x, other, x[:]],
        [x.T, x.reshape(-1)],
        [x[::-1], x],
        [column, column[::-1]],
    ]
    for arrays in listings:
        for call in (
            lambda arrays=arrays: world.all_reduce_many(arrays),
            lambda arrays=arrays: world.all_reduce_many(arrays, async_op=True).wait(),
            world.plan("all_reduce_many", arrays).run,
        ):
            x[...] = other[...] = column[...] = 1
            call()
            assert all((array == world.size).all() for array in arrays)


def test_views_are_reduced_once_or_refused_by_how_they_overlap(world):
    draw = random.Random(0)
    for _ in range(150):
        memory, indices = np.ones(12), np.arange(12)
        cuts = [
            slice(draw.randrange(4), draw.choice((4, 8, 12)), draw.choice((1, 2, 4))) for _ in "ab"
        ]
        a, b = (set(indices[cut].tolist()) for cut in cuts)
        arrays = [memory[cut] for cut in cuts]
        if a == b or a.isdisjoint(b):
            world.all_reduce_many(arrays)
            assert memory.tolist() == [world.size if i in a | b else 1 for i in range(12)]
        else:
            with pytest.raises(ValueError, match=r"arrays\[0\] and arrays\[1\] overlap"):
                world.all_reduce_many(arrays)
            assert (memory == 1).all()


def plans_on(world, x):
    mesh = hpccoll.Mesh(world, {"x": -1})
    return [
        world.plan("all_reduce", x),
        world.plan("all_gather", x),
        world.plan("all_reduce_many", [x]),
        mesh.halo(x, periodic=True),
    ]


@numba.njit
def run_compiled(plan):
    plan.run()


STARTS = (lambda plan: plan.run(), lambda plan: plan.start().wait(), run_compiled)


def assert_all_refuse(world, plans):
    for plan in plans:
        for start in STARTS:
            with pytest.raises(ValueError, match=r"make a new plan|has been freed"):
                start(plan)
    assert world.all_reduce(1) == world.size


def warmed(plans):
    for plan in plans:
        for _ in range(2):
            plan.run()
            run_compiled(plan)
    return plans


def test_plans_follow_or_refuse_an_array_that_has_been_resized(world):
    x = np.ones(16)
    all_reduce, all_gather, many, halo = warmed(plans_on(world, x))
    x.resize(100_000, refcheck=False)
    assert_all_refuse(world, [all_gather, halo])
    for plan in (all_reduce, many):
        x[:] = 1
        plan.run()
        assert x.tolist() == [world.size] * 100_000


def test_plans_do_not_write_an_array_that_has_become_read_only(world):
    x = np.ones(16)
    all_reduce, _, *others = warmed(plans_on(world, x))
    x.flags.writeable = False
    assert_all_refuse(world, [all_reduce, *others])
    x.flags.writeable = True
    x[:] = 1
    assert (all_reduce.run() == world.size).all()


@pytest.mark.parametrize("change", ["data", "storage", "dtype", "shape"])
def test_plans_follow_or_refuse_a_tensor_that_has_changed(world, torch, change):
    x = torch.nn.Parameter(torch.ones(16), requires_grad=False)
    plans = warmed(plans_on(world, x))
    match change:
        case "data":
            x.data = torch.ones(16)
        case "storage":
            x.untyped_storage().resize_(0)  # as FSDP2 does, which no plan may prevent
        case "dtype":
            x.data = x.data.view(torch.int32)
        case "shape":
            x.resize_(8)
    if change == "storage":
        assert_all_refuse(world, plans)
        return
    all_reduce, all_gather, many, halo = plans
    assert_all_refuse(world, [halo] if change == "data" else [all_gather, halo])
    for plan in (all_reduce, many):
        x.fill_(1)
        plan.run()
        assert x.tolist() == [world.size] * len(x)


def test_autograd_sees_every_write_and_no_other_use(world, torch):
    x, other = torch.ones(8 * world.size), torch.ones(8 * world.size)
    rank, size = world.rank, world.size
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    all_reduce, all_gather, many, halo = plans_on(world, x)
    calls = [
        (lambda: world.all_reduce(x), True),
        (lambda: world.all_reduce(x, async_op=True).wait(), True),
        (lambda: world.all_reduce(other, out=x), True),
        (lambda: world.all_reduce(x, out=other), False),
        (lambda: world.broadcast(x), rank != 0),
        (lambda: world.reduce(x), rank == 0),
        (lambda: world.scan(x, exclusive=True), True),
        (lambda: world.all_gather(other[:8], out=x), True),
        (lambda: world.all_to_all(other, out=x), True),
        (lambda: world.all_reduce_many([other, x]), True),
        (lambda: world.sendrecv(other, ahead, x, behind), True),
        (lambda: world.sendrecv(x, ahead, other, behind), False),
        (all_reduce.run, True),
        (all_gather.run, False),
        (many.run, True),
        (halo.run, True),
        (lambda: halo.start().wait(), True),
    ]
    for call, is_written in calls * 2:
        loss = (torch.ones_like(x, requires_grad=True) * x).sum()
        call()
        if is_written and size > 1:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        elif not is_written:
            loss.backward()


def test_a_tensor_that_moves_under_a_started_call_is_reported(world, torch):
    if world.size == 1:
        pytest.skip("a lone rank's call is over at once")
    x = torch.ones(8)
    if world.rank == 0:
        work = world.all_reduce(x, async_op=True)
        x.data = torch.zeros(8)
    world.comm.Barrier()
    if world.rank == 0:
        with pytest.raises(ValueError, match="freed or replaced"):
            work.wait()
    else:
        assert world.all_reduce(x)[0] == world.size
    assert world.all_reduce(1) == world.size


@pytest.mark.parametrize("change", ["replaced", "freed"])
def test_a_warm_call_touches_no_memory_that_its_tensor_has_lost(new_group, world, torch, change):
    if world.size == 1:
        pytest.skip("the call must have a peer to wait for")
    group, length = new_group(), 1_000_000
    for _ in range(3):
        group.all_reduce(torch.ones(length))
    x, is_culprit = torch.ones(length), world.rank == 0
    if is_culprit:
        work = group.all_reduce(x, async_op=True)
        if change == "freed":
            x.untyped_storage().resize_(0)
        else:
            x.data = torch.ones(length)
        bystanders = [torch.full((length,), 7.0) for _ in range(4)]
        world.barrier()
        with pytest.raises(ValueError, match="storage was freed"):
            work.wait()
        assert all((each == 7).all() for each in bystanders)
        return
    world.barrier()
    if change == "freed":
        with pytest.raises(hpccoll.GroupBrokenError, match="storage was freed"):
            group.all_reduce(x)
    else:
        assert (group.all_reduce(x) == world.size).all()
