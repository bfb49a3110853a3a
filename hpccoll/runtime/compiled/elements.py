"""The steps of a collective on elements or on a number, and of an exchange with neighbours."""

import ctypes
from collections.abc import Callable
from typing import Any

from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    c_function,
    compiled,
    copy,
    load,
)
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.message_layout import Neighbourhood
from hpccoll.native.post_layout import (
    ARRAY_WRITEABLE,
    C_INT_MASK,
    COMPLEX,
    INTEGER,
    INTEGER_LIMIT,
    PYTHON,
    REAL,
    Form,
    Number,
    NumberType,
    PostedRequest,
    Step,
)
from hpccoll.native.spans import DONE, WAITING
from hpccoll.runtime.compiled.collectives import (
    BEGIN,
    DESCRIBE,
    ON_ARRAYS,
    begin_on_arrays,
    collective_at,
    end_on_arrays,
    header_with,
    look_up,
    prepare,
    read_x,
    request_at,
    set_step,
    stage,
)
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    long_as_address,
)
from hpccoll.runtime.compiled.operands import (
    are_alike,
    are_equal,
    can_hold,
    integer_of,
    kept,
    may_overlap,
    post_at,
)

NEIGHBOURS, ON_NUMBER = Form.NEIGHBOURS.value, Step.ON_NUMBER.value
NUMBER_BYTES = ctypes.sizeof(Number)
REAL_OFFSET = Number.real.offset  # type: ignore[attr-defined]
OBJECT_HEADER_BYTES = object.__basicsize__  # a float's value follows it
WATCHED_WORDS = 4  # before the shape

neighbourhood_at = accessor(Neighbourhood)
number_at: Callable[[int], Any] = accessor(Number)
number_type_at = accessor(NumberType)
sequence_item = c_function("PySequence_GetItem")


@compiled
def describe_elements(request: PostedRequest) -> int:
    given, x = request.given, array_at(request.x)
    elements = element_count(x)
    status = prepare(request, elements)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    if cached.has_output:
        request.result = given.x if request.out == 0 else given.out
        request.out = request.out or request.x
        out = array_at(request.out)
        if not can_hold(request, out, elements):
            return DECLINED
        is_apart = request.out == request.x or not may_overlap(x, out, request.itemsize)
        if not (is_apart or are_alike(x, out)):
            return DECLINED
    elif collective_at(request.collective).returns_input:
        request.result = given.x
    program = address_of(header_with(request, 0)) if request.detail else cached.program
    return stage(request, program, elements * cached.units_per_element)


@compiled
def describe_barrier(request: PostedRequest) -> int:
    """It has no arrays to read, check or stage."""
    given = request.given
    status = look_up(request, given.collective, given.op, given.algorithm, request.objects.byte, 0)
    if status != DONE:
        return status
    request.source = request.target = address_of(request.number)  # any address will do
    return set_step(request, ON_ARRAYS, cached_program_at(request.cached).program, 0)


@compiled
def describe_number(request: PostedRequest, number_type: NumberType) -> int:
    """See `calls/numbers.py`, which settles the unusual ones."""
    given, address = request.given, address_of(request.number)
    record = number_at(address)
    record.integer, record.imaginary, record.kinds = 0, 0.0, number_type.kinds
    if number_type.kinds & COMPLEX:
        copy(address + REAL_OFFSET, given.x + OBJECT_HEADER_BYTES, 2 * WORD_BYTES)
    elif number_type.kinds & REAL:
        copy(address + REAL_OFFSET, given.x + OBJECT_HEADER_BYTES, WORD_BYTES)
    else:
        is_true = given.x == request.objects.true
        record.integer = integer_of(request, given.x) if number_type.kinds & INTEGER else is_true
        record.real = record.integer
        if abs(record.integer) >= INTEGER_LIMIT:
            return DECLINED
    status = look_up(request, given.collective, given.op, given.algorithm, number_type.dtype, 1)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    request.number_type = address_of(number_type)
    request.source = request.target = address
    return set_step(request, ON_NUMBER, cached.program, cached.units_per_element)


@compiled
def read_number(request: PostedRequest) -> int:
    kinds, number_type = request.number.kinds, number_type_at(request.number_type)
    if kinds | INTEGER != number_type.kinds | INTEGER:
        return DECLINED
    if kinds == PYTHON:  # a bool, which a sum would have made an int, had it run a kernel
        request.result = request.objects.true if request.number.integer else request.objects.false
        return DONE if request.size > 1 else DECLINED
    copy(post_at(request.post).number, address_of(request.number), NUMBER_BYTES)
    request.result = kept(request, sequence_item(number_type.values, 0))
    return DONE


@compiled
def have_stayed(plan: Neighbourhood) -> bool:
    """Return whether the arrays are still those that the plan's tables were made for."""
    words = plan.watched
    for _ in range(plan.watched_count):
        array, ndim = array_at(load(words, 0)), load(words, 3)
        is_same = array.data == load(words, 1) and array.dtype == load(words, 2)
        if not (is_same and array.ndim & C_INT_MASK == ndim and array.flags & ARRAY_WRITEABLE):
            return False
        shape = words + WATCHED_WORDS * WORD_BYTES
        strides = shape + ndim * WORD_BYTES
        if not (are_equal(array.shape, shape, ndim) and are_equal(array.strides, strides, ndim)):
            return False
        words = strides + ndim * WORD_BYTES
    return True


@compiled
def describe_neighbours(request: PostedRequest) -> int:
    """`op` is the address of a `Neighbourhood`, `x` is its owner, and `out` is the result."""
    request.step, request.program = ON_ARRAYS, long_as_address(request.given.op)
    request.nbytes = neighbourhood_at(request.program).sent_bytes
    request.result, request.has_begun = request.given.out, False
    return WAITING if have_stayed(neighbourhood_at(request.program)) else DECLINED


@compiled
def describe(request: PostedRequest) -> int:
    given, post = request.given, post_at(request.post)
    collective = collective_at(request.collective)
    if collective.form == NEIGHBOURS:
        return describe_neighbours(request)
    if collective.is_barrier:
        return describe_barrier(request)
    entry = entry_at(request.entry)
    may_be_number = array_at(given.x).type != entry.ndarray and given.out == entry.none
    if collective.takes_numbers and may_be_number:
        for index in range(post.number_type_count):
            if number_type_at(post.number_types, index).type == array_at(given.x).type:
                return describe_number(request, number_type_at(post.number_types, index))
    request.takes_gpu = True
    status = read_x(request)
    return describe_elements(request) if status == DONE else status


@compiled
def begin_step(request: PostedRequest) -> None:
    if collective_at(request.collective).form == NEIGHBOURS:
        neighbourhood_at(request.program).stays = request.given.async_op != request.objects.true
    else:
        begin_on_arrays(request)


@compiled
def end_step(request: PostedRequest) -> int:
    collective = collective_at(request.collective)
    if collective.form == NEIGHBOURS:
        return DONE
    if request.step == ON_NUMBER:
        return read_number(request)
    identity = cached_program_at(request.cached).identity
    if identity != 0 and not request.is_on_gpu:
        for index in range(element_count(array_at(request.out))):
            copy(request.target + index * request.itemsize, identity, request.itemsize)
    end_on_arrays(request)
    return DONE


def take_stage(address: int, stage: int) -> int:
    request = request_at(address)
    if stage == DESCRIBE:
        return describe(request)
    if stage == BEGIN:
        begin_step(request)
        return WAITING
    return end_step(request)
