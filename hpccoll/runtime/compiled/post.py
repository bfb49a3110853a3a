"""`post`: the CPython builtin that makes a whole collective on host arrays.

It reads the arrays, exchanges any counts, finds the program, packs, runs and unpacks. Counts,
lengths and strides are data, so none of them needs Python. That is called for a program that is
not yet cached, for an array of another library, and to take over a call that has to wait long.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from hpccoll.native import layout, post_layout
from hpccoll.native.entry_layout import C_INT_MASK, NO_ROOT
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    c_function,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import BRIEF_NANOSECONDS, WORD_BYTES, Program
from hpccoll.native.number_layout import INTEGER, INTEGER_LIMIT, PYTHON, REAL, Number
from hpccoll.native.post_layout import (
    DESCRIPTION_WORDS,
    DTYPE_WORD,
    HAS_COUNTS_WORD,
    NDIM_WORD,
    PICKLED,
    SHAPE_WORD,
    Collective,
    Form,
    NumberType,
    Post,
    PostArguments,
    Step,
)
from hpccoll.native.references import (
    NO_KEYWORDS,
    RAISED,
    apply,
    call_with_many,
    call_with_tuple,
    drop,
    has_succeeded,
    hold,
    new_tuple,
    pair,
    set_tuple_item,
)
from hpccoll.native.spans import DONE, EVEN, RAGGED, engine_at, program_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    IDLE,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    find_cached_program,
    is_free,
    keep_if_unfinished,
    list_item,
    list_size,
    long_as_address,
    new_long,
    process_at,
    run_for,
)
from hpccoll.runtime.compiled.operands import (
    NOT_AN_INTEGER,
    UNSUITED,
    are_alike,
    are_equal,
    array_of,
    can_hold,
    divide,
    dtype_of,
    fill,
    integer_of,
    is_dense,
    is_object,
    kept,
    list_of,
    may_overlap,
    move_pieces,
    new_result,
    post_at,
    read_counts,
    staging_for,
    total_of,
)

HAS_RAISED = -1  # in place of a status
ELEMENTS, JOIN, SPLIT = Form.ELEMENTS.value, Form.JOIN.value, Form.SPLIT.value
SCATTER, TRANSPOSE = Form.SCATTER.value, Form.TRANSPOSE.value
CHECKING, RUNNING, ON_NUMBER = Step.CHECKING.value, Step.RUNNING.value, Step.ON_NUMBER.value
FIRST_EXCHANGE, SECOND_EXCHANGE = Step.FIRST_EXCHANGE.value, Step.SECOND_EXCHANGE.value
WINDOW = layout.Cutting.WINDOW.value
PROGRAM_BYTES = ctypes.sizeof(Program)
WITHOUT_DETAIL = PostArguments.counts.offset // WORD_BYTES  # type: ignore[attr-defined]
REAL_OFFSET = Number.real.offset  # type: ignore[attr-defined]
OBJECT_HEADER_BYTES = object.__basicsize__  # a float's value follows it
MOST_BYTES = 2.0**60

arguments_at = accessor(PostArguments)
binding_at = accessor(post_layout.Binding)
collective_at = accessor(Collective)
number_at: Callable[[int], Any] = accessor(Number)
number_type_at = accessor(NumberType)
mix = compiled(post_layout.mix)
few_bits = compiled(post_layout.few_bits)
fetch_error = c_function("PyErr_Fetch")
normalise_error = c_function("PyErr_NormalizeException")
restore_error = c_function("PyErr_Restore")
sequence_item = c_function("PySequence_GetItem")
set_list_slice = c_function("PyList_SetSlice")


@compiled
def status_for(not_an_object: int) -> int:
    return HAS_RAISED if not_an_object == RAISED else DECLINED


@compiled
def look_up(post: Post, key: int, op: int, algorithm: int, dtype: int, elements: int) -> int:
    """Find the program, and on a miss have Python check the arguments and plan it."""
    entry, call = entry_at(post.entry), post.call
    call.cached = find_cached_program(entry, key, op, call.root, algorithm, dtype, elements)
    if call.cached != 0:
        return DONE
    operands = new_tuple(6)
    for index, operand in enumerate((key, op, algorithm, dtype)):
        set_tuple_item(operands, index, hold(operand))
    set_tuple_item(operands, 4, hold(entry.none) if call.root == NO_ROOT else new_long(call.root))
    set_tuple_item(operands, 5, new_long(elements))
    has_planned = has_succeeded(call_with_tuple(post.objects.plan, operands))
    drop(operands)
    if not has_planned:
        return HAS_RAISED
    call.cached = find_cached_program(entry, key, op, call.root, algorithm, dtype, elements)
    return DONE if call.cached != 0 else DECLINED


@compiled
def prepare(post: Post, given: PostArguments, elements: int) -> int:
    """Find the program for the call's data, and then read `out` if this rank needs it."""
    call = post.call
    status = look_up(post, given.collective, given.op, given.algorithm, call.dtype, elements)
    if status != DONE:
        return status
    cached = cached_program_at(call.cached)
    call.itemsize = cached.units_per_element * program_at(cached.program).itemsize
    if cached.has_output and call.out == 0 and given.out != entry_at(post.entry).none:
        out = array_of(post, given.out, post.objects.out_name)
        if not is_object(out):
            return status_for(out)
        call.out = out
    return DONE


