"""Every valid request for a reduction, and awkward values to reduce."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

BOOL = np.dtype(bool)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOAT16, BFLOAT16 = HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64, COMPLEX128 = np.dtype(np.complex64), np.dtype(np.complex128)

COMMON_OPS = ["sum", "prod", "land", "lor"]
INTEGER_OPS = [*COMMON_OPS, "min", "max", "band", "bor", "bxor"]
FLOAT_OPS = [*COMMON_OPS, "min", "max", "mean"]
COMPLEX_OPS = [*COMMON_OPS, "mean"]


class Case(NamedTuple):
    op: str
    source: np.dtype
    target: np.dtype

    def __str__(self):
        return f"{self.op}-{self.source}-{self.target}"


def _cases(ops, dtypes):
    return [Case(op, dtype, dtype) for dtype in dtypes for op in ops]


ALL_CASES = [
    *_cases(INTEGER_OPS, [BOOL, *INTEGERS]),
    *_cases(FLOAT_OPS, [*HALVES, FLOAT32, FLOAT64]),
    *_cases(COMPLEX_OPS, [COMPLEX64, COMPLEX128]),
    *(Case(op, half, FLOAT32) for half in HALVES for op in FLOAT_OPS),
    *(Case(op, FLOAT32, half) for half in HALVES for op in FLOAT_OPS),
]

# Enough to cover each element size, conversion and final step where every case would be too slow.
VARIED_CASES = [
    Case("bxor", BOOL, BOOL),
    Case("sum", FLOAT32, FLOAT32),
    Case("mean", BFLOAT16, BFLOAT16),
    Case("sum", FLOAT16, FLOAT32),
    Case("mean", FLOAT32, FLOAT16),
    Case("prod", COMPLEX128, COMPLEX128),
]


def awkward_values(dtype, count, rng):
    """Mix ordinary numbers, arbitrary bit patterns and the dtype's special values."""
    if dtype.kind == "c":
        return awkward_values(np.finfo(dtype).dtype, 2 * count, rng).view(dtype)
    if dtype == BOOL:
        return rng.choice(np.array([0, 0, 0, 1, 2, 128, 255], np.uint8), count).view(BOOL)
    arbitrary = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    special = rng.choice(_special_values(dtype), count)
    candidates = np.stack([ordinary_values(dtype, count, rng), arbitrary, special])
    return candidates[rng.integers(len(candidates), size=count), np.arange(count)]


def ordinary_values(dtype, count, rng):
    """Return numbers near one, so that even a long fold stays finite and shows its rounding."""
    if dtype.kind == "c":
        return ordinary_values(np.finfo(dtype).dtype, 2 * count, rng).view(dtype)
    if dtype.kind in "biu":
        return rng.integers(-3, 4, count).astype(dtype)
    return (rng.choice([-1, 1], count) * rng.uniform(0.5, 1.5, count)).astype(dtype)


def _special_values(dtype):
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([0, 1, limits.min, limits.max, limits.max // 2 + 1], dtype)
    limits = ml_dtypes.finfo(dtype)
    magnitudes = [0, 0, 1, np.inf, np.nan, limits.max, limits.tiny, limits.smallest_subnormal]
    positive = np.array(magnitudes, dtype)
    return np.concatenate([positive, -positive])


def every_half(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def rounding_boundaries(half):
    """Return each half as a float32, each midpoint between two, and their float32 neighbours."""
    with np.errstate(invalid="ignore"):
        exact = every_half(half).astype(np.float32).view(np.uint32)
        finite = np.unique(np.abs(exact.view(np.float32)[np.isfinite(exact.view(np.float32))]))
    steps = np.diff(finite)
    # The last midpoint is where overflow begins.
    midpoints = finite + np.append(steps, steps[-1]) / 2
    centres = np.concatenate([exact, midpoints.view(np.uint32), (-midpoints).view(np.uint32)])
    return np.concatenate([centres - 1, centres, centres + 1]).view(np.float32)
