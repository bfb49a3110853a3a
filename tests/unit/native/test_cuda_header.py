"""The driver's signatures, constants and error codes, against the toolkit's cuda.h."""

import ctypes
import re
import sys
from pathlib import Path

import pytest

from device_support.driver import CODES, LEGACY_STREAM
from hpccoll.arrays.devices import LEGACY_DEFAULT_STREAM
from hpccoll.native import cuda
from hpccoll.native.gpu_layout import Driver

HEADERS = [path for folder in sys.path for path in Path(folder).glob("nvidia/cu*/include/cuda.h")]
pytestmark = pytest.mark.skipif(not HEADERS, reason="needs the extra cuda12 or cuda13")

CTYPE_OF_NAME = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned long long": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "void*": ctypes.c_void_p,
    "char*": ctypes.c_char_p,
}


@pytest.fixture(scope="module")
def header():
    text = re.sub(r"/\*.*?\*/", "", HEADERS[0].read_text(), flags=re.DOTALL)
    return re.sub(r"[ \t]+", " ", text)


def ctype_of(header, name):
    if name in CTYPE_OF_NAME:
        return CTYPE_OF_NAME[name]
    if name.endswith("*"):
        return ctypes.POINTER(ctype_of(header, name[:-1]))
    if re.search(rf"typedef enum \w+ {{[^}}]*}} {name};", header):
        return ctypes.c_int
    if re.search(rf"typedef struct \w+ ?\* ?{name};", header):
        return ctypes.c_void_p
    if re.search(rf"{{\s*char reserved\[CU_IPC_HANDLE_SIZE\];\s*}} {name};", header):
        return cuda.IpcHandle
    # Where there are two, the one for 64 bits comes first.
    return ctype_of(header, re.search(rf"typedef ([\w ]+) {name};", header)[1])


def parameters_of(header, name):
    """The first declaration is the current one. Old versions come at the header's end."""
    for declaration in re.search(rf"CUresult CUDAAPI {name}\(([^)]*)\)", header)[1].split(","):
        type_name = re.sub(r"const |\w+$", "", declaration.strip())
        yield ctype_of(header, re.sub(r" ?\* ?", "*", type_name).strip())


def value_of(header, name):
    return int(re.search(rf"\b{name} (?:= |\(\(\w+\))?(0x\w+|\d+)", header)[1], 0)


@pytest.mark.parametrize("symbol", cuda.SIGNATURES)
def test_each_function_is_the_one_that_a_c_program_would_call(header, symbol):
    name = symbol.removesuffix("_v2")
    renamed = re.search(rf"#define {name} (?:__CUDA_API_PT\w+\()?(\w+)", header)
    assert symbol == (renamed[1] if renamed else name)
    assert cuda.SIGNATURES[symbol] == tuple(parameters_of(header, name))


def test_compiled_code_calls_only_those_functions():
    assert {name for name, *_ in Driver._fields_} <= cuda.SIGNATURES.keys()


def test_constants_and_error_codes(header):
    ours = {name: value for name, value in vars(cuda).items() if name.startswith(("CU_", "CUDA_"))}
    assert "CUDA_ERROR_NOT_READY" in ours
    for constants in (ours, CODES):
        assert constants == {name: value_of(header, name) for name in constants}
    assert value_of(header, "CU_STREAM_LEGACY") == LEGACY_DEFAULT_STREAM == LEGACY_STREAM
