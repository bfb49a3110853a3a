"""The arguments of `post`: reads arrays and counts, makes results, and packs and unpacks.

Whatever might be an error is declined, so that Python finds and words it.
"""

from hpccoll.native import post_layout
from hpccoll.native.intrinsics import (
    accessor,
    c_function,
    call,
    call_for_int,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import WORD_BYTES
from hpccoll.native.packer import copy_box, plan_loops
from hpccoll.native.post_layout import (
    ARRAY_WRITEABLE,
    C_INT_MASK,
    DLPACK_CPU,
    DTYPES_PER_CODE,
    MOST_KEPT_STAGING_BYTES,
    STAGING_BYTES,
    SWAPPED,
    ArrayHeader,
    DLTensor,
    Objects,
    PostedRequest,
    TensorApi,
)
from hpccoll.native.references import (
    NO_KEYWORDS,
    RAISED,
    apply,
    apply_to_pair,
    call_with_many,
    drop,
    has_succeeded,
    hold,
    new_list,
    new_tuple,
    result_of_method,
    set_list_item,
    set_tuple_item,
    tuple_item,
    tuple_size,
)
from hpccoll.native.spans import DONE
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    LONG_CALL_BYTES,
    PLAIN,
    acquire_gil,
    array_at,
    element_count,
    entry_at,
    list_append,
    list_item,
    list_size,
    long_as_address,
    long_as_long,
    new_long,
    release_gil,
)

NO_VIEW = 0
C_ORDER = NO_BASE = 0
BITS_PER_BYTE = 8

api_at = accessor(TensorApi)
tensor_at = accessor(DLTensor)
clear_error = c_function("PyErr_Clear")
set_attribute = c_function("PyObject_SetAttr")

UNSUITED = 1  # in place of an object's address, as is RAISED
HAS_RAISED = -1  # in place of a status
NOT_AN_INTEGER = -(2**62)
MOST_ROWS = 2**40  # so that no sum of counts overflows

dtype_at = accessor(post_layout.DtypeHeader)
post_at = accessor(post_layout.Post)
has_attribute = c_function("PyObject_HasAttr")
dict_item = c_function("PyDict_GetItem")


@compiled
def answers_no(tensor: int, name: int, objects: Objects) -> bool:
    answer = result_of_method(tensor, name)
    drop(answer)
    return answer == objects.false


