"""A collective as a request: reads its arguments, and takes it from one step to the next.

A step is one run of a program. Counts, lengths and strides are data, so none of them needs Python.
That is called for a program that is not yet cached, and for an array of another library.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from hpccoll.native import layout, post_layout
from hpccoll.native.gpu_layout import GpuState
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    c_function,
    call,
    call_for_int,
    compiled,
    copy,
    load,
    store,
)
from hpccoll.native.layout import BUCKET_BYTES, WORD_BYTES, Program
from hpccoll.native.packer_layout import Neighbourhood
from hpccoll.native.post_layout import (
    ARRAY_WRITEABLE,
    C_INT_MASK,
    DESCRIPTION_WORDS,
    DTYPE_WORD,
    FLAGS_WORD,
    HAS_COUNTS,
    INTEGER,
    INTEGER_LIMIT,
    IS_TENSOR,
    NDIM_WORD,
    NO_ROOT,
    PICKLED,
    PYTHON,
    REAL,
    SHAPE_WORD,
    Form,
    Number,
    NumberType,
    PostedKind,
    PostedRequest,
    Step,
)
from hpccoll.native.references import (
    apply,
    apply_to_pair,
    call_with_tuple,
    drop,
    has_succeeded,
    hold,
    new_tuple,
    pair,
    set_list_item,
    set_tuple_item,
    tuple_item,
)
from hpccoll.native.spans import DONE, EVEN, RAGGED, WAITING, engine_at, program_at
from hpccoll.runtime.compiled import buckets
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    RUNNING,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    find_cached_program,
    list_item,
    list_size,
    long_as_address,
    new_long,
)
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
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
    is_tensor,
    kept,
    list_of,
    may_overlap,
    move_pieces,
    new_result,
    note_streams,
    note_write,
    post_at,
    read_counts,
    staging_for,
    status_for,
    total_of,
    tuple_of,
)

ELEMENTS, JOIN, SCATTER = Form.ELEMENTS.value, Form.JOIN.value, Form.SCATTER.value
TRANSPOSE, BUCKETS, NEIGHBOURS = Form.TRANSPOSE.value, Form.BUCKETS.value, Form.NEIGHBOURS.value
ON_ARRAYS, ON_NUMBER = Step.ON_ARRAYS.value, Step.ON_NUMBER.value
FIRST_EXCHANGE, SECOND_EXCHANGE = Step.FIRST_EXCHANGE.value, Step.SECOND_EXCHANGE.value
WINDOW = layout.Cutting.WINDOW.value
PROGRAM_BYTES, NUMBER_BYTES = ctypes.sizeof(Program), ctypes.sizeof(Number)
REAL_OFFSET = Number.real.offset  # type: ignore[attr-defined]
OBJECT_HEADER_BYTES = object.__basicsize__  # a float's value follows it
GPU_ACQUIRE, GPU_RESTORE = layout.Opcode.GPU_ACQUIRE.value, layout.Opcode.GPU_RESTORE.value
PER_THREAD_STREAM = 2  # it names another stream in the thread that may end an exchange
WATCHED_WORDS = 4  # before the shape
MOST_BYTES = 2.0**60

collective_at = accessor(PostedKind)
gpu_at = accessor(GpuState)
neighbourhood_at = accessor(Neighbourhood)
number_at: Callable[[int], Any] = accessor(Number)
number_type_at = accessor(NumberType)
mix = compiled(post_layout.mix)
few_bits = compiled(post_layout.few_bits)
sequence_item = c_function("PySequence_GetItem")


@compiled
def find(request: PostedRequest, key: int, op: int, algorithm: int, dtype: int, n: int) -> bool:
    entry = entry_at(request.entry)
    request.cached = find_cached_program(entry, key, op, request.root, algorithm, dtype, n)
    if request.cached != 0:  # a later post may clear the cache
        set_list_item(request.held, 0, hold(cached_program_at(request.cached).owner))
    return request.cached != 0


@compiled
def look_up(
    request: PostedRequest, key: int, op: int, algorithm: int, dtype: int, elements: int
) -> int:
    """Find the program, and on a miss have Python check the arguments and plan it."""
    if find(request, key, op, algorithm, dtype, elements):
        return DONE
    none = entry_at(request.entry).none
    operands = new_tuple(6)
    for index, operand in enumerate((key, op, algorithm, dtype)):
        set_tuple_item(operands, index, hold(operand))
    set_tuple_item(operands, 4, hold(none) if request.root == NO_ROOT else new_long(request.root))
    set_tuple_item(operands, 5, new_long(elements))
    has_planned = has_succeeded(call_with_tuple(request.objects.plan, operands))
    drop(operands)
    if not has_planned:
        return HAS_RAISED
    return DONE if find(request, key, op, algorithm, dtype, elements) else DECLINED


@compiled
def prepare(request: PostedRequest, elements: int) -> int:
    """Find the program for the call's data, and then read `out` if this rank needs it."""
    given, is_on_gpu = request.given, request.is_on_gpu
    key = collective_at(request.collective).on_gpu if is_on_gpu else given.collective
    status = look_up(request, key, given.op, given.algorithm, request.dtype, elements)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    request.itemsize = cached.units_per_element * program_at(cached.program).itemsize
    if cached.has_output and request.out == 0 and request.given.out != entry_at(request.entry).none:
        out = array_of(request, request.given.out, request.objects.out_name)
        if not is_object(out):
            return status_for(out)
        if request.is_on_gpu != is_on_gpu:
            return DECLINED
        request.out = out
    return DONE


