"""The parts of torch that reach a backend in ways of their own, against Gloo or one process."""

import os
import threading

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
import torch.distributed._functional_collectives as functional  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.distributed.device_mesh import DeviceMesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

import hpccoll.torch  # noqa: E402
from hpccoll.parallel import clip_grad_norm_  # noqa: E402
from support.jobs import assert_finished, in_job, run_function  # noqa: E402

WIDTH = 64
SMALL_BUCKET_MIB = 0.01  # less than a layer
AMPLE_SECONDS = 60


def new_model():
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
    return nn.Sequential(layers[0], nn.BatchNorm1d(WIDTH), layers[1], nn.Tanh(), layers[2])


def batch(step):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return torch.randn(8, WIDTH, generator=generator)


def train(model, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def assert_as_on_gloo(*programs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    hpccoll.torch.init_process_group()
    gloo = dist.new_group(backend="gloo")
    for program in programs:
        torch.testing.assert_close(program(dist.group.WORLD), program(gloo))
    dist.destroy_process_group()


def ddp(group, **options):
    return DistributedDataParallel(new_model(), process_group=group, **options)


def with_python_hook(group):
    model = ddp(group, bucket_cap_mb=SMALL_BUCKET_MIB, gradient_as_bucket_view=True)
    model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    return train(model)


def with_power_sgd(group):
    model = ddp(group)
    state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def with_uneven_inputs(group):
    model = ddp(group)
    with model.join():
        return train(model, steps=2 + dist.get_rank())


def sharded(group):
    model = fully_shard(new_model(), mesh=DeviceMesh.from_group(group, "cpu"))
    return [parameter.full_tensor() for parameter in train(model)]


def functional_collectives(group):
    x = batch(0)
    pending = [
        functional.all_reduce(x, "avg", group),
        functional.all_gather_single(x, 1, group),
        functional.reduce_scatter_single(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        functional.broadcast(x, 1, group),
        *functional.all_reduce_coalesced([x, x[0]], "max", group),
    ]
    return list(map(functional.wait_tensor, pending))


def compiled(group):
    def doubled_sum(x):
        y = x * 2
        dist.all_reduce(y, group=group, async_op=True).wait()
        return functional.all_reduce(y, "max", group) + 1

    function = torch.compile(doubled_sum, backend="aot_eager")
    return [function(batch(0)), *train(torch.compile(ddp(group), backend="aot_eager"))]


@in_job(2, check=assert_finished)
def test_hooks_joins_shards_and_functional_collectives_act_as_on_gloo():
    assert_as_on_gloo(
        with_python_hook, with_power_sgd, with_uneven_inputs, sharded, functional_collectives
    )


@in_job(2, check=assert_finished)
def test_our_clipping_takes_sharded_and_replicated_dtensors():
    hpccoll.torch.init_process_group()
    for shape in (1, 2), (2, 1):
        whole, model = new_model(), new_model()
        mesh = DeviceMesh("cpu", torch.arange(2).reshape(shape), mesh_dim_names=("copy", "shard"))
        fully_shard(model, mesh=mesh)
        x = torch.randn(8, WIDTH)
        for each in whole, model:
            each(x).sum().backward()  # so that the last bias has equal gradients in its shards
        expected = nn.utils.clip_grad_norm_(whole.parameters(), 1).item()
        assert clip_grad_norm_(model.parameters(), 1) == pytest.approx(expected, rel=1e-5)
        for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    dist.destroy_process_group()


@pytest.mark.slow
@in_job(2, check=assert_finished)
def test_compiled_programs_act_as_on_gloo():
    assert_as_on_gloo(compiled)


@in_job(2)
def test_a_bucket_is_reduced_while_the_backward_pass_goes_on():
    hpccoll.torch.init_process_group()
    model = ddp(None, bucket_cap_mb=SMALL_BUCKET_MIB)
    train(model, steps=2)  # after which DDP's buckets are in the order of the backward pass
    has_reduced, outcomes = threading.Event(), []

    def hook(group, bucket):
        future = default_hooks.allreduce_hook(group, bucket)
        future.add_done_callback(lambda _: has_reduced.set())
        return future

    def hold_up_first_layer(_gradient):
        outcomes.append(has_reduced.wait(AMPLE_SECONDS))

    model.register_comm_hook(None, hook)
    model.module[0].weight.register_hook(hold_up_first_layer)
    train(model, steps=1)
    assert outcomes == [True]


def save_while_training(folder):
    hpccoll.torch.init_process_group()
    saved = new_model().state_dict()
    saving = dcp.async_save(saved, checkpoint_id=folder, process_group=dist.new_group())
    model = ddp(None)
    train(model)
    saving.result()
    loaded = model.module.state_dict()
    dcp.load(loaded, checkpoint_id=folder)
    torch.testing.assert_close(loaded, saved)


@pytest.mark.slow
def test_a_checkpoint_is_saved_in_the_background(tmp_path):
    assert_finished(run_function(2, save_while_training, str(tmp_path)), 2)
