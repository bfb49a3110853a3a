"""The record as which a single number is reduced, so that ranks may pass different types."""

import ctypes

import numpy as np

from hpccoll.native.layout import struct

# Bits of `kinds`. The first three give the value's type: the highest that is set, or else bool.
INTEGER, REAL, COMPLEX = 1, 2, 4
TYPE_BITS = INTEGER | REAL | COMPLEX
UNSETTLED = (
    8  # the record cannot hold the result, so the ranks must exchange the numbers themselves
)
PYTHON = 16  # some rank has passed a number that has no dtype
FIRST_DTYPE = 32  # and one more for each further dtype of NumPy's scalars

# `real` shadows `integer`. Its rounding errors are far too small to hide an overflow from this.
INTEGER_LIMIT = 2**62
EXACT_IN_FLOAT = 2**53


@struct
class Number(ctypes.Structure):
    integer: int
    real: ctypes.c_double
    imaginary: ctypes.c_double
    kinds: int


NUMBER = np.dtype(Number)