@compiled
def run(post: Post, step: int, program: int, source: int, target: int, units: int) -> int:
    entry = entry_at(post.entry)
    if entry.is_queueing or engine_at(entry.engine).state != IDLE:
        return DECLINED  # a signal's handler has closed the group, from inside a callback
    post.call.step = step
    return run_for(entry, program, source, target, units, post.call.time_slice)


@compiled
def exchange(post: Post, collective: Collective, step: int, ours: int, theirs: int, n: int) -> int:
    """`n` is the bytes of a scatter's broadcast, and otherwise 1."""
    none = entry_at(post.entry).none
    status = look_up(post, collective.exchange, none, none, none, n)
    if status != DONE:
        return status
    cached = cached_program_at(post.call.cached)
    return run(post, step, cached.program, ours, theirs, n * cached.units_per_element)


@compiled
def header_with(post: Post, detail: int) -> Program:
    copy(address_of(post.header), cached_program_at(post.call.cached).program, PROGRAM_BYTES)
    post.header.signature ^= few_bits(detail)
    post.header.detail ^= detail
    return post.header


@compiled
def pack_and_run(post: Post, program: int, units: int, is_source_staged: bool) -> int:
    call = post.call
    cached = cached_program_at(call.cached)
    call.source = call.target = 0
    if cached.has_input:
        x = array_at(call.x)
        call.source = x.data
        if is_source_staged or not is_dense(x):
            call.source = staging_for(post, element_count(x) * call.itemsize, post.source_staging)
            if call.source == UNSUITED:
                return DECLINED
            move_pieces(post, x, call.split_axis, post.sent, call.source, True)
    if cached.has_output:
        out = array_at(call.out)
        call.target = out.data
        call.is_target_staged = call.concat_axis > 0 or not is_dense(out)
        if call.is_target_staged:
            is_elementwise = program_at(program).cutting == EVEN
            if is_elementwise and cached.has_input and call.source != array_at(call.x).data:
                call.target = call.source
            else:
                nbytes = element_count(out) * call.itemsize
                call.target = staging_for(post, nbytes, post.target_staging)
            if call.target == UNSUITED:
                return DECLINED
        is_adapted = call.out != call.result
        if is_adapted and not has_succeeded(apply(post.objects.note_write, hold(call.result))):
            return HAS_RAISED
    return run(post, RUNNING, program, call.source, call.target, units)


@compiled
def post_elements(post: Post, collective: Collective, given: PostArguments, detail: int) -> int:
    call, x = post.call, array_at(post.call.x)
    elements = element_count(x)
    status = prepare(post, given, elements)
    if status != DONE:
        return status
    cached = cached_program_at(call.cached)
    if cached.has_output:
        call.result = given.x if call.out == 0 else given.out
        call.out = call.out or call.x
        out = array_at(call.out)
        if not can_hold(post, out, elements):
            return DECLINED
        if call.out != call.x and may_overlap(x, out, call.itemsize) and not are_alike(x, out):
            return DECLINED
    elif collective.returns_input:
        call.result = given.x
    program = cached.program if detail == 0 else address_of(header_with(post, detail))
    return pack_and_run(post, program, elements * cached.units_per_element, False)


