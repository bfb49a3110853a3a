"""How each real dtype lays out its bits."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hpccoll_kernels.exact.tally import UNIT_BITS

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
