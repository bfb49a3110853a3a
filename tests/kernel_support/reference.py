"""What a reduction should give, worked out by NumPy with none of the kernels' code."""

from functools import reduce

import numpy as np

# By name, since importing ml_dtypes would double the time of every test that launches a job.
HALVES = ("float16", "bfloat16")
UFUNCS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    "land": np.logical_and,
    "lor": np.logical_or,
}


@np.errstate(all="ignore")
def expected_result(case, sources, divisor):
    operands = [_operand(case.op, source) for source in sources]
    total = reduce(lambda a, b: _combine(case.op, a, b), operands).copy()
    if case.op == "mean":
        parts = _real_parts(total)
        parts /= divisor
    result = total.astype(case.target)
    if case.target.kind not in "biu":
        parts = _real_parts(result)
        parts[np.isnan(parts)] = np.nan
    return result


def _operand(op, source):
    if source.dtype == bool:
        return source.view(np.uint8) != 0
    values = source.astype(np.float32) if source.dtype.name in HALVES else source
    return values != 0 if op in ("land", "lor") else values


def _combine(op, a, b):
    result = UFUNCS[op](a, b)
    if op == "prod" and a.dtype.kind == "c":
        # NumPy fuses these on some processors.
        result.real = a.real * b.real - a.imag * b.imag
        result.imag = a.real * b.imag + a.imag * b.real
    if op in ("min", "max") and a.dtype.kind == "f":
        # Which of two zeros NumPy picks also depends on the processor.
        opposite_zeros = (a == b) & (np.signbit(a) != np.signbit(b))
        result[opposite_zeros] = -0.0 if op == "min" else 0.0
    return result


def _real_parts(array):
    return array.view(array.real.dtype)
