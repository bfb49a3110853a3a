"""Train a torch network whose weights and optimiser state are sharded over the ranks.

    mpiexec -n 3 python examples/train_sharded.py

Every rank also trains a whole copy on all the data, and fails unless the losses agree.
"""

import copy
import math
import sys

import torch
from torch import nn

import hpccoll
from hpccoll.parallel import ShardedParameters

STEPS = 30
ROWS_PER_RANK = 16
LEARNING_RATE = 0.02
TOLERANCE = 1e-10


def train_sharded(model, inputs, targets, world):
    own_inputs, own_targets = (data.chunk(world.size)[world.rank] for data in (inputs, targets))
    sharded = ShardedParameters(model.parameters(), world)
    optimizer = torch.optim.Adam([sharded.shard], lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        sharded.gather()
        loss = nn.functional.mse_loss(model(own_inputs), own_targets)
        loss.backward()
        sharded.reduce_gradients()
        optimizer.step()
        yield world.all_reduce(loss.item(), "mean")


def train_alone(model, inputs, targets):
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    world = hpccoll.init()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 17), nn.Tanh(), nn.Linear(17, 2))
    inputs = torch.randn(ROWS_PER_RANK * world.size, 6)
    targets = torch.sin(inputs @ torch.randn(6, 2) / 2)

    expected = list(train_alone(copy.deepcopy(model), inputs, targets))
    losses = list(train_sharded(model, inputs, targets, world))
    for step, (loss, wanted) in enumerate(zip(losses, expected, strict=True)):
        if not math.isclose(loss, wanted, rel_tol=TOLERANCE):
            sys.exit(f"step {step} has the loss {loss}, but one process has {wanted}")
    if world.rank == 0:
        print(f"The loss fell from {losses[0]:.6f} to {losses[-1]:.6f}, as on one process.")


if __name__ == "__main__":
    main()
