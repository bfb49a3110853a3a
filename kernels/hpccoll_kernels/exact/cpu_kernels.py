"""The CPU's kernels. Common terms take one addition to a bin; the rest go straight to the tally."""

import sys
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from hpccoll_kernels.exact.arithmetic import Arithmetic, Compile, Function
from hpccoll_kernels.exact.intrinsics import bits_loader, multiply_add, rarely, read, write
from hpccoll_kernels.exact.tally import (
    POSITION_SHIFT,
    PRODUCT_BINS,
    TABLE_WORDS,
    TABLES,
    TERMS_PER_BIN,
    WIDEST_MANTISSA_BITS,
    WORD_BYTES,
    Format,
)
from hpccoll_kernels.exact.walk import Axis

# Limbs are carried once this many terms are pending, and one run adds at most as many again.
RUN_TERMS = TERMS_PER_BIN // 2
TOP_BIT = -(2**63)
BINS_SKIPPED_TOGETHER = 32
WORD_BITS = 64
LOW_WORD, HIGH_WORD = (0, 1) if sys.byteorder == "little" else (1, 0)
AXIS_WORDS = len(Axis._fields)
ELEMENTS, ROWS, PLANES = range(3)
LENGTH, X_STRIDE, Y_STRIDE = range(AXIS_WORDS)

_inlined: Compile = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)
_called: Compile = numba.njit(error_model="numpy", no_cpython_wrapper=True)


class Method(NamedTuple):
    add_run: Function  # (tally, scratch, x, y, count, x stride, y stride)
    make_room: Function  # (tally, scratch), between runs
    finish: Function  # (tally, scratch), which leaves the scratch memory all zeros


@_inlined
def _add(words: int, index: int, amount: int) -> None:
    write(words, index, read(words, index) + amount)


@_inlined
def _nothing(tally: int, scratch: int) -> None:
    pass


@_inlined
def _axis(box: int, axis: int) -> tuple[int, int, int]:
    fields = box + axis * AXIS_WORDS * WORD_BYTES
    return read(fields, LENGTH), read(fields, X_STRIDE), read(fields, Y_STRIDE)


_ARITHMETIC = Arithmetic(_inlined, _add)


def define(formats: tuple[Format, ...]) -> Any:
    """Return a kernel that adds a box of terms to a tally, and carries it."""
    add_run, make_room, finish = _method_for(formats)
    carry = _ARITHMETIC.carrier(len(formats), read)

    def kernel(tally: int, scratch: int, box: int, x: int, y: int) -> None:
        length, x_step, y_step = _axis(box, ELEMENTS)
        rows, x_row, y_row = _axis(box, ROWS)
        planes, x_plane, y_plane = _axis(box, PLANES)
        pending = 0
        for plane in range(planes):
            for row in range(rows):
                for start in range(0, length, RUN_TERMS):
                    count = min(RUN_TERMS, length - start)
                    x_run = x + plane * x_plane + row * x_row + start * x_step
                    y_run = y + plane * y_plane + row * y_row + start * y_step
                    add_run(tally, scratch, x_run, y_run, count, x_step, y_step)
                    pending += count
                    if pending >= RUN_TERMS:
                        make_room(tally, scratch)
                        carry(tally)
                        pending = 0
        finish(tally, scratch)
        carry(tally)

    parameters = [types.int64] * kernel.__code__.co_argcount
    return numba.cfunc(types.void(*parameters), error_model="numpy")(kernel)


def _method_for(formats: tuple[Format, ...]) -> Method:
    if len(formats) == 1:
        return _binned_sum(*formats) if formats[0].is_float else _unbinned(formats)
    fits = all(form.mantissa_bits <= WIDEST_MANTISSA_BITS for form in formats)
    return _binned_dot(*formats) if fits else _unbinned(formats)


def _unbinned(formats: tuple[Format, ...]) -> Method:
    load_x, load_y = bits_loader(formats[0]), bits_loader(formats[-1])
    add_term = _ARITHMETIC.term_adder(formats)

    @_inlined
    def add_run(
        tally: int, scratch: int, x: int, y: int, count: int, x_step: int, y_step: int
    ) -> None:
        for index in range(count):
            add_term(tally, load_x(x + index * x_step), load_y(y + index * y_step))

    return Method(add_run, _nothing, _nothing)


