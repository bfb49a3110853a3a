"""Asks the dynamic linker what it has loaded."""

import ctypes
import os
from collections.abc import Iterator

_libc = ctypes.CDLL(None)
_RTLD_DI_LINKMAP = 2


class _SymbolInfo(ctypes.Structure):
    """The C library's `Dl_info`."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("file_address", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("symbol_address", ctypes.c_void_p),
    )


class _LinkMap(ctypes.Structure):
    """The start of the C library's `link_map`, a list of files in the order of their loading."""

    _fields_ = (
        ("offset", ctypes.c_void_p),
        ("file", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


def file_holding(address: int) -> str:
    info = _SymbolInfo()
    _libc.dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return os.fsdecode(info.file)


def files_loaded_after(library: ctypes.CDLL) -> Iterator[str]:
    own = ctypes.POINTER(_LinkMap)()
    _libc.dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(own))
    entry = own.contents
    while entry.next:
        entry = _LinkMap.from_address(entry.next)
        yield os.fsdecode(entry.file)
