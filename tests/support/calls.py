"""Makes a collective call on real ranks, and checks it against NumPy."""

import sys
from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import hpccoll
from hpccoll.schedules.registry import ALGORITHMS
from kernel_support.reference import expected_result
from support.layouts import plain

# The collectives that a `Call` can describe, and their algorithms.
BASIC_COLLECTIVES = ("all_reduce", "reduce", "broadcast")
BASIC_ALGORITHMS = [entry for entry in ALGORITHMS if entry.collective in BASIC_COLLECTIVES]
# Sums and products of these are exact in float32, so the order of the ranks does not matter.
EXACT_VALUES = np.array([-2, -1, -0.5, 0, 0.5, 1, 2, 3], np.float32)


class Call(NamedTuple):
    collective: str
    shape: int | tuple[int, ...]
    dtype: object = "float32"
    op: str = "sum"
    root: int = 0
    algorithm: str | None = None
    # These may differ between ranks.
    x_layout: Callable = plain
    out_layout: Callable | None = None  # None is in place


@lru_cache(maxsize=128)
def contribution(rank, shape, dtype, seed=0):
    generator = np.random.default_rng([seed, rank])
    dtype, count = np.dtype(dtype), int(np.prod(shape))
    if dtype.kind in "iu":
        values = np.frombuffer(generator.bytes(count * dtype.itemsize), dtype)
    elif dtype.kind == "b":
        values = generator.random(count) < 0.5
    else:
        parts = 2 if dtype.kind == "c" else 1
        picks = generator.integers(len(EXACT_VALUES), size=count * parts, dtype=np.uint8)
        values = EXACT_VALUES[picks].view(np.complex64 if parts == 2 else np.float32).astype(dtype)
    values.flags.writeable = False
    return values.reshape(shape)


@lru_cache(maxsize=128)
def reduction(op, size, shape, dtype, seed=0):
    sources = [contribution(rank, shape, dtype, seed).ravel() for rank in range(size)]
    case = SimpleNamespace(op=op, target=np.dtype(dtype))
    return expected_result(case, sources, size).reshape(shape)


def check(group, call):
    """Make the call twice: the first plans its program, and the second finds that in the cache."""
    for seed in range(2):
        try:
            _check_once(group, call, seed)
        except Exception as error:
            error.add_note(f"in attempt {seed + 1} of {call}")
            raise


def _check_once(group, call, seed):
    own = contribution(group.rank, call.shape, call.dtype, seed)
    x = call.x_layout(own)
    if call.collective == "broadcast":
        assert group.broadcast(x, root=call.root, algorithm=call.algorithm) is x
        assert_equal(x, contribution(call.root, call.shape, call.dtype, seed))
        return

    blank = np.ones_like(own)
    out = None if call.out_layout is None else call.out_layout(blank)
    root = {"root": call.root} if call.collective == "reduce" else {}
    result = getattr(group, call.collective)(x, call.op, out=out, algorithm=call.algorithm, **root)
    if root and group.rank != call.root:
        assert result is None
        assert out is None or np.array_equal(out, blank)
    else:
        assert result is (x if out is None else out)
        assert_equal(result, reduction(call.op, group.size, call.shape, call.dtype, seed))
    if result is not x:
        assert_equal(x, own)


def assert_equal(actual, expected):
    if not np.array_equal(actual, expected):  # much faster than the call that explains
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_usable(group):
    check(group, Call("all_reduce", 5))


def use_the_world():
    assert_usable(hpccoll.init())


def python_calls_in(call):
    """Return its result, and the functions of hpccoll that it has called."""
    calls = []

    def note(frame, event, _argument):
        if event == "call" and frame.f_globals["__name__"].startswith("hpccoll"):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        return call(), calls
    finally:
        sys.setprofile(None)
