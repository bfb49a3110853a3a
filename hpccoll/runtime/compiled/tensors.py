"""Views a contiguous host tensor without running any Python. Every other tensor is declined."""

from hpccoll.native import tensor_layout
from hpccoll.native.intrinsics import accessor, c_function, call, call_for_int, compiled, load
from hpccoll.native.post_layout import ARRAY_WRITEABLE, Objects
from hpccoll.native.references import RAISED, drop, hold, result_of_method
from hpccoll.native.tensor_layout import DLPACK_CPU, DTYPES_PER_CODE, DLTensor, TensorApi
from hpccoll.runtime.compiled.entry import list_item, list_size, long_as_address

NO_VIEW = 0
C_ORDER = NO_BASE = 0
BITS_PER_BYTE = 8

api_at = accessor(TensorApi)
tensor_at = accessor(tensor_layout.DLTensor)
clear_error = c_function("PyErr_Clear")
set_attribute = c_function("PyObject_SetAttr")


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
    """Return a new `TensorView`, or NO_VIEW. Python comes upon any error again, and words it."""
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
