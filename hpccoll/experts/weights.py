"""First weights. Each depends on the seed and on whose it is, and on nothing else."""

import math

import numpy as np
from numpy.typing import NDArray

_ROUTER, _EXPERTS = range(2)


def router_generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_ROUTER,)))


def expert_generator(seed: int, expert_id: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_EXPERTS, expert_id)))


def draw(generator: np.random.Generator, inputs: int, outputs: int) -> NDArray[np.float32]:
    """Return a matrix that is distributed as `nn.Linear`'s."""
    bound = 1 / math.sqrt(inputs)
    return generator.uniform(-bound, bound, (inputs, outputs)).astype(np.float32)
