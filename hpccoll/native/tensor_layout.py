"""How compiled code reads a torch tensor: DLPack's C exchange API, and NumPy's C API."""

import ctypes

from hpccoll.native.layout import struct

DLPACK_MAJOR_VERSION = 1
DLPACK_CPU = 1
DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
DTYPES_PER_CODE = 17  # one for each size in bytes, up to a complex128's
NEW_FROM_DESCR = 94  # PyArray_NewFromDescr's place in NumPy's table of functions


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_int64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_int64),
        ("strides", ctypes.c_int64),  # in elements
        ("byte_offset", ctypes.c_int64),
    )


class ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI, as far as the function that fills a `DLTensor`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_int64),
        ("functions_on_managed_tensors", ctypes.c_int64 * 3),
        ("describe", ctypes.c_int64),
    )


@struct
class TensorApi(ctypes.Structure):
    describe: int  # 0 until a tensor has been seen, and for a torch that has no such function
    described: int  # the `DLTensor` that it fills
    new_array: int
    view_type: int
    dtypes: int  # a list, by DLPack's code and then size. None for those yet to be seen

    untyped_storage_name: int  # these are the names of attributes
    nbytes_name: int
    is_conj_name: int
    is_neg_name: int
    storage_name: int
    storage_address_name: int


def capsule_pointer(capsule: object, name: bytes | None) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))