@compiled
def post_number(post: Post, given: PostArguments, number_type: NumberType) -> int:
    """See `calls/numbers.py`, which makes the first call of each kind, and settles unusual ones."""
    call, record = post.call, number_at(post.number)
    record.integer, record.imaginary, record.kinds = 0, 0.0, number_type.kinds
    if number_type.kinds & REAL:
        copy(post.number + REAL_OFFSET, given.x + OBJECT_HEADER_BYTES, WORD_BYTES)
    else:
        record.integer = integer_of(post, given.x)
        record.real = record.integer
        if abs(record.integer) >= INTEGER_LIMIT:
            return DECLINED
    entry, dtype = entry_at(post.entry), number_type.dtype
    call.cached = find_cached_program(
        entry, given.collective, given.op, call.root, given.algorithm, dtype, 1
    )
    if call.cached == 0:
        return DECLINED
    cached = cached_program_at(call.cached)
    status = run(
        post, ON_NUMBER, cached.program, post.number, post.number, cached.units_per_element
    )
    if (
        status != DONE
        or record.kinds | INTEGER != number_type.kinds | INTEGER
        or record.kinds == PYTHON
    ):
        return status or DECLINED
    call.result = kept(post, sequence_item(number_type.values, 0))
    return DONE


@compiled
def take_shape(post: Post, ndim: int, shape: int) -> None:
    """A scalar is one row."""
    post.call.ndim = max(ndim, 1)
    store(post.shape, 0, 1)
    copy(post.shape, shape, ndim * WORD_BYTES)


@compiled
def elements_beside(post: Post, axis: int) -> int:
    elements = 1
    for other in range(post.call.ndim):
        elements *= 1 if other == axis else load(post.shape, other)
    return elements


@compiled
def count_blocks(post: Post, collective: Collective, given: PostArguments) -> int:
    """Fill in the length of each rank's block, for a call that joins blocks."""
    rows = load(post.shape, 0)
    if given.counts == entry_at(post.entry).none:
        fill(post.sent, post.size, rows)
        return DONE
    if given.counts != post.objects.auto:
        is_read = read_counts(post, given.counts, post.sent)
        return DONE if is_read and load(post.sent, post.rank) == rows else DECLINED
    status = prepare(post, given, 0)
    if status != DONE:
        return status
    status = exchange(post, collective, FIRST_EXCHANGE, post.shape, post.received, 1)
    copy(post.sent, post.received, post.size * WORD_BYTES)
    return status


@compiled
def axis_of(post: Post, given: int) -> int:
    axis, ndim = integer_of(post, given), post.call.ndim
    return axis % ndim if -ndim <= axis < ndim else NOT_AN_INTEGER


@compiled
def count_pieces(post: Post, collective: Collective, given: PostArguments) -> int:
    """Fill in the lengths of a transpose's pieces, along its two axes."""
    call = post.call
    split, concat = axis_of(post, given.split_axis), axis_of(post, given.concat_axis)
    if min(split, concat) < 0 or not divide(post, given.counts, load(post.shape, split), post.sent):
        return DECLINED
    call.split_axis, call.concat_axis = split, concat
    if split == concat:
        copy(post.offered, post.sent, post.size * WORD_BYTES)
    else:
        fill(post.offered, post.size, load(post.shape, concat))
    if given.recv_counts != entry_at(post.entry).none:
        is_read = read_counts(post, given.recv_counts, post.received)
        is_own = load(post.received, post.rank) == load(post.offered, post.rank)
        return DONE if is_read and is_own else DECLINED
    status = prepare(post, given, 0)
    if status != DONE:
        return status
    return exchange(post, collective, FIRST_EXCHANGE, post.offered, post.received, 1)


