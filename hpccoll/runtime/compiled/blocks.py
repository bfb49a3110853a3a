"""The steps of a collective on blocks of rows: any exchange of counts, and then the data."""

import ctypes

from hpccoll.native import layout
from hpccoll.native.intrinsics import (
    address_of,
    compiled,
    copy,
    load,
    store,
)
from hpccoll.native.layout import MOST_LOOPS, WORD_BYTES
from hpccoll.native.packer import LOOPS_OFFSET, loop_at, plan_loops
from hpccoll.native.post_layout import (
    C_INT_MASK,
    DESCRIPTION_WORDS,
    DTYPE_WORD,
    FLAGS_WORD,
    HAS_COUNTS,
    IS_TENSOR,
    NDIM_WORD,
    PICKLED,
    SHAPE_WORD,
    Form,
    PostedRequest,
    Step,
)
from hpccoll.native.references import (
    apply_to_pair,
    hold,
    pair,
    tuple_item,
)
from hpccoll.native.spans import DONE, RAGGED, WAITING, box_at
from hpccoll.runtime.compiled.collectives import (
    BEGIN,
    DESCRIBE,
    ON_ARRAYS,
    begin_on_arrays,
    begin_program,
    collective_at,
    end_on_arrays,
    header_with,
    look_up,
    prepare,
    read_x,
    request_at,
    set_step,
    stage,
    suits_gpu,
)
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    array_at,
    cached_program_at,
    element_count,
    entry_at,
    list_item,
    list_size,
    mix,
)
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
    NOT_AN_INTEGER,
    are_alike,
    are_equal,
    array_of,
    can_hold,
    divide,
    fill,
    integer_of,
    is_dense,
    is_object,
    is_tensor,
    kept,
    list_of,
    may_overlap,
    new_result,
    note_streams,
    read_counts,
    set_dense_strides,
    status_for,
    total_of,
    tuple_of,
)

JOIN, SCATTER, TRANSPOSE = Form.JOIN.value, Form.SCATTER.value, Form.TRANSPOSE.value
FIRST_EXCHANGE, SECOND_EXCHANGE = Step.FIRST_EXCHANGE.value, Step.SECOND_EXCHANGE.value
WINDOW = layout.Cutting.WINDOW.value
BOX_BYTES = ctypes.sizeof(layout.Box)
MOST_BYTES = 2.0**60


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
def describe_to_others(request: PostedRequest) -> None:
    dtypes = request.objects.dtypes
    code = list_size(dtypes) - 1
    while code != PICKLED and list_item(dtypes, code) != request.dtype:
        code -= 1
    has_room = SHAPE_WORD + request.ndim <= DESCRIPTION_WORDS
    if code == PICKLED or request.is_for_job or not has_room:
        store(request.description, DTYPE_WORD, PICKLED)
        return
    has_counts = request.given.counts != entry_at(request.entry).none
    store(request.description, DTYPE_WORD, code)
    flags = HAS_COUNTS * has_counts | IS_TENSOR * request.returns_tensor
    store(request.description, FLAGS_WORD, flags)
    store(request.description, NDIM_WORD, request.ndim)
    copy(request.description + SHAPE_WORD * WORD_BYTES, request.shape, request.ndim * WORD_BYTES)
    copy(request.received, request.sent, request.size * WORD_BYTES)


@compiled
def announce_scatter(request: PostedRequest) -> int:
    """Only the root knows the array, so it first describes it to the others."""
    counts, description = request.given.counts, request.description
    if request.root == request.rank:
        if not divide(request, counts, load(request.shape, 0), request.sent):
            return DECLINED
        describe_to_others(request)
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
    """Hash the lengths that all ranks must agree on."""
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
    if request.stops_at_counts or float(total) * sent_beside > MOST_BYTES:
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
        elif header.takes_boxes and suits_boxes(request):
            request.boxes_bytes = request.size * BOX_BYTES
    covered = all_units if header.cutting == WINDOW else longest
    return stage(request, address_of(header), covered)


