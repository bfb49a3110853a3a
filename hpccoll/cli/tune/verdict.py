"""Judges timings. Each array of them is indexed by round and then by size."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Times: TypeAlias = NDArray[Any]

CLEAR_SPEEDUP = 1.1
SHARE_OF_ROUNDS_TO_WIN = 0.8
WORST_SPEEDUP_AT_ANY_SIZE = 0.95
FEWEST_ROUNDS = 7


def speedup(default: Times, candidate: Times) -> float:
    """Return the geometric mean, over the sizes, of the ratio of the medians."""
    return float(np.exp(np.log(_speedups(default, candidate)).mean()))


def clearly_wins(default: Times, candidate: Times) -> bool:
    if len(default) < FEWEST_ROUNDS:
        return False
    rounds_won = np.log(default / candidate).mean(axis=1) > 0
    return bool(
        speedup(default, candidate) >= CLEAR_SPEEDUP
        and rounds_won.mean() >= SHARE_OF_ROUNDS_TO_WIN
        and _speedups(default, candidate).min() >= WORST_SPEEDUP_AT_ANY_SIZE
    )


def _speedups(default: Times, candidate: Times) -> Any:
    return np.median(default, axis=0) / np.median(candidate, axis=0)