@compiled
def describe_to_others(post: Post, given: PostArguments) -> bool:
    call, dtypes = post.call, post.objects.dtypes
    code = list_size(dtypes) - 1
    while code != PICKLED and list_item(dtypes, code) != call.dtype:
        code -= 1
    if code == PICKLED or call.x != given.x or SHAPE_WORD + call.ndim > DESCRIPTION_WORDS:
        return False
    store(post.description, DTYPE_WORD, code)
    store(post.description, HAS_COUNTS_WORD, given.counts != entry_at(post.entry).none)
    store(post.description, NDIM_WORD, call.ndim)
    copy(post.description + SHAPE_WORD * WORD_BYTES, post.shape, call.ndim * WORD_BYTES)
    copy(post.received, post.sent, post.size * WORD_BYTES)
    return True


@compiled
def learn_scatter(post: Post, collective: Collective, given: PostArguments) -> int:
    """Only the root knows the array, so it first describes it to the others."""
    call, none, description = post.call, entry_at(post.entry).none, post.description
    if call.root == post.rank:
        is_divided = divide(post, given.counts, load(post.shape, 0), post.sent)
        if not (is_divided and describe_to_others(post, given)):
            return DECLINED
    elif given.counts != none and not read_counts(post, given.counts, post.sent):
        return DECLINED
    status = prepare(post, given, 0)
    if status == DONE:
        nbytes = DESCRIPTION_WORDS * WORD_BYTES
        status = exchange(post, collective, FIRST_EXCHANGE, description, description, nbytes)
    if status != DONE or load(description, DTYPE_WORD) == PICKLED:
        return status or DECLINED
    call.dtype = list_item(post.objects.dtypes, load(description, DTYPE_WORD))
    take_shape(post, load(description, NDIM_WORD), description + SHAPE_WORD * WORD_BYTES)
    if load(description, HAS_COUNTS_WORD):
        nbytes = post.size * WORD_BYTES
        status = exchange(post, collective, SECOND_EXCHANGE, post.received, post.received, nbytes)
    else:
        divide(post, none, load(post.shape, 0), post.received)
    if given.counts == none:  # any that differ from the root's go ahead, and are a mismatch
        copy(post.sent, post.received, post.size * WORD_BYTES)
    return status


@compiled
def detail_of_blocks(post: Post, form: int) -> int:
    """Hash the lengths that all ranks must agree on, as `calls/rows.py` does."""
    call, detail = post.call, 1
    for axis in (call.split_axis, call.concat_axis):
        detail = mix(detail, axis)
    for axis in range(call.ndim):
        detail = mix(detail, 0 if axis == call.concat_axis else load(post.shape, axis))
    if form != TRANSPOSE or call.split_axis != call.concat_axis:
        for rank in range(post.size):
            detail = mix(detail, load(post.sent, rank))
    return detail


@compiled
def set_bounds(post: Post, bounds: int, lengths: int, units: int) -> int:
    """Return the longest block."""
    longest = 0
    store(bounds, 0, 0)
    for rank in range(post.size):
        store(bounds, rank + 1, load(bounds, rank) + load(lengths, rank) * units)
        longest = max(longest, load(lengths, rank) * units)
    return longest