@compiled
def can_be_cut(request: PostedRequest) -> bool:
    """Return whether `out` has the result's axes, or can be taken to."""
    out = array_at(request.out)
    has_axes = out.ndim & C_INT_MASK == request.ndim
    return is_dense(out) or (has_axes and are_equal(out.shape, request.shape, request.ndim))


@compiled
def suits_boxes(request: PostedRequest) -> bool:
    return 0 < array_at(request.x).ndim & C_INT_MASK <= MOST_LOOPS and can_be_cut(request)


@compiled
def list_boxes(
    request: PostedRequest,
    address: int,
    shape: int,
    strides: int,
    axis: int,
    lengths: int,
    boxes: int,
) -> None:
    """Describe an array's pieces along `axis`."""
    copy(request.box, shape, request.ndim * WORD_BYTES)
    for rank in range(request.size):
        store(request.box, axis, load(lengths, rank))
        box = box_at(boxes, rank)
        box.address, request.line.run_bytes = address, request.itemsize
        box.loop_count = plan_loops(request.loops, request.ndim, request.box, strides, request.line)
        box.run_bytes = request.line.run_bytes
        for level in range(box.loop_count):
            loop = loop_at(request.loops, level)
            store(address_of(box) + LOOPS_OFFSET, 2 * level, loop.length)
            store(address_of(box) + LOOPS_OFFSET, 2 * level + 1, loop.stride)
        address += load(lengths, rank) * load(strides, axis)


@compiled
def begin_on_boxes(request: PostedRequest) -> None:
    """The loop then packs and unpacks as it goes, which saves a pass over each array."""
    begin_program(request)
    header, x, out = request.header, array_at(request.x), array_at(request.out)
    if request.is_source_staged:
        header.input_boxes, request.source = request.source, 0
        axis, boxes = request.split_axis, header.input_boxes
        list_boxes(request, x.data, x.shape, x.strides, axis, request.sent, boxes)
    if request.is_target_staged:
        header.output_boxes, request.target = request.target, 0
        set_dense_strides(request)
        strides = request.strides if is_dense(out) else out.strides
        axis, boxes = request.concat_axis, header.output_boxes
        list_boxes(request, out.data, request.shape, strides, axis, request.received, boxes)
        request.is_target_staged = False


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
        fits = can_hold(request, array_at(request.out), elements)
        return DONE if fits and (request.concat_axis == 0 or can_be_cut(request)) else DECLINED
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
    given, objects, form = request.given, request.objects, collective_at(request.collective).form
    # A plan has had its scatter described, and gives all ranks an `x` of the root's shape.
    is_undescribed = form == SCATTER and given.recv_counts == entry_at(request.entry).none
    request.takes_gpu = form != SCATTER or request.is_for_job
    if is_undescribed and request.root != request.rank:
        status = DONE if note_streams(request) else HAS_RAISED
    else:
        status = read_x(request)
    if status != DONE:
        return status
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
    if request.boxes_bytes:
        begin_on_boxes(request)
    else:
        begin_on_arrays(request)


@compiled
def end_step(request: PostedRequest) -> int:
    form, none = collective_at(request.collective).form, entry_at(request.entry).none
    if request.step != ON_ARRAYS:
        if form == JOIN:
            copy(request.sent, request.received, request.size * WORD_BYTES)
        status = learn_scatter(request) if form == SCATTER else DONE
        return describe_blocks(request, form) if status == DONE else status
    end_on_arrays(request)
    if request.returns_counts:
        counts = request.received if form == TRANSPOSE else request.sent
        listed = hold(none) if request.result == none else list_of(counts, request.size)
        request.result = kept(request, pair(hold(request.result), listed))
    return DONE


def take_stage(address: int, stage: int) -> int:
    request = request_at(address)
    if stage == DESCRIBE:
        return describe(request)
    if stage == BEGIN:
        begin_step(request)
        return WAITING
    return end_step(request)
