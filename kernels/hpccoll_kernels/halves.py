"""Conversions between float32 and the bit patterns of half types, from integer instructions.

Rounding is to nearest, ties to even. What a NaN rounds to is unspecified: callers replace it.
"""

import numpy as np

from hpccoll_kernels.lanes import Lanes

HALF_BITS = 16

FLOAT32_MAGNITUDE = 0x7FFF_FFFF
FLOAT32_INFINITY = 0x7F80_0000
FLOAT32_FRACTION_BITS = 23
FLOAT32_BIAS = 127

FLOAT16_SIGN = 0x8000
FLOAT16_MAGNITUDE = 0x7FFF
FLOAT16_INFINITY = 0x7C00
FLOAT16_SMALLEST_NORMAL = 0x0400
FLOAT16_FRACTION_BITS = 10
FLOAT16_BIAS = 15
FLOAT16_SUBNORMAL_STEP = 2.0**-24

EXTRA_FRACTION_BITS = FLOAT32_FRACTION_BITS - FLOAT16_FRACTION_BITS
EXTRA_BIAS = (FLOAT32_BIAS - FLOAT16_BIAS) << FLOAT32_FRACTION_BITS

# From this number up, neighbouring float32 values are one float16 subnormal step apart.
SUBNORMAL_ROUNDER = FLOAT16_SUBNORMAL_STEP * 2**FLOAT32_FRACTION_BITS
SUBNORMAL_ROUNDER_BITS = int(np.float32(SUBNORMAL_ROUNDER).view(np.uint32))


def widen_bfloat16(bits: Lanes) -> Lanes:
    return (bits.astype(np.uint32) << HALF_BITS).view(np.float32)


def round_to_bfloat16(values: Lanes) -> Lanes:
    return _round_off(values.view(np.uint32), HALF_BITS).astype(np.uint16)


def widen_float16(bits: Lanes) -> Lanes:
    bits = bits.astype(np.int32)
    sign = (bits & FLOAT16_SIGN) << HALF_BITS
    magnitude = bits & FLOAT16_MAGNITUDE

    subnormal = (magnitude.astype(np.float32) * FLOAT16_SUBNORMAL_STEP).view(np.int32)
    normal = (magnitude << EXTRA_FRACTION_BITS) + EXTRA_BIAS
    finite = (magnitude < FLOAT16_SMALLEST_NORMAL).select(subnormal, normal)
    widened = (magnitude < FLOAT16_INFINITY).select(finite, normal | FLOAT32_INFINITY)
    return (sign | widened).view(np.float32)


def round_to_float16(values: Lanes) -> Lanes:
    bits = values.view(np.int32)
    sign = (bits >> HALF_BITS) & FLOAT16_SIGN
    magnitude = bits & FLOAT32_MAGNITUDE

    # The addition does the rounding, and leaves the number of steps in the low bits.
    raised = magnitude.view(np.float32) + SUBNORMAL_ROUNDER
    subnormal = raised.view(np.int32) - SUBNORMAL_ROUNDER_BITS
    normal = _round_off(magnitude - EXTRA_BIAS, EXTRA_FRACTION_BITS)
    finite = (normal < FLOAT16_SMALLEST_NORMAL).select(subnormal, normal)
    rounded = (finite > FLOAT16_INFINITY).select(FLOAT16_INFINITY, finite)
    return (sign | rounded).astype(np.uint16)


def _round_off(bits: Lanes, dropped: int) -> Lanes:
    """Drop low bits. A carry out of the fraction rightly raises the exponent."""
    just_under_half = (1 << (dropped - 1)) - 1
    is_odd = (bits >> dropped) & 1
    return (bits + just_under_half + is_odd) >> dropped