@compiled
def contiguous_bytes(tensor: DLTensor) -> int:
    """Return 0 if it is empty, or not contiguous."""
    count = 1
    for axis in range(tensor.ndim - 1, -1, -1):
        length = load(tensor.shape, axis)
        if length > 1 and tensor.strides != 0 and load(tensor.strides, axis) != count:
            return 0
        count *= length
    return count * (int(tensor.bits) // BITS_PER_BYTE)


@compiled
def new_view(api: TensorApi, given: int, start: int, storage_bytes: int, none: int) -> int:
    """`start` is the address of the tensor's storage."""
    if start == 0 or call_for_int(api.describe, given, api.described) != 0:
        return NO_VIEW
    tensor = tensor_at(api.described)
    index = tensor.code * DTYPES_PER_CODE + tensor.bits // BITS_PER_BYTE
    if tensor.device_type != DLPACK_CPU or tensor.lanes != 1 or index >= list_size(api.dtypes):
        return NO_VIEW
    dtype, data = list_item(api.dtypes, index), tensor.data + tensor.byte_offset
    end = data + contiguous_bytes(tensor)
    if dtype == none or not start <= data < end <= start + storage_bytes:
        return NO_VIEW
    return call(
        api.new_array,
        api.view_type,
        hold(dtype),
        tensor.ndim,
        tensor.shape,
        C_ORDER,
        data,
        ARRAY_WRITEABLE,
        NO_BASE,
    )


@compiled
def view_of_tensor(api: TensorApi, given: int, objects: Objects, none: int) -> int:
    """View a contiguous host tensor with no Python, or return NO_VIEW. Python words any error."""
    view, storage, start, nbytes = NO_VIEW, RAISED, RAISED, RAISED
    if answers_no(given, api.is_neg_name, objects) and answers_no(given, api.is_conj_name, objects):
        storage = result_of_method(given, api.untyped_storage_name)
    if storage != RAISED:
        start = result_of_method(storage, objects.data_ptr_name)
    if start != RAISED:
        nbytes = result_of_method(storage, api.nbytes_name)
    if nbytes != RAISED:
        view = new_view(api, given, long_as_address(start), long_as_address(nbytes), none)
    if view == NO_VIEW:
        clear_error()
    else:
        set_attribute(view, api.storage_name, storage)
        set_attribute(view, api.storage_address_name, start)
    drop(nbytes)
    drop(start)
    drop(storage)
    return view


@compiled
def is_object(address: int) -> bool:
    return address != RAISED and address != UNSUITED


@compiled
def status_for(not_an_object: int) -> int:
    return HAS_RAISED if not_an_object == RAISED else DECLINED


@compiled
def kept(request: PostedRequest, new: int) -> int:
    """Return a reference that lasts until the call is over."""
    if new != RAISED:
        list_append(request.held, new)
        drop(new)
    return new


@compiled
def kept_unless_raised(request: PostedRequest, new: int) -> int:
    """Python will come upon the same error, and word it."""
    if new == RAISED:
        clear_error()
        return UNSUITED
    return kept(request, new)


@compiled
def view_on_gpu(request: PostedRequest, adapted: int) -> int:
    """`adapted` has a view that only the GPU can read, its stream, and the array's `Streams`."""
    stream = long_as_address(tuple_item(adapted, 1))
    if not request.takes_gpu or (request.streams != 0 and stream != request.stream):
        return UNSUITED
    request.is_on_gpu, request.stream = True, stream
    request.streams = request.streams or tuple_item(adapted, 2)
    return tuple_item(adapted, 0)


@compiled
def note_streams(request: PostedRequest) -> bool:
    """Only a peer knows what the result is. It may be a GPU's if either library is in use."""
    modules, objects = request.objects.modules, request.objects
    if dict_item(modules, objects.cupy_name) == 0 and dict_item(modules, objects.torch_name) == 0:
        return True
    request.streams = kept(request, call_with_many(objects.current_streams, 0, 0, NO_KEYWORDS))
    return request.streams != RAISED


@compiled
def array_of(request: PostedRequest, given: int, name: int) -> int:
    """Return an object with an ndarray's header, on the memory of `given`."""
    kind = array_at(given).type
    entry, request.is_on_gpu = entry_at(request.entry), False
    if kind == entry.ndarray:
        return given
    objects = request.objects
    adapter = dict_item(objects.array_types, kind) or objects.adapt
    if adapter in (objects.true, objects.false):
        return given if adapter == objects.true else UNSUITED
    if adapter in (objects.asarray, objects.memoryview):
        exporter = hold(given) if adapter == objects.asarray else apply(adapter, hold(given))
        return kept_unless_raised(request, apply(objects.asarray, exporter))
    api = api_at(post_at(request.post).tensor_api)
    if adapter == objects.view_of_tensor and api.describe != 0:
        view = view_of_tensor(api, given, objects, entry.none)
        if view != NO_VIEW:
            return kept(request, view)
    view = kept(request, apply_to_pair(adapter, hold(given), hold(name)))
    if view != RAISED and array_at(view).type == objects.tuple:
        return view_on_gpu(request, view)
    return UNSUITED if view == entry.none else view


@compiled
def is_tensor(request: PostedRequest, given: int, array: int) -> bool:
    """`array` is what `array_of` has made of `given`, or 0."""
    is_adapted = array not in (0, given)
    return is_adapted and has_attribute(given, request.objects.data_ptr_name) & C_INT_MASK != 0


@compiled
def check_place(request: PostedRequest, given: int, array: int) -> int:
    """Nothing can keep a tensor's memory in place, so a request declines one that has moved."""
    if not is_tensor(request, given, array) or element_count(array_at(array)) == 0:
        return DONE
    address = result_of_method(given, request.objects.data_ptr_name)
    if address == RAISED:
        return HAS_RAISED
    has_moved = long_as_address(address) != array_at(array).data
    drop(address)
    return DECLINED if has_moved else DONE


@compiled
def note_write(request: PostedRequest, given: int, array: int) -> int:
    if not is_tensor(request, given, array):
        return DONE
    return DONE if has_succeeded(apply(request.objects.note_write, hold(given))) else HAS_RAISED


@compiled
def dtype_of(request: PostedRequest, array: ArrayHeader) -> int:
    """Programs are cached by identity, but an unpickled dtype of numbers is a new object."""
    dtype, plain_dtypes = dtype_at(array.dtype), request.objects.plain_dtypes
    if dtype.byte_order == SWAPPED or not 0 <= dtype.number < list_size(plain_dtypes):
        return array.dtype
    plain = list_item(plain_dtypes, dtype.number)
    return array.dtype if plain == entry_at(request.entry).none else plain


@compiled
def integer_of(request: PostedRequest, given: int) -> int:
    kind, objects = array_at(given).type, request.objects
    if kind not in (entry_at(request.entry).long, objects.int64_type, objects.int32_type):
        return NOT_AN_INTEGER
    overflow = two_stack_words()
    store(overflow, 0, 0)
    value = long_as_long(given, overflow)
    return NOT_AN_INTEGER if load(overflow, 0) else value


@compiled
def count_in(request: PostedRequest, given: int, index: int) -> int:
    kind, array = array_at(given).type, array_at(given)
    if kind == request.objects.list:
        return integer_of(request, list_item(given, index))
    if kind == request.objects.tuple:
        return integer_of(request, tuple_item(given, index))
    address = array.data + index * load(array.strides, 0)
    word = two_stack_words()
    if dtype_of(request, array) == request.objects.int64:
        copy(word, address, WORD_BYTES)
        return load(word, 0)
    store(word, 0, 0)
    copy(word, address, WORD_BYTES // 2)
    return load(word, 0) if load(word, 0) <= C_INT_MASK // 2 else NOT_AN_INTEGER


@compiled
def length_of_counts(request: PostedRequest, given: int) -> int:
    kind, array, objects = array_at(given).type, array_at(given), request.objects
    if kind == objects.list:
        return list_size(given)
    if kind == objects.tuple:
        return tuple_size(given)
    if kind != entry_at(request.entry).ndarray or array.ndim & C_INT_MASK != 1:
        return 0
    return load(array.shape, 0) if dtype_of(request, array) in (objects.int64, objects.int32) else 0


@compiled
def read_counts(request: PostedRequest, given: int, counts: int) -> bool:
    if length_of_counts(request, given) != request.size:
        return False
    for rank in range(request.size):
        count = count_in(request, given, rank)
        if not 0 <= count < MOST_ROWS:
            return False
        store(counts, rank, count)
    return True


@compiled
def total_of(counts: int, start: int, stop: int) -> int:
    total = 0
    for index in range(start, stop):
        total += load(counts, index)
    return total


@compiled
def fill(words: int, count: int, value: int) -> None:
    for index in range(count):
        store(words, index, value)


@compiled
def divide(request: PostedRequest, given: int, length: int, counts: int) -> bool:
    """Read the counts into which `length` is divided, or split it as `numpy.array_split` does."""
    if given != entry_at(request.entry).none:
        return read_counts(request, given, counts) and total_of(counts, 0, request.size) == length
    share, extra = divmod(length, request.size)
    for rank in range(request.size):
        store(counts, rank, share + (rank < extra))
    return True


@compiled
def list_of(words: int, count: int) -> int:
    items = new_list(count)
    for index in range(count):
        set_list_item(items, index, new_long(load(words, index)))
    return items


@compiled
def tuple_of(words: int, count: int) -> int:
    items = new_tuple(count)
    for index in range(count):
        set_tuple_item(items, index, new_long(load(words, index)))
    return items


@compiled
def new_ndarray(request: PostedRequest, shape: int, dtype: int) -> int:
    return kept_unless_raised(request, apply_to_pair(request.objects.empty, shape, hold(dtype)))


@compiled
def new_result(request: PostedRequest) -> int:
    """Return an array of the call's shape and dtype."""
    shape = tuple_of(request.shape, request.ndim)
    dtype = request.dtype if request.x == 0 else array_at(request.x).dtype
    if request.returns_tensor:
        return kept(request, apply_to_pair(request.objects.new_tensor, shape, hold(dtype)))
    return new_ndarray(request, shape, dtype)


@compiled
def staging_for(request: PostedRequest, nbytes: int, ready_made: int) -> int:
    if nbytes <= STAGING_BYTES and ready_made != 0:
        return ready_made
    is_reused = ready_made != 0 and nbytes <= MOST_KEPT_STAGING_BYTES
    index = int(ready_made == post_at(request.post).target_staging)
    array = list_item(request.objects.long_staging, index)
    has_one = is_reused and array != entry_at(request.entry).none
    if has_one and element_count(array_at(array)) >= nbytes:
        return array_at(kept(request, hold(array))).data
    array = new_ndarray(request, new_long(nbytes), request.objects.byte)
    if not is_object(array):
        return UNSUITED
    if is_reused:
        set_list_item(request.objects.long_staging, index, hold(array))
    return array_at(array).data


@compiled
def is_dense(array: ArrayHeader) -> bool:
    return array.flags & PLAIN == PLAIN


@compiled
def can_hold(request: PostedRequest, array: ArrayHeader, elements: int) -> bool:
    if dtype_of(request, array) != request.dtype or element_count(array) != elements:
        return False
    if not array.flags & ARRAY_WRITEABLE:
        return False
    if is_dense(array):  # it repeats no element, even if those have no bytes and so no strides
        return True
    axis, ndim = 0, array.ndim & C_INT_MASK
    while axis < ndim and (load(array.strides, axis) != 0 or load(array.shape, axis) <= 1):
        axis += 1
    return axis == ndim or elements == 0


@compiled
def bounds_of(array: ArrayHeader, itemsize: int) -> tuple[int, int]:
    start, stop = array.data, array.data + itemsize
    for axis in range(array.ndim & C_INT_MASK):
        length = load(array.shape, axis)
        if length == 0:
            return 0, 0
        reach = load(array.strides, axis) * (length - 1)
        start += min(reach, 0)
        stop += max(reach, 0)
    return start, stop


@compiled
def may_overlap(one: ArrayHeader, other: ArrayHeader, itemsize: int) -> bool:
    start, stop = bounds_of(one, itemsize)
    other_start, other_stop = bounds_of(other, itemsize)
    return start < other_stop and other_start < stop


@compiled
def are_equal(words: int, others: int, count: int) -> bool:
    index = 0
    while index < count and load(words, index) == load(others, index):
        index += 1
    return index == count


@compiled
def are_alike(one: ArrayHeader, other: ArrayHeader) -> bool:
    """Return whether they are the same elements, in the same order."""
    ndim = one.ndim & C_INT_MASK
    if one.data != other.data or ndim != other.ndim & C_INT_MASK:
        return False
    return are_equal(one.shape, other.shape, ndim) and are_equal(one.strides, other.strides, ndim)


@compiled
def set_dense_strides(request: PostedRequest) -> None:
    stride = request.itemsize
    for axis in range(request.ndim - 1, -1, -1):
        store(request.strides, axis, stride)
        stride *= load(request.shape, axis)


@compiled
def move_pieces(
    request: PostedRequest, array: ArrayHeader, axis: int, lengths: int, flat: int, is_packing: bool
) -> None:
    """Copy `array` to or from `flat`, where its pieces along `axis` lie end to end.

    If it is dense and is being unpacked, it is taken to have the result's shape.
    """
    elements, itemsize = element_count(array), request.itemsize
    if elements == 0:
        return
    ndim, shape, strides = array.ndim & C_INT_MASK, array.shape, array.strides
    if axis > 0 and not is_packing and is_dense(array):
        set_dense_strides(request)
        ndim, shape, strides = request.ndim, request.shape, request.strides
    copy(request.box, shape, ndim * WORD_BYTES)
    is_long = elements * itemsize >= LONG_CALL_BYTES
    thread = release_gil() if is_long else 0
    address = array.data
    for piece in range(request.size if axis > 0 else 1):  # along axis 0 they lie so already
        length = load(lengths, piece) if axis > 0 else 1
        if length == 0:
            continue
        if axis > 0:
            store(request.box, axis, length)
        request.line.run_bytes = itemsize
        count = plan_loops(request.loops, ndim, request.box, strides, request.line)
        flat = copy_box(request.line, request.loops, count, address, flat, is_packing)
        address += length * load(strides, axis) if axis > 0 else 0
    if is_long:
        acquire_gil(thread)