@compiled
def set_step(request: PostedRequest, step: int, program: int, units: int) -> int:
    request.step, request.program, request.units = step, program, units
    request.nbytes = units * program_at(program).itemsize
    request.has_begun = False
    return WAITING


@compiled
def exchange(request: PostedRequest, step: int, ours: int, theirs: int, n: int) -> int:
    """`n` is the bytes of a scatter's broadcast, and otherwise 1."""
    none, request.step = entry_at(request.entry).none, step
    if request.is_on_gpu and not suits_gpu(request):
        return DECLINED
    status = look_up(request, collective_at(request.collective).exchange, none, none, none, n)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    request.source, request.target = ours, theirs
    return set_step(request, step, cached.program, n * cached.units_per_element)


@compiled
def header_with(request: PostedRequest, detail: int) -> Program:
    copy(address_of(request.header), cached_program_at(request.cached).program, PROGRAM_BYTES)
    request.header.signature ^= few_bits(detail)
    request.header.detail ^= detail
    return request.header


@compiled
def suits_gpu(request: PostedRequest) -> bool:
    """The packer cannot reach a GPU's memory. Decline now: after an exchange, it is too late."""
    x = array_at(request.x)
    if request.out != 0 and request.out != request.x:
        out = array_at(request.out)
        is_in_place = collective_at(request.collective).form == ELEMENTS and are_alike(x, out)
        if not is_dense(out) or (may_overlap(x, out, request.itemsize) and not is_in_place):
            return False
    is_anywhere = request.stream != PER_THREAD_STREAM or request.step == ON_ARRAYS
    return is_dense(x) and request.split_axis == request.concat_axis == 0 and is_anywhere


@compiled
def follow_caller(request: PostedRequest) -> int:
    """Note what is queued on the caller's stream, which a new result's memory may be in use by."""
    cached, gpu_call = cached_program_at(request.cached), request.gpu_call
    request.step = ON_ARRAYS
    if not suits_gpu(request):
        return DECLINED
    if gpu_call.ready == 0:
        made = apply(request.objects.new_event, new_long(address_of(request)))
        if not has_succeeded(made):
            return HAS_RAISED
    gpu_call.input_bytes = gpu_call.output_bytes = 0
    if cached.has_input:
        gpu_call.input_bytes = element_count(array_at(request.x)) * request.itemsize
    if cached.has_output:
        gpu_call.output_bytes = element_count(array_at(request.out)) * request.itemsize
    engine = entry_at(request.entry).engine
    gpu = gpu_at(engine_at(engine).gpu)
    acquired = call(gpu.execute, engine, GPU_ACQUIRE, 0)
    code = call_for_int(gpu.driver.cuEventRecord, gpu_call.ready, request.stream)
    call(gpu.execute, engine, GPU_RESTORE, acquired)
    return DECLINED if code else DONE


