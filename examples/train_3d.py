"""Train a NumPy network with pipeline, tensor and data parallelism at once: pp=2, tp=2, dp=2.

    mpiexec -n 8 python examples/train_3d.py

Every rank also trains a whole copy on all the data, and fails unless the losses agree.
"""

import math
import sys

import numpy as np

import hpccoll
from hpccoll.parallel import ColumnParallelLinear, RowParallelLinear, sync_gradients
from hpccoll.pipeline import Pipeline, is_pipeline_first_stage, is_pipeline_last_stage

STAGES = 2
WIDTH, HIDDEN = 6, 15  # two tensor-parallel ranks get 8 and 7 hidden features
ROWS_PER_REPLICA = 22  # so that the microbatches are uneven
MICROBATCHES = 4
STEPS = 20
LEARNING_RATE = 0.3
TOLERANCE = 1e-10


class Block:
    """`x + down(tanh(up(x)))`, with the hidden features divided over the mesh's `tp` group."""

    def __init__(self, seed):
        self.up = ColumnParallelLinear(WIDTH, HIDDEN, dtype=np.float64, seed=2 * seed)
        self.down = RowParallelLinear(HIDDEN, WIDTH, dtype=np.float64, seed=2 * seed + 1)

    def forward(self, x):
        hidden, saved_up = self.up.forward(x)
        hidden = np.tanh(hidden)
        y, saved_down = self.down.forward(hidden)
        return x + y, (saved_up, hidden, saved_down)

    def backward(self, saved, grad_y):
        saved_up, hidden, saved_down = saved
        grad_hidden = self.down.backward(saved_down, grad_y) * (1 - hidden**2)
        return grad_y + self.up.backward(saved_up, grad_hidden)


def squared_error(y, target):
    error = y - target
    return np.mean(error**2), 2 * error / error.size


def train_parallel(block, inputs, targets, mesh):
    data = mesh["dp"]
    inputs = np.split(inputs, data.size)[data.rank] if is_pipeline_first_stage() else None
    targets = np.split(targets, data.size)[data.rank] if is_pipeline_last_stage() else None
    pipeline = Pipeline(block, mesh["pp"], microbatches=MICROBATCHES, loss=squared_error)
    layers = [block.up, block.down]
    gradients = [array for layer in layers for array in (layer.weight_grad, layer.bias_grad)]
    for _ in range(STEPS):
        loss = pipeline.step(inputs, targets)
        sync_gradients(gradients)
        for layer in layers:
            layer.weight -= LEARNING_RATE * layer.weight_grad
            layer.bias -= LEARNING_RATE * layer.bias_grad
            layer.zero_grad()
        yield data.all_reduce(float(loss), "mean")


def train_alone(blocks, inputs, targets):
    """The same network in plain NumPy. A block is two weights, each followed by its bias."""
    for _ in range(STEPS):
        x, activations = inputs, []
        for up, up_bias, down, down_bias in blocks:
            hidden = np.tanh(x @ up.T + up_bias)
            activations.append((x, hidden))
            x = x + hidden @ down.T + down_bias
        loss, gradient = squared_error(x, targets)
        for up, up_bias, down, down_bias in reversed(blocks):
            x, hidden = activations.pop()
            grad_hidden = gradient @ down * (1 - hidden**2)
            down -= LEARNING_RATE * gradient.T @ hidden
            down_bias -= LEARNING_RATE * gradient.sum(axis=0)
            gradient = gradient + grad_hidden @ up
            up -= LEARNING_RATE * grad_hidden.T @ x
            up_bias -= LEARNING_RATE * grad_hidden.sum(axis=0)
        yield loss


def main():
    world = hpccoll.init()
    mesh = hpccoll.init_model_parallel(tp=2, pp=STAGES)
    random = np.random.default_rng(0)
    inputs = random.normal(size=(ROWS_PER_REPLICA * mesh.shape["dp"], WIDTH))
    targets = np.sin(inputs @ random.normal(size=(WIDTH, WIDTH)) / 2)
    block = Block(seed=mesh.coords["pp"])

    whole_blocks = mesh["pp"].all_gather_object(block.up.to_full() + block.down.to_full())
    expected = list(train_alone(whole_blocks, inputs, targets))
    losses = list(train_parallel(block, inputs, targets, mesh))
    for step, (loss, wanted) in enumerate(zip(losses, expected, strict=True)):
        if not math.isclose(loss, wanted, rel_tol=TOLERANCE):
            sys.exit(f"step {step} has the loss {loss}, but one process has {wanted}")
    if world.rank == 0:
        print(f"The loss fell from {losses[0]:.6f} to {losses[-1]:.6f}, as on one process.")


if __name__ == "__main__":
    main()
