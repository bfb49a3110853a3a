"""Adds elements and products to a tally. The CPU and the GPU compile these same functions.

They use only integers that fit in int64, so no mode of the floating-point unit can affect them.
An element's `bits` are as stored, widened to 64 with their sign if they have one.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from hpccoll_kernels.exact.tally import (
    DIGIT_BITS,
    DIGIT_MASK,
    DIGIT_SHIFT,
    FIRST_LIMB,
    NANS,
    NEGATIVE_INFINITIES,
    POSITIVE_INFINITIES,
    UNIT_BITS,
    Format,
    words_for,
)

Function: TypeAlias = Callable[..., Any]
Compile: TypeAlias = Callable[[Function], Function]

PIECE_BITS = 27  # a double's mantissa is two pieces, and a product of two pieces fits in int64
PIECE_MASK = (1 << PIECE_BITS) - 1


class Arithmetic:
    """`add(tally, word, amount)` is the one way in which these functions change memory."""

    def __init__(self, compiled: Compile, add: Function) -> None:
        self._compiled = compiled
        self._add = add

        @compiled
        def deposit(tally: Any, mantissa: int, position: int) -> None:
            """Add any int64 at a position. No limb changes by more than 2**32."""
            limb, shift = FIRST_LIMB + (position >> DIGIT_SHIFT), position & (DIGIT_BITS - 1)
            above = mantissa >> (DIGIT_BITS - shift)
            add(tally, limb, (mantissa & (DIGIT_MASK >> shift)) << shift)
            add(tally, limb + 1, above & DIGIT_MASK)
            add(tally, limb + 2, above >> DIGIT_BITS)

        self.deposit = deposit

    def carrier(self, factors: int, read: Function) -> Function:
        """Return `carry(tally)`, which leaves a single digit in all limbs but the last."""
        add, last_limb = self._add, words_for(factors) - 1

        def carry(tally: Any) -> None:
            for limb in range(FIRST_LIMB, last_limb):
                carried = read(tally, limb) >> DIGIT_BITS
                add(tally, limb, -(carried << DIGIT_BITS))
                add(tally, limb + 1, carried)

        return self._compiled(carry)

    def decoder(self, form: Format) -> Function:
        """Return a function from bits to (mantissa, position, whether it is inf or NaN).

        The mantissa of a NaN is 0. That of a uint64 may have wrapped.
        """
        if not form.is_float:
            is_bool = form.kind == "b"

            def decode_integer(bits: int) -> tuple[int, int, bool]:
                return (min(bits, 1) if is_bool else bits), UNIT_BITS, False

            return self._compiled(decode_integer)

        fraction_bits, special, offset = (
            form.fraction_bits,
            form.special_exponent,
            form.position_offset,
        )
        fraction_mask = (1 << fraction_bits) - 1

        def decode_float(bits: int) -> tuple[int, int, bool]:
            exponent, fraction = (bits >> fraction_bits) & special, bits & fraction_mask
            magnitude = fraction | (min(exponent, 1) << fraction_bits)
            if exponent == special and fraction != 0:
                magnitude = 0
            mantissa = -magnitude if bits < 0 else magnitude
            return mantissa, max(exponent, 1) + offset, exponent == special

        return self._compiled(decode_float)

    def term_adder(self, formats: tuple[Format, ...]) -> Function:
        """Return `add_term(tally, x_bits, y_bits)`. With one format, it ignores `y_bits`."""
        return self._element_adder(*formats) if len(formats) == 1 else self._product_adder(*formats)

    def _element_adder(self, form: Format) -> Function:
        add, deposit = self._add, self.deposit
        decode, sign_of, word_for = self.decoder(form), self._signer(form), self._special_word()
        is_unsigned, wrapped_bits = not form.is_signed, form.width

        def add_element(tally: Any, bits: int, _unused: int) -> None:
            mantissa, position, is_special = decode(bits)
            if is_special:
                add(tally, word_for(sign_of(mantissa)), 1)
            else:
                deposit(tally, mantissa, position)
                if is_unsigned and mantissa < 0:
                    deposit(tally, 1, position + wrapped_bits)

        return self._compiled(add_element)

    def _product_adder(self, x_form: Format, y_form: Format) -> Function:
        add, deposit, word_for = self._add, self.deposit, self._special_word()
        decode_x, x_sign, x_piece = self.decoder(x_form), self._signer(x_form), self._cutter(x_form)
        decode_y, y_sign, y_piece = self.decoder(y_form), self._signer(y_form), self._cutter(y_form)
        x_pieces, y_pieces = _pieces_in(x_form), _pieces_in(y_form)

        def add_product(tally: Any, x_bits: int, y_bits: int) -> None:
            x, x_position, x_is_special = decode_x(x_bits)
            y, y_position, y_is_special = decode_y(y_bits)
            if x_is_special or y_is_special:
                add(tally, word_for(x_sign(x) * y_sign(y)), 1)
            else:
                for rank in range(x_pieces + y_pieces - 1):
                    column = 0  # of the long multiplication
                    for index in range(x_pieces):
                        if 0 <= rank - index < y_pieces:
                            column += x_piece(x, index) * y_piece(y, rank - index)
                    deposit(tally, column, x_position + y_position + rank * PIECE_BITS)

        return self._compiled(add_product)

    def _special_word(self) -> Function:
        def word_for(sign: int) -> int:
            """A special term has no sign if it holds a NaN, or is an infinity times zero."""
            if sign == 0:
                return NANS
            return POSITIVE_INFINITIES if sign > 0 else NEGATIVE_INFINITIES

        return self._compiled(word_for)

    def _signer(self, form: Format) -> Function:
        is_signed = form.is_signed

        def sign_of(mantissa: int) -> int:
            if mantissa == 0:
                return 0
            return -1 if is_signed and mantissa < 0 else 1

        return self._compiled(sign_of)

    def _cutter(self, form: Format) -> Function:
        last = _pieces_in(form) - 1
        last_mask = -1 if form.is_signed else (1 << (form.width - last * PIECE_BITS)) - 1

        def piece_of(mantissa: int, index: int) -> int:
            """Only the last piece has a sign, as in two's complement."""
            return (mantissa >> (index * PIECE_BITS)) & (last_mask if index == last else PIECE_MASK)

        return self._compiled(piece_of)


def _pieces_in(form: Format) -> int:
    return math.ceil(form.mantissa_bits / PIECE_BITS)