@compiled
def stage(request: PostedRequest, program: int, units: int) -> int:
    """Choose where the program reads and writes. Nothing is packed before the request's turn."""
    post, cached = post_at(request.post), cached_program_at(request.cached)
    request.source = request.target = 0
    if cached.has_input:
        x = array_at(request.x)
        request.source = x.data
        request.is_source_staged |= not is_dense(x)
        if request.is_source_staged:
            nbytes = element_count(x) * request.itemsize
            request.source = staging_for(request, nbytes, post.source_staging)
    if cached.has_output:
        out = array_at(request.out)
        request.target = out.data
        request.is_target_staged = request.concat_axis > 0 or not is_dense(out)
        if request.is_target_staged:
            if request.is_source_staged and program_at(program).cutting == EVEN:
                request.target = request.source
            else:
                nbytes = element_count(out) * request.itemsize
                request.target = staging_for(request, nbytes, post.target_staging)
        if note_write(request, request.result, request.out) != DONE:
            return HAS_RAISED
    if UNSUITED in (request.source, request.target):
        return DECLINED
    status = follow_caller(request) if request.is_on_gpu else DONE
    return set_step(request, ON_ARRAYS, program, units) if status == DONE else status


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
    return stage(request, cached.program, elements * cached.units_per_element)


@compiled
def describe_number(request: PostedRequest, number_type: NumberType) -> int:
    """See `calls/numbers.py`, which makes the first call of each kind, and settles unusual ones."""
    given, address = request.given, address_of(request.number)
    record = number_at(address)
    record.integer, record.imaginary, record.kinds = 0, 0.0, number_type.kinds
    if number_type.kinds & REAL:
        copy(address + REAL_OFFSET, given.x + OBJECT_HEADER_BYTES, WORD_BYTES)
    else:
        record.integer = integer_of(request, given.x)
        record.real = record.integer
        if abs(record.integer) >= INTEGER_LIMIT:
            return DECLINED
    if not find(request, given.collective, given.op, given.algorithm, number_type.dtype, 1):
        return DECLINED
    cached = cached_program_at(request.cached)
    request.number_type = address_of(number_type)
    request.source = request.target = address
    return set_step(request, ON_NUMBER, cached.program, cached.units_per_element)


@compiled
def read_number(request: PostedRequest) -> int:
    kinds, number_type = request.number.kinds, number_type_at(request.number_type)
    if kinds | INTEGER != number_type.kinds | INTEGER or kinds == PYTHON:
        return DECLINED
    copy(post_at(request.post).number, address_of(request.number), NUMBER_BYTES)
    request.result = kept(request, sequence_item(number_type.values, 0))
    return DONE


@compiled
def describe_next_bucket(request: PostedRequest) -> int:
    """Take as many arrays as fit, but at least one. A job cuts and hashes alike."""
    members, capacity = request.members, BUCKET_BYTES // request.itemsize
    request.first_member = end = request.end_member
    elements, detail = 0, mix(1, list_size(members))
    while end < list_size(members):
        length = element_count(array_at(list_item(members, end)))
        if elements + length > capacity and end > request.first_member:
            break
        elements, detail, end = elements + length, mix(detail, length), end + 1
    request.end_member = end
    status = prepare(request, elements)
    if status != DONE:
        return status
    first = array_at(list_item(members, request.first_member))
    request.is_source_staged = end - request.first_member > 1 or not is_dense(first)
    request.source = post_at(request.post).bucket if request.is_source_staged else first.data
    if request.is_source_staged and elements > capacity:
        request.source = staging_for(request, elements * request.itemsize, 0)
    if request.source == UNSUITED:
        return DECLINED
    request.target = request.source
    units = elements * cached_program_at(request.cached).units_per_element
    return set_step(request, ON_ARRAYS, address_of(header_with(request, detail)), units)


@compiled
def describe_buckets(request: PostedRequest) -> int:
    """A plan passes a copy of its list, and as `out` the list to return."""
    given = request.given
    is_plan = given.out != entry_at(request.entry).none
    request.result = kept(request, hold(given.out if is_plan else given.x))
    given.out, request.end_member = entry_at(request.entry).none, 0
    status = buckets.read_members(request)
    if status == DONE:
        status = prepare(request, 0)
    if status == DONE:
        status = buckets.claim_members(request)
    return describe_next_bucket(request) if status == DONE else status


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
def take_shape(request: PostedRequest, ndim: int, shape: int) -> None:
    """A scalar is one row."""
    request.ndim = max(ndim, 1)
    store(request.shape, 0, 1)
    copy(request.shape, shape, ndim * WORD_BYTES)


@compiled
def elements_beside(request: PostedRequest, axis: int) -> int:
    elements = 1
    for other in range(request.ndim):
        elements *= 1 if other == axis else load(request.shape, other)
    return elements


