"""The fixed-point total: three counts of special terms, then limbs from the lowest up.

A term is a signed mantissa at a position, which counts bits from the smallest possible term. Each
int64 limb stands for one 32-bit digit. Once carried, all but the last are from 0 to 2**32 - 1, so
the tallies of 2**31 ranks can be added word by word.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpccoll_kernels.float_mode import in_default_mode

Tally: TypeAlias = NDArray[np.int64]

NANS, POSITIVE_INFINITIES, NEGATIVE_INFINITIES, FIRST_LIMB = range(4)

WORD_BYTES = 8
DIGIT_SHIFT = 5
DIGIT_BITS = 1 << DIGIT_SHIFT
DIGIT_MASK = (1 << DIGIT_BITS) - 1

UNIT_BITS = 1074  # the smallest double is 2**-1074
SPAN_BITS = UNIT_BITS + 1024  # and all are below 2**1024
HEADROOM_BITS = 64  # for as many terms as a rank can count


def words_for(factors: int) -> int:
    """Return the length of a tally whose terms are products of so many numbers."""
    return FIRST_LIMB + math.ceil((factors * SPAN_BITS + HEADROOM_BITS) / DIGIT_BITS)


@in_default_mode
def rounded(tally: Tally, factors: int) -> float:
    """Return the double nearest to a sum of carried tallies, ties to even."""
    nans, positive, negative = tally[:FIRST_LIMB].tolist()
    if nans or (positive and negative):
        return math.nan
    if positive or negative:
        return math.inf if positive else -math.inf
    total = _total(tally)
    try:
        return total / (1 << factors * UNIT_BITS)  # Python rounds this correctly
    except OverflowError:
        return math.inf if total > 0 else -math.inf


def carry(tally: Tally) -> None:
    """Carry a sum of carried tallies."""
    limbs, total = tally[FIRST_LIMB:], _total(tally)
    digits = total.to_bytes(len(limbs) * DIGIT_BITS // 8, "little", signed=True)
    limbs[:] = np.frombuffer(digits, "<u4")
    limbs[-1] = total >> (len(limbs) - 1) * DIGIT_BITS


def _total(tally: Tally) -> int:
    # Every other limb is a whole word further up, so each half reads as one long integer.
    limbs = tally[FIRST_LIMB:].astype("<i8", copy=False)
    even = int.from_bytes(limbs[0::2].tobytes(), "little", signed=True)
    odd = int.from_bytes(limbs[1::2].tobytes(), "little", signed=True)
    return even + (odd << DIGIT_BITS)
