"""A layer's first weights, which do not depend on how many ranks share them."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.libraries import is_torch_dtype
from hpccoll.group.process_group import ProcessGroup
from hpccoll.parallel.exchanges import Partition

SEED_LIMIT = 2**62


def draw_seed(group: ProcessGroup, dtype: Any) -> int:
    """Follow `torch.manual_seed` or `numpy.random.seed` on the group's first rank. Collective."""
    # Every rank draws, so that generators which were in step stay so.
    if is_torch_dtype(dtype):
        seed = sys.modules["torch"].randint(SEED_LIMIT, (), device="cpu")
    else:
        seed = np.random.randint(SEED_LIMIT)
    return int(group.broadcast(int(seed)))


def draw_weight(
    seed: int, shape: tuple[int, int], axis: int, partition: Partition
) -> NDArray[np.float64]:
    """Return this rank's part along `axis` of a matrix that is distributed as `nn.Linear`'s."""
    _, in_features = shape
    bound = 1 / math.sqrt(in_features)
    width = shape[1 - axis]
    # Each number takes one step of the generator, so the parts of earlier ranks can be skipped.
    bits = np.random.PCG64(seed)
    bits.advance(partition.start * width)
    rows = np.random.Generator(bits).uniform(-bound, bound, (partition.count, width))
    return np.moveaxis(rows, 0, axis)