@compiled
def count_blocks(request: PostedRequest) -> int:
    """Fill in the length of each rank's block, for a call that joins blocks."""
    rows = load(request.shape, 0)
    if request.given.counts == entry_at(request.entry).none:
        fill(request.sent, request.size, rows)
        return DONE
    if request.given.counts != request.objects.auto:
        is_read = read_counts(request, request.given.counts, request.sent)
        return DONE if is_read and load(request.sent, request.rank) == rows else DECLINED
    status = prepare(request, 0)
    if status != DONE:
        return status
    return exchange(request, FIRST_EXCHANGE, request.shape, request.received, 1)


@compiled
def axis_of(request: PostedRequest, given: int) -> int:
    axis, ndim = integer_of(request, given), request.ndim
    return axis % ndim if -ndim <= axis < ndim else NOT_AN_INTEGER


@compiled
def count_pieces(request: PostedRequest) -> int:
    """Fill in the lengths of a transpose's pieces, along its two axes."""
    given = request.given
    split, concat = axis_of(request, given.split_axis), axis_of(request, given.concat_axis)
    if min(split, concat) < 0:
        return DECLINED
    if not divide(request, given.counts, load(request.shape, split), request.sent):
        return DECLINED
    request.split_axis, request.concat_axis = split, concat
    if split == concat:
        copy(request.offered, request.sent, request.size * WORD_BYTES)
    else:
        fill(request.offered, request.size, load(request.shape, concat))
    if request.given.recv_counts != entry_at(request.entry).none:
        is_read = read_counts(request, request.given.recv_counts, request.received)
        is_own = load(request.received, request.rank) == load(request.offered, request.rank)
        return DONE if is_read and is_own else DECLINED
    status = prepare(request, 0)
    if status != DONE:
        return status
    return exchange(request, FIRST_EXCHANGE, request.offered, request.received, 1)


@compiled
def describe_to_others(request: PostedRequest) -> bool:
    dtypes = request.objects.dtypes
    code = list_size(dtypes) - 1
    while code != PICKLED and list_item(dtypes, code) != request.dtype:
        code -= 1
    has_room = SHAPE_WORD + request.ndim <= DESCRIPTION_WORDS
    if code == PICKLED or not has_room:
        return False
    has_counts = request.given.counts != entry_at(request.entry).none
    store(request.description, DTYPE_WORD, code)
    flags = HAS_COUNTS * has_counts | IS_TENSOR * request.returns_tensor
    store(request.description, FLAGS_WORD, flags)
    store(request.description, NDIM_WORD, request.ndim)
    copy(request.description + SHAPE_WORD * WORD_BYTES, request.shape, request.ndim * WORD_BYTES)
    copy(request.received, request.sent, request.size * WORD_BYTES)
    return True


@compiled
def announce_scatter(request: PostedRequest) -> int:
    """Only the root knows the array, so it first describes it to the others."""
    counts, description = request.given.counts, request.description
    if request.root == request.rank:
        is_divided = divide(request, counts, load(request.shape, 0), request.sent)
        if not (is_divided and describe_to_others(request)):
            return DECLINED
    elif counts != entry_at(request.entry).none and not read_counts(request, counts, request.sent):
        return DECLINED
    status = prepare(request, 0)
    if status != DONE:
        return status
    nbytes = DESCRIPTION_WORDS * WORD_BYTES
    return exchange(request, FIRST_EXCHANGE, description, description, nbytes)


@compiled
def learn_scatter(request: PostedRequest) -> int:
    none, description = entry_at(request.entry).none, request.description
    if request.step == FIRST_EXCHANGE:
        if load(description, DTYPE_WORD) == PICKLED:
            return DECLINED
        request.dtype = list_item(request.objects.dtypes, load(description, DTYPE_WORD))
        take_shape(request, load(description, NDIM_WORD), description + SHAPE_WORD * WORD_BYTES)
        request.returns_tensor = load(description, FLAGS_WORD) & IS_TENSOR != 0
        if load(description, FLAGS_WORD) & HAS_COUNTS:
            nbytes = request.size * WORD_BYTES
            return exchange(request, SECOND_EXCHANGE, request.received, request.received, nbytes)
        divide(request, none, load(request.shape, 0), request.received)
    if request.given.counts == none:  # any that differ from the root's go ahead, and are a mismatch
        copy(request.sent, request.received, request.size * WORD_BYTES)
    return DONE