@compiled
def post_blocks(post: Post, form: int, given: PostArguments) -> int:
    """Make a call whose counts are known."""
    call = post.call
    sent_beside = elements_beside(post, call.split_axis)
    total = total_of(post.sent, 0, post.size)
    if float(total) * sent_beside > MOST_BYTES:
        return DECLINED
    status = prepare(post, given, 0 if form == TRANSPOSE else total * sent_beside)
    if status != DONE:
        return status
    cached = cached_program_at(call.cached)
    header = header_with(post, detail_of_blocks(post, form))

    received = post.received if form == TRANSPOSE else post.sent
    store(post.shape, call.split_axis, load(post.sent, post.rank))
    received_beside = elements_beside(post, call.concat_axis)
    length = total_of(received, cached.first_output, cached.end_output)
    store(post.shape, call.concat_axis, length)
    if (
        max(float(total) * sent_beside, float(length) * received_beside) * call.itemsize
        > MOST_BYTES
    ):
        return DECLINED

    units = cached.units_per_element
    longest = set_bounds(post, post.input_bounds, post.sent, sent_beside * units)
    longest = max(longest, set_bounds(post, post.output_bounds, received, received_beside * units))
    all_units = load(post.output_bounds, post.size)
    header.input_bounds, header.output_bounds = post.input_bounds, post.output_bounds
    header.input_origin = load(post.input_bounds, cached.first_input)
    header.output_origin = load(post.output_bounds, cached.first_output)
    header.agreed_bytes = 0 if header.cutting == RAGGED else all_units * header.itemsize

    is_source_staged = call.split_axis > 0
    if cached.has_output:
        status = choose_result(post, given, length * received_beside)
        if status != DONE:
            return status
        if cached.has_input and may_overlap(array_at(call.x), array_at(call.out), call.itemsize):
            own_start = 0 if form == TRANSPOSE else load(post.input_bounds, post.rank)
            if not is_own_block(post, own_start * header.itemsize):
                return DECLINED
            is_source_staged = True
    covered = all_units if header.cutting == WINDOW else longest
    status = pack_and_run(post, address_of(header), covered, is_source_staged)
    if call.step == RUNNING and form != TRANSPOSE:
        copy(post.received, post.sent, post.size * WORD_BYTES)  # for `return_counts`
    return status


@compiled
def choose_result(post: Post, given: PostArguments, elements: int) -> int:
    call = post.call
    if call.out != 0:
        call.result = given.out
        out = array_at(call.out)
        has_shape = out.ndim & C_INT_MASK == call.ndim and are_equal(
            out.shape, post.shape, call.ndim
        )
        can_be_cut = call.concat_axis == 0 or has_shape or is_dense(out)
        return DONE if can_be_cut and can_hold(post, out, elements) else DECLINED
    result = new_result(post, 0 if call.x in (0, given.x) else given.x)
    out_address = array_of(post, result, post.objects.out_name) if is_object(result) else result
    if not is_object(out_address):
        return status_for(out_address)
    call.result, call.out = result, out_address
    return DONE


@compiled
def is_own_block(post: Post, offset: int) -> bool:
    """`out` may be `x`, and one of the two may be this rank's own block of the other."""
    x, out = array_at(post.call.x), array_at(post.call.out)
    if are_alike(x, out):
        return True
    distance = x.data - out.data if element_count(x) < element_count(out) else out.data - x.data
    return distance == offset and is_dense(x) and is_dense(out)


@compiled
def find_collective(post: Post, name: int) -> int:
    for index in range(post.collective_count):
        if collective_at(post.collectives, index).name == name:
            return address_of(collective_at(post.collectives, index))
    return 0


@compiled
def begin(post: Post, given: PostArguments) -> bool:
    call, objects, entry = post.call, post.objects, entry_at(post.entry)
    call.step = CHECKING
    call.x = call.out = call.split_axis = call.concat_axis = 0
    call.is_target_staged = call.returns_counts = False
    call.result, call.dtype = entry.none, objects.byte
    is_async = given.async_op == objects.true
    call.time_slice = BRIEF_NANOSECONDS if is_async else process_at(entry.process).time_slice
    call.root = NO_ROOT if given.root == entry.none else integer_of(post, given.root)
    return (is_async or given.async_op == objects.false) and (
        call.root >= 0 or given.root == entry.none
    )


