"""The element types: how each lies in memory, and what it is computed in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpccoll_kernels import halves, operators
from hpccoll_kernels.lanes import Lanes
from hpccoll_kernels.operators import Operator


@dataclass(frozen=True)
class Element:
    """A type that is computed as it is stored. Memory holds `components` words of type `bits`."""

    name: str
    bits: np.dtype[Any]
    accumulator: np.dtype[Any]
    operators: Mapping[str, Operator] = field(compare=False, repr=False)
    quiet_nan: int | None = None
    components: int = 1

    def __reduce__(self) -> tuple[Any, ...]:
        """It goes to the compile server by name, since operators cannot be pickled."""
        return _named, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.components * self.bits.itemsize

    def decode(self, bits: Lanes) -> Lanes:
        return bits.view(self.accumulator)

    def encode(self, values: Lanes) -> Lanes:
        bits = self._round(values)
        if self.quiet_nan is None:
            return bits
        # Processors disagree on the sign and payload of the NaNs that they make and pass on.
        return values.differs_from(values).select(self.quiet_nan, bits)

    def _round(self, values: Lanes) -> Lanes:
        return values.view(self.bits)


class Float16(Element):
    def decode(self, bits: Lanes) -> Lanes:
        return bits.widen_float16()

    def _round(self, values: Lanes) -> Lanes:
        return values.round_to_float16()


class BFloat16(Element):
    def decode(self, bits: Lanes) -> Lanes:
        return halves.widen_bfloat16(bits)

    def _round(self, values: Lanes) -> Lanes:
        return halves.round_to_bfloat16(values)


def _integer(name: str) -> Element:
    dtype = np.dtype(name)
    return Element(name, np.dtype(f"u{dtype.itemsize}"), dtype, operators.FOR_INTEGERS)


def _complex(name: str, part: Element) -> Element:
    return Element(
        name, part.bits, part.accumulator, operators.FOR_COMPLEX, part.quiet_nan, components=2
    )


_U8, _U16, _U32, _U64 = (np.dtype(code) for code in ("u1", "u2", "u4", "u8"))
_F32, _F64 = np.dtype("f4"), np.dtype("f8")

BOOL = Element("bool", _U8, _U8, operators.FOR_BOOLEANS)
FLOAT16 = Float16("float16", _U16, _F32, operators.FOR_FLOATS, quiet_nan=0x7E00)
BFLOAT16 = BFloat16("bfloat16", _U16, _F32, operators.FOR_FLOATS, quiet_nan=0x7FC0)
FLOAT32 = Element("float32", _U32, _F32, operators.FOR_FLOATS, quiet_nan=0x7FC0_0000)
FLOAT64 = Element("float64", _U64, _F64, operators.FOR_FLOATS, quiet_nan=0x7FF8_0000_0000_0000)
HALVES = (FLOAT16, BFLOAT16)

# Going by name spares a dependency on ml_dtypes.
BY_NAME = {
    element.name: element
    for element in (
        BOOL,
        *map(_integer, ("int8", "int16", "int32", "int64")),
        *map(_integer, ("uint8", "uint16", "uint32", "uint64")),
        *HALVES,
        FLOAT32,
        FLOAT64,
        _complex("complex64", FLOAT32),
        _complex("complex128", FLOAT64),
    )
}


def _named(name: str) -> Element:
    return BY_NAME[name]


def element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.name not in BY_NAME or not dtype.isnative:
        raise TypeError(f"cannot reduce elements of type {dtype}")
    return BY_NAME[dtype.name]