@compiled
def detail_of_blocks(request: PostedRequest, form: int) -> int:
    """Hash the lengths that all ranks must agree on, as `calls/rows.py` does."""
    detail = 1
    for axis in (request.split_axis, request.concat_axis):
        detail = mix(detail, axis)
    for axis in range(request.ndim):
        detail = mix(detail, 0 if axis == request.concat_axis else load(request.shape, axis))
    if form != TRANSPOSE or request.split_axis != request.concat_axis:
        for rank in range(request.size):
            detail = mix(detail, load(request.sent, rank))
    return detail


@compiled
def set_bounds(request: PostedRequest, bounds: int, lengths: int, units: int) -> int:
    """Return the longest block."""
    longest = 0
    store(bounds, 0, 0)
    for rank in range(request.size):
        store(bounds, rank + 1, load(bounds, rank) + load(lengths, rank) * units)
        longest = max(longest, load(lengths, rank) * units)
    return longest


@compiled
def describe_blocks(request: PostedRequest, form: int) -> int:
    """The counts must be known."""
    sent_beside = elements_beside(request, request.split_axis)
    total = total_of(request.sent, 0, request.size)
    if float(total) * sent_beside > MOST_BYTES:
        return DECLINED
    status = prepare(request, 0 if form == TRANSPOSE else total * sent_beside)
    if status != DONE:
        return status
    cached = cached_program_at(request.cached)
    header = header_with(request, detail_of_blocks(request, form))

    received = request.received if form == TRANSPOSE else request.sent
    store(request.shape, request.split_axis, load(request.sent, request.rank))
    received_beside = elements_beside(request, request.concat_axis)
    length = total_of(received, cached.first_output, cached.end_output)
    store(request.shape, request.concat_axis, length)
    if (
        max(float(total) * sent_beside, float(length) * received_beside) * request.itemsize
        > MOST_BYTES
    ):
        return DECLINED

    units = cached.units_per_element
    longest = set_bounds(request, request.input_bounds, request.sent, sent_beside * units)
    longest = max(
        longest, set_bounds(request, request.output_bounds, received, received_beside * units)
    )
    all_units = load(request.output_bounds, request.size)
    header.input_bounds, header.output_bounds = request.input_bounds, request.output_bounds
    header.input_origin = load(request.input_bounds, cached.first_input)
    header.output_origin = load(request.output_bounds, cached.first_output)
    header.agreed_bytes = 0 if header.cutting == RAGGED else all_units * header.itemsize

    request.is_source_staged = request.split_axis > 0
    if cached.has_output:
        status = choose_result(request, length * received_beside)
        if status != DONE:
            return status
        if cached.has_input and may_overlap(
            array_at(request.x), array_at(request.out), request.itemsize
        ):
            own_start = 0 if form == TRANSPOSE else load(request.input_bounds, request.rank)
            if not is_own_block(request, own_start * header.itemsize):
                return DECLINED
            request.is_source_staged = True
    covered = all_units if header.cutting == WINDOW else longest
    return stage(request, address_of(header), covered)


@compiled
def choose_result_on_gpu(request: PostedRequest) -> int:
    like = pair(hold(request.given.x), hold(request.streams))
    layout_of_result = pair(tuple_of(request.shape, request.ndim), hold(request.dtype))
    made = kept(request, apply_to_pair(request.objects.new_gpu_array, like, layout_of_result))
    if not is_object(made):
        return HAS_RAISED
    request.result, request.out = tuple_item(made, 0), tuple_item(made, 1)
    return DONE


@compiled
def choose_result(request: PostedRequest, elements: int) -> int:
    if request.out != 0:
        request.result = request.given.out
        out = array_at(request.out)
        has_shape = out.ndim & C_INT_MASK == request.ndim and are_equal(
            out.shape, request.shape, request.ndim
        )
        can_be_cut = request.concat_axis == 0 or has_shape or is_dense(out)
        return DONE if can_be_cut and can_hold(request, out, elements) else DECLINED
    if request.is_on_gpu:
        return choose_result_on_gpu(request)
    result = new_result(request)
    out_address = (
        array_of(request, result, request.objects.out_name) if is_object(result) else result
    )
    if not is_object(out_address):
        return status_for(out_address)
    request.result, request.out = result, out_address
    return DONE


@compiled
def is_own_block(request: PostedRequest, offset: int) -> bool:
    """`out` may be `x`, and one of the two may be this rank's own block of the other."""
    x, out = array_at(request.x), array_at(request.out)
    if are_alike(x, out):
        return True
    distance = x.data - out.data if element_count(x) < element_count(out) else out.data - x.data
    return distance == offset and is_dense(x) and is_dense(out)