@compiled
def try_post(post: Post, collective: Collective, given: PostArguments, count: int) -> int:
    call, objects, form = post.call, post.objects, collective.form
    if not begin(post, given):
        return DECLINED
    if collective.takes_numbers and given.out == entry_at(post.entry).none:
        for index in range(post.number_type_count):
            number_type = number_type_at(post.number_types, index)
            if number_type.type == array_at(given.x).type:
                return post_number(post, given, number_type)
    # A plan has had its scatter described, and gives all ranks an `x` of the root's shape.
    is_undescribed = form == SCATTER and given.recv_counts == entry_at(post.entry).none
    if not is_undescribed or call.root == post.rank:
        x = array_of(post, given.x, objects.x_name)
        if not is_object(x):
            return status_for(x)
        call.x, call.dtype = x, dtype_of(post, array_at(x))
    if form == ELEMENTS:
        detail = long_as_address(given.counts) if count > WITHOUT_DETAIL else 0
        return post_elements(post, collective, given, detail)

    if given.return_counts not in (objects.true, objects.false):
        return DECLINED
    call.returns_counts = given.return_counts == objects.true
    if call.x != 0:
        take_shape(post, array_at(call.x).ndim & C_INT_MASK, array_at(call.x).shape)
    if form == JOIN:
        status = count_blocks(post, collective, given)
    elif form == TRANSPOSE:
        status = count_pieces(post, collective, given)
    elif is_undescribed:
        status = learn_scatter(post, collective, given)
    else:
        status = DONE if divide(post, given.counts, load(post.shape, 0), post.sent) else DECLINED
    return post_blocks(post, form, given) if status == DONE else status


@compiled
def release(post: Post) -> None:
    entry_at(post.entry).is_posting = False
    if list_size(post.objects.held) > 0:
        set_list_slice(post.objects.held, 0, list_size(post.objects.held), 0)


@compiled
def conclude(post: Post) -> int:
    """Unpack a call that has run, and return its result."""
    call, none = post.call, entry_at(post.entry).none
    identity = cached_program_at(call.cached).identity
    if identity != 0:
        for index in range(element_count(array_at(call.out))):
            copy(call.target + index * call.itemsize, identity, call.itemsize)
    if call.is_target_staged:
        move_pieces(post, array_at(call.out), call.concat_axis, post.received, call.target, False)
    result = hold(call.result)
    if call.returns_counts:
        result = pair(result, hold(none) if result == none else list_of(post.received, post.size))
    release(post)
    return result


@compiled
def report_error(post: Post) -> None:
    """Tell Python of the exception that is set, and leave it set."""
    kind, error, trace = two_stack_words(), two_stack_words(), two_stack_words()
    fetch_error(kind, error, trace)
    normalise_error(kind, error, trace)
    has_sent = post.call.step != CHECKING
    if not has_sent:
        release(post)
    operands = pair(
        hold(load(error, 0)), hold(post.objects.true if has_sent else post.objects.false)
    )
    if has_succeeded(call_with_tuple(post.objects.on_error, operands)):
        restore_error(load(kind, 0), load(error, 0), load(trace, 0))
    drop(operands)


@compiled
def finish(post: Post, collective: Collective, arguments: int, count: int, status: int) -> int:
    """Return the result of a call that has not been declined, or its `Work`."""
    entry, given = entry_at(post.entry), arguments_at(arguments)
    if collective.returns_nothing:
        post.call.result = entry.none
    if status == DONE:
        is_async = given.async_op == post.objects.true
        return apply(post.objects.finished, conclude(post)) if is_async else conclude(post)
    result = RAISED
    if status != HAS_RAISED:
        post.call.status = DONE if status == DECLINED else status
        keep_if_unfinished(entry, post.call.status, given.x, given.out)
        result = call_with_many(post.objects.go_on, arguments, count, NO_KEYWORDS)
    if result == RAISED and entry.is_posting and not entry.is_queueing:
        report_error(post)
    return result


def post(bound_to: int, arguments: int, count: int) -> int:
    """post(*PostArguments) returns the call's result, or its `Work`."""
    binding = binding_at(long_as_address(bound_to))
    state, given = post_at(binding.post), arguments_at(arguments)
    entry, found = entry_at(state.entry), find_collective(state, given.collective)
    if found != 0 and is_free(entry):
        entry.is_posting = True
        status = try_post(state, collective_at(found), given, count)
        if status != DECLINED or state.call.step != CHECKING:
            return finish(state, collective_at(found), arguments, count, status)
        release(state)
    if binding.fallback == 0:
        return hold(state.objects.declined)
    return call_with_many(binding.fallback, arguments, count, NO_KEYWORDS)


def conclude_later(bound_to: int, _arguments: int, _count: int) -> int:
    """The same as `conclude`, for a call whose wait Python has taken over."""
    return conclude(post_at(binding_at(long_as_address(bound_to)).post))
