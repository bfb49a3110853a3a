"""The steps of an `all_reduce_many`: checks its arrays, and packs and unpacks their buckets."""

from hpccoll.native.intrinsics import (
    address_of,
    c_function,
    compiled,
    load,
    store,
)
from hpccoll.native.layout import BUCKET_BYTES
from hpccoll.native.post_layout import (
    PostedRequest,
)
from hpccoll.native.references import (
    has_succeeded,
    hold,
    new_list,
    result_of_method,
    set_list_item,
)
from hpccoll.native.spans import DONE, WAITING, copy_payload
from hpccoll.runtime.compiled.collectives import (
    BEGIN,
    DESCRIBE,
    ON_ARRAYS,
    begin_program,
    header_with,
    prepare,
    request_at,
    set_step,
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
    new_long,
)
from hpccoll.runtime.compiled.operands import (
    HAS_RAISED,
    UNSUITED,
    array_of,
    bounds_of,
    can_hold,
    dtype_of,
    is_dense,
    is_object,
    is_tensor,
    kept,
    move_pieces,
    new_ndarray,
    note_write,
    post_at,
    staging_for,
    status_for,
)

as_list = c_function("PySequence_List")


@compiled
def read_members(request: PostedRequest) -> int:
    """Make `members` a list of arrays of one dtype, and `listed` one of what was given."""
    given, objects = request.given, request.objects
    if array_at(given.x).type not in (objects.list, objects.tuple):
        return DECLINED
    request.listed = kept(request, as_list(given.x))
    count = list_size(request.listed)
    request.members = kept(request, new_list(count))
    unnamed = entry_at(request.entry).none
    for index in range(count):
        set_list_item(request.members, index, hold(unnamed))
    for index in range(count):
        each = list_item(request.listed, index)
        array = array_of(request, each, unnamed)
        if not is_object(array):
            return status_for(array)
        if index == 0:
            request.dtype = dtype_of(request, array_at(array))
        if not can_hold(request, array_at(array), element_count(array_at(array))):
            return DECLINED
        if given.async_op == objects.true and is_tensor(request, each, array):
            return DECLINED  # a job looks after tensors that move
        set_list_item(request.members, index, hold(array))
    return DONE if count > 0 else DECLINED


@compiled
def claim_members(request: PostedRequest) -> int:
    """Decline arrays that may overlap, and otherwise tell autograd of the writes."""
    count, objects = list_size(request.members), request.objects
    starts = new_ndarray(request, new_long(count), objects.int64)
    stops = new_ndarray(request, new_long(count), objects.int64)
    if not (is_object(starts) and is_object(stops)):
        return DECLINED
    for index in range(count):
        start, stop = bounds_of(array_at(list_item(request.members, index)), request.itemsize)
        store(array_at(starts).data, index, start)
        store(array_at(stops).data, index, stop)
    for bounds in (starts, stops):
        if not has_succeeded(result_of_method(bounds, objects.sort_name)):
            return HAS_RAISED
    for index in range(1, count):
        if load(array_at(starts).data, index) < load(array_at(stops).data, index - 1):
            return DECLINED
    for index in range(count):
        given, array = list_item(request.listed, index), list_item(request.members, index)
        if note_write(request, given, array) != DONE:
            return HAS_RAISED
    return DONE


@compiled
def move_members(request: PostedRequest, is_packing: bool) -> None:
    flat = request.source
    for index in range(request.first_member, request.end_member):
        array = array_at(list_item(request.members, index))
        nbytes = element_count(array) * request.itemsize
        if not is_dense(array):
            move_pieces(request, array, 0, 0, flat, is_packing)
        elif is_packing:
            copy_payload(flat, array.data, nbytes, False)
        else:
            copy_payload(array.data, flat, nbytes, False)
        flat += nbytes


@compiled
def describe_next_bucket(request: PostedRequest) -> int:
    """Take as many arrays as fit, but at least one."""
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
def describe(request: PostedRequest) -> int:
    """A plan passes a copy of its list, and as `out` the list to return."""
    given = request.given
    is_plan = given.out != entry_at(request.entry).none
    request.result = kept(request, hold(given.out if is_plan else given.x))
    given.out, request.end_member = entry_at(request.entry).none, 0
    status = read_members(request)
    if status == DONE:
        status = prepare(request, 0)
    if status == DONE and not request.is_for_job:  # which can tell interleaving from overlap
        status = claim_members(request)
    return describe_next_bucket(request) if status == DONE else status


@compiled
def begin_step(request: PostedRequest) -> None:
    begin_program(request)
    if request.is_source_staged:
        move_members(request, True)


@compiled
def end_step(request: PostedRequest) -> int:
    if request.is_source_staged:
        move_members(request, False)
    is_last = request.end_member == list_size(request.members)
    return DONE if is_last else describe_next_bucket(request)


def take_stage(address: int, stage: int) -> int:
    request = request_at(address)
    if stage == DESCRIBE:
        return describe(request)
    if stage == BEGIN:
        begin_step(request)
        return WAITING
    return end_step(request)