@compiled
def describe(request: PostedRequest) -> int:
    """Read the arguments, and set the first step. Return WAITING if that has been done."""
    given, objects, none = request.given, request.objects, entry_at(request.entry).none
    post, collective = post_at(request.post), collective_at(request.collective)
    form = collective.form
    request.split_axis = request.concat_axis = 0
    request.dtype = objects.byte
    request.root = NO_ROOT if given.root == none else integer_of(request, given.root)
    if request.root < 0 and given.root != none:
        return DECLINED
    if form == NEIGHBOURS:
        return describe_neighbours(request)
    if form == BUCKETS:
        return describe_buckets(request)
    if collective.takes_numbers and given.out == none:
        for index in range(post.number_type_count):
            if number_type_at(post.number_types, index).type == array_at(given.x).type:
                return describe_number(request, number_type_at(post.number_types, index))
    # A plan has had its scatter described, and gives all ranks an `x` of the root's shape.
    is_undescribed = form == SCATTER and given.recv_counts == none
    request.takes_gpu = form != SCATTER
    if is_undescribed and request.root != request.rank:
        if not note_streams(request):
            return HAS_RAISED
    else:
        x = array_of(request, given.x, objects.x_name)
        if not is_object(x):
            return status_for(x)
        request.x, request.dtype = x, dtype_of(request, array_at(x))
    if form == ELEMENTS:
        return describe_elements(request)

    if given.return_counts not in (objects.true, objects.false):
        return DECLINED
    request.returns_counts = given.return_counts == objects.true
    request.returns_tensor = is_tensor(request, given.x, request.x)
    if request.x != 0:
        take_shape(request, array_at(request.x).ndim & C_INT_MASK, array_at(request.x).shape)
    if form == JOIN:
        status = count_blocks(request)
    elif form == TRANSPOSE:
        status = count_pieces(request)
    elif is_undescribed:
        status = announce_scatter(request)
    else:
        is_divided = divide(request, given.counts, load(request.shape, 0), request.sent)
        status = DONE if is_divided else DECLINED
    return describe_blocks(request, form) if status == DONE else status


@compiled
def begin_step(request: PostedRequest) -> None:
    form = collective_at(request.collective).form
    if form == NEIGHBOURS:
        neighbourhood_at(request.program).stays = request.given.async_op != request.objects.true
        return
    engine_at(entry_at(request.entry).engine).state = RUNNING  # while the GIL keeps others out
    if request.is_on_gpu:
        gpu_at(engine_at(entry_at(request.entry).engine).gpu).call = address_of(request.gpu_call)
    if request.is_source_staged and form == BUCKETS:
        buckets.move_members(request, True)
    elif request.is_source_staged and cached_program_at(request.cached).has_input:
        x = array_at(request.x)
        move_pieces(request, x, request.split_axis, request.sent, request.source, True)


@compiled
def end_step(request: PostedRequest) -> int:
    """Return DONE, or WAITING if there is another step."""
    collective = collective_at(request.collective)
    form = collective.form
    if form == NEIGHBOURS:
        return DONE
    if request.step == ON_NUMBER:
        return read_number(request)
    if request.step != ON_ARRAYS:
        if form == JOIN:
            copy(request.sent, request.received, request.size * WORD_BYTES)
        status = learn_scatter(request) if form == SCATTER else DONE
        return describe_blocks(request, form) if status == DONE else status
    if form == BUCKETS:
        if request.is_source_staged:
            buckets.move_members(request, False)
        is_last = request.end_member == list_size(request.members)
        return DONE if is_last else describe_next_bucket(request)

    identity, none = cached_program_at(request.cached).identity, entry_at(request.entry).none
    if identity != 0:
        for index in range(element_count(array_at(request.out))):
            copy(request.target + index * request.itemsize, identity, request.itemsize)
    if request.is_target_staged:
        out = array_at(request.out)
        move_pieces(request, out, request.concat_axis, request.received, request.target, False)
    if collective.returns_nothing:
        request.result = none
    if request.returns_counts:
        counts = request.received if form == TRANSPOSE else request.sent
        listed = hold(none) if request.result == none else list_of(counts, request.size)
        request.result = kept(request, pair(hold(request.result), listed))
    return DONE