def _binned_sum(form: Format) -> Method:
    load, add_term, deposit = (
        bits_loader(form),
        _ARITHMETIC.term_adder((form,)),
        _ARITHMETIC.deposit,
    )
    fraction_bits, special, offset = form.fraction_bits, form.special_exponent, form.position_offset
    flips = _flips(form)
    bin_count = len(flips)

    @_inlined
    def empty(tally: int, table: int, head: int) -> None:
        magnitude, position = read(table, head), max(head & special, 1) + offset
        deposit(tally, -magnitude if head > special else magnitude, position)
        write(table, head, 0)

    @_inlined
    def add_element(tally: int, table: int, address: int) -> None:
        bits = load(address)
        head = (bits >> fraction_bits) & (bin_count - 1)
        total = np.int64(np.uint64(read(table, head)) + np.uint64(bits ^ flips[head]))
        if rarely(total < 0):
            empty(tally, table, head)
            add_term(tally, load(address), 0)
        else:
            write(table, head, total)

    @_inlined
    def table_at(scratch: int, table: int) -> int:
        return scratch + table * TABLE_WORDS * WORD_BYTES

    @_inlined
    def add_run(
        tally: int, scratch: int, x: int, y: int, count: int, x_step: int, y_step: int
    ) -> None:
        for _ in range(count // TABLES):
            add_element(tally, table_at(scratch, 0), x)
            add_element(tally, table_at(scratch, 1), x + x_step)
            add_element(tally, table_at(scratch, 2), x + 2 * x_step)
            add_element(tally, table_at(scratch, 3), x + 3 * x_step)
            x += TABLES * x_step
        for index in range(count % TABLES):
            add_element(tally, table_at(scratch, index), x + index * x_step)

    @_called
    def finish(tally: int, scratch: int) -> None:
        for index in range(TABLES):
            table = table_at(scratch, index)
            for first in range(0, bin_count, BINS_SKIPPED_TOGETHER):
                any_bits = 0
                for head in range(BINS_SKIPPED_TOGETHER):
                    any_bits |= read(table, first + head)
                if any_bits:
                    for head in range(first, first + BINS_SKIPPED_TOGETHER):
                        if read(table, head):
                            empty(tally, table, head)

    return Method(add_run, _nothing, finish)


def _flips(form: Format) -> Any:
    """For each sign and exponent, return the bits to flip to be left with the magnitude.

    Infinities and NaNs come out negative, as a full bin does, so one test finds all rare cases.
    """
    exponents = np.arange(form.special_exponent + 1)
    leading_bits = np.minimum(exponents, 1) << form.fraction_bits
    leading_bits[form.special_exponent] = TOP_BIT
    positive = (exponents << form.fraction_bits) ^ leading_bits
    widened_sign = -1 << (form.width - 1)
    return np.concatenate([positive, positive ^ widened_sign])


def _splitter(form: Format) -> Function:
    """Return a function from bits to a magnitude, negative for an inf or NaN, and its position."""
    if not form.is_float:
        decode = _ARITHMETIC.decoder(form)

        def split_integer(bits: int) -> tuple[int, int]:
            mantissa, position, _ = decode(bits)
            return abs(mantissa), position

        return _inlined(split_integer)

    flips, fraction_bits = _flips(form), form.fraction_bits
    head_mask = len(flips) - 1
    exponents = np.arange(len(flips)) & form.special_exponent
    positions = (np.maximum(exponents, 1) + form.position_offset).astype(np.uint16)

    def split_float(bits: int) -> tuple[int, np.int64]:
        head = (bits >> fraction_bits) & head_mask
        return bits ^ flips[head], np.int64(positions[head])

    return _inlined(split_float)


def _binned_dot(x_form: Format, y_form: Format) -> Method:
    load_x, split_x = bits_loader(x_form), _splitter(x_form)
    load_y, split_y = bits_loader(y_form), _splitter(y_form)
    add_term, deposit = _ARITHMETIC.term_adder((x_form, y_form)), _ARITHMETIC.deposit
    shift_mask = (1 << POSITION_SHIFT) - 1

    @_inlined
    def add_run(
        tally: int, scratch: int, x: int, y: int, count: int, x_step: int, y_step: int
    ) -> None:
        for index in range(count):
            x_bits, y_bits = load_x(x + index * x_step), load_y(y + index * y_step)
            left, x_position = split_x(x_bits)
            right, y_position = split_y(y_bits)
            if rarely((left | right) < 0):
                add_term(tally, load_x(x + index * x_step), load_y(y + index * y_step))
            else:
                position = x_position + y_position
                shifted = left << (position & shift_mask)
                signed = -right if (x_bits ^ y_bits) < 0 else right
                multiply_add(scratch, position >> POSITION_SHIFT, shifted, signed)

    @_called
    def empty_all(tally: int, scratch: int) -> None:
        for index in range(PRODUCT_BINS):
            words, position = scratch + 2 * WORD_BYTES * index, index << POSITION_SHIFT
            low, high = read(words, LOW_WORD), read(words, HIGH_WORD)
            if low | high:
                # The low word has no sign, so its top bit was taken for one.
                deposit(tally, low, position)
                deposit(tally, high, position + WORD_BITS)
                deposit(tally, 1 if low < 0 else 0, position + WORD_BITS)
                write(words, LOW_WORD, 0)
                write(words, HIGH_WORD, 0)

    return Method(add_run, empty_all, empty_all)
