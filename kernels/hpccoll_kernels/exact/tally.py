"""The fixed-point total: three counts of special terms, then limbs from the lowest up.

A term is a signed mantissa at a position, which counts bits from the smallest possible term. Each
int64 limb stands for one 32-bit digit. Once carried, all but the last are from 0 to 2**32 - 1, so
the tallies of 2**31 ranks can be added word by word.
"""

import math
from functools import cache
from typing import Any, NamedTuple, TypeAlias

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


BITS_PER_BYTE = 8
# Going by name spares a dependency on ml_dtypes.
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}


class Format(NamedTuple):
    name: str
    kind: str  # "f", "i", "u" or "b", as in NumPy
    width: int  # in bits
    is_swapped: bool
    fraction_bits: int

    @property
    def itemsize(self) -> int:
        return self.width // BITS_PER_BYTE

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.kind in "fi"

    @property
    def mantissa_bits(self) -> int:
        return self.fraction_bits + 1 if self.is_float else self.width

    @property
    def special_exponent(self) -> int:
        """The exponent field of infinities and NaNs, which is all ones."""
        return (1 << (self.width - self.mantissa_bits)) - 1

    @property
    def position_offset(self) -> int:
        """What to add to an exponent field to get the position of the mantissa's lowest bit."""
        bias = self.special_exponent // 2
        return UNIT_BITS - bias - self.fraction_bits


@cache
def format_of(dtype: np.dtype[Any]) -> Format | None:
    """Return None unless the dtype is bool, an integer, or a float of at most 64 bits."""
    kind = "f" if dtype.name in _FRACTION_BITS else dtype.kind if dtype.kind in "biu" else None
    if kind is None:
        return None
    name = dtype.name if dtype.isnative else f"swapped_{dtype.name}"
    width = dtype.itemsize * BITS_PER_BYTE
    return Format(name, kind, width, not dtype.isnative, _FRACTION_BITS.get(dtype.name, 0))


def kernel_name(formats: tuple[Format, ...]) -> str:
    return "_".join(["exact", *(each.name for each in formats)])


# On the CPU, terms of like size gather in bins before they reach the tally.
# A sum has a bin for each sign and exponent. Neighbouring elements use different tables, because
# adding to a bin has to wait for the last addition to it.
TABLES = 4
TABLE_PADDING_WORDS = 72  # addresses a multiple of 4 KiB apart would be mistaken for each other
TABLE_WORDS = 2**12 + TABLE_PADDING_WORDS
SCRATCH_WORDS = TABLES * TABLE_WORDS

# A dot product has an int128 for every eight positions. Two mantissas of 53 bits, shifted by up to
# 7, leave room for 2**14 terms.
POSITION_SHIFT = 3
PRODUCT_BINS = (2 * SPAN_BITS >> POSITION_SHIFT) + 1
WIDEST_MANTISSA_BITS = 53
TERMS_PER_BIN = 2**14
