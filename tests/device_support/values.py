"""Inputs whose sums are exact in every dtype."""

import numpy as np


def whole_numbers(rank, shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(0, 50, shape).astype(dtype)


def total(ranks, shape, dtype=np.float32):
    """Return the sum over the first `ranks` ranks."""
    contributions = (whole_numbers(rank, shape, np.int64) for rank in range(ranks))
    return sum(contributions, np.zeros(shape)).astype(dtype)
