"""Train small networks with torch's own kinds of parallelism, on hpccoll.

    mpiexec -n 2 python examples/torch_parallelism.py

Every rank also trains each network whole, and fails unless the parameters agree.
"""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import hpccoll.torch

STEPS = 5
WIDTH = 6
ROWS_PER_RANK = 4
LEARNING_RATE = 0.1
BUCKET_MIB = 1e-4  # so that even these networks fill several buckets


def new_block():
    hidden = WIDTH * dist.get_world_size()
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH))


class Branches(nn.Module):
    """Each row takes the branch of its first feature's sign. No row takes the third."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(new_block() for _ in range(3))

    def forward(self, x):
        result = torch.zeros_like(x)
        for branch, rows in zip(self.branches, (x[:, 0] < 0, x[:, 0] >= 0), strict=False):
            if rows.any():
                result[rows] = branch(x[rows])
        return result


def train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        backward()
        optimizer.step()
    return model


def train_on(model, inputs, targets):
    return train(model, lambda: mse_loss(model(inputs), targets).backward())


def data_parallel(inputs, targets, **options):
    model = Branches()
    expected = train_on(copy.deepcopy(model), inputs, targets)
    own = (data.chunk(dist.get_world_size())[dist.get_rank()] for data in (inputs, targets))
    spread = DistributedDataParallel(model, bucket_cap_mb=BUCKET_MIB, **options)
    return train_on(spread, *own), expected


def tensor_parallel(inputs, targets):
    model = new_block()
    expected = train_on(copy.deepcopy(model), inputs, targets)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train_on(model, inputs, targets), expected


def pipeline_parallel(inputs, targets):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = nn.Sequential(*(new_block() for _ in range(size)))
    expected = train_on(copy.deepcopy(model), inputs, targets)
    stage = PipelineStage(model[rank], rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=2 * size, loss_fn=mse_loss)
    given = [inputs] if rank == 0 else []
    return train(model[rank], lambda: schedule.step(*given, target=targets)), expected[rank]


STRATEGIES = {
    "DDP with unused parameters": functools.partial(data_parallel, find_unused_parameters=True),
    "DDP with a static graph": functools.partial(data_parallel, static_graph=True),
    "Tensor parallelism": tensor_parallel,
    "A 1F1B pipeline": pipeline_parallel,
}


def whole_parameters(model):
    return [
        each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()
    ]


def main():
    hpccoll.torch.init_process_group()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    inputs = torch.randn(ROWS_PER_RANK * dist.get_world_size(), WIDTH)
    inputs[:ROWS_PER_RANK, 0].abs_()  # so rank 0 leaves a branch unused that others use
    targets = torch.sin(inputs)

    for name, strategy in STRATEGIES.items():
        trained, expected = strategy(inputs, targets)
        torch.testing.assert_close(whole_parameters(trained), whole_parameters(expected))
        if dist.get_rank() == 0:
            print(f"{name} gives the parameters of one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
