"""Files the programs that a group's CPython builtins may run, and makes those builtins."""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.errors import LaunchError
from hpccoll.native import machine_code, post_layout
from hpccoll.native.layout import Cutting, Entry
from hpccoll.native.machine_code import METH_FASTCALL, MethodDefinition, new_builtin
from hpccoll.native.post_layout import SIZE_CLASSES, ArrayHeader, CachedProgram, DtypeHeader
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.runtime import scheduler

MOST_CACHED_PROGRAMS = 256


class Key(NamedTuple):
    """Immutable objects that a user passed, matched by identity, which needs no hashing."""

    collective: object
    op: object
    algorithm: object
    dtype: object


class ProgramCache:
    def __init__(self, engine_address: int, in_flight: list[Any]) -> None:
        check_interpreter()
        self._heads = (ctypes.c_int64 * SIZE_CLASSES)()
        # Holding the arguments keeps other objects from taking on their identities.
        self._filed: dict[object, list[object]] = {}
        self.entry = Entry(
            engine=engine_address,
            run=machine_code.run_address(),
            process=ctypes.addressof(scheduler.process),
            ndarray=id(np.ndarray),
            long=id(int),
            none=id(None),
            in_flight=id(in_flight),
            program_cache=ctypes.addressof(self._heads),
        )
        self._lock = threading.RLock()  # a post and the progress thread may both be planning

    def builtin(self, module: str, name: str, bound_to: ctypes.Structure) -> Callable[..., int]:
        return new_builtin(_definition(module, name), ctypes.addressof(bound_to))

    def add(
        self,
        key: Key,
        root: int | None,
        counts: range,
        units: int,
        program: AssembledProgram,
        has_equal_blocks: bool = False,
        identity: NDArray[Any] | None = None,
        is_for_jobs: bool = False,
    ) -> None:
        """File `program` for element counts of one size class, each element being `units` long.

        With `has_equal_blocks`, it is for one count alone, which is that of each rank's block.
        """
        filed_under = (root, counts, *map(id, key))
        if filed_under in self._filed:
            return
        size_class, task = counts.start.bit_length(), program.task
        header = program.header
        if has_equal_blocks:
            header = program.header_for_blocks(counts.start * units)
            units *= task.position.size if task.cutting is Cutting.WINDOW else 1
        owner: list[object] = [key, program, header, identity]
        cached_program = CachedProgram(
            owner=id(owner),
            root=post_layout.NO_ROOT if root is None else root,
            fewest_elements=counts.start,
            most_elements=counts[-1],
            units_per_element=units,
            program=ctypes.addressof(header),
            has_input=bool(task.input_chunks),
            has_output=bool(task.output_chunks) or identity is not None,
            first_input=task.input_chunks.start,
            first_output=task.output_chunks.start,
            end_output=task.output_chunks.stop,
            identity=0 if identity is None else identity.ctypes.data,
            is_for_jobs=is_for_jobs,
            **{name: id(value) for name, value in key._asdict().items()},
        )
        owner.append(cached_program)
        with self._lock:
            if len(self._filed) >= MOST_CACHED_PROGRAMS:
                self.clear()
            if self._filed.setdefault(filed_under, owner) is owner:
                cached_program.next = self._heads[size_class]
                self._heads[size_class] = ctypes.addressof(cached_program)

    def clear(self) -> None:
        ctypes.memset(self._heads, 0, ctypes.sizeof(self._heads))
        self._filed.clear()


@cache
def _definition(module: str, name: str) -> MethodDefinition:
    address = machine_code.address_of(module, name)
    return MethodDefinition(name.encode(), address, METH_FASTCALL, None)


@cache
def check_interpreter() -> None:
    """The builtins rely on the GIL, and on `ArrayHeader`, which another NumPy may not match."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise LaunchError("hpccoll needs the GIL: set PYTHON_GIL=1 for this free-threaded Python")
    plain = np.zeros((3, 5), np.float32)
    read_only = np.broadcast_to(plain, plain.shape)
    unaligned = np.zeros(9, np.uint8)[1:].view(np.float32)
    if not all(map(_header_matches, (plain, plain.T, read_only, unaligned))):
        raise LaunchError(f"hpccoll cannot read the arrays of NumPy {np.__version__}")


def _header_matches(array: np.ndarray[Any, Any]) -> bool:
    header = ArrayHeader.from_address(id(array))
    seen = (header.type, header.data, header.dtype, header.ndim & post_layout.C_INT_MASK)
    if seen != (id(np.ndarray), array.ctypes.data, id(array.dtype), array.ndim):
        return False
    dtype = DtypeHeader.from_address(header.dtype)
    if (dtype.number, chr(dtype.byte_order)) != (array.dtype.num, array.dtype.byteorder):
        return False
    flags = {
        post_layout.ARRAY_C_CONTIGUOUS: array.flags.c_contiguous,
        post_layout.ARRAY_ALIGNED: array.flags.aligned,
        post_layout.ARRAY_WRITEABLE: array.flags.writeable,
    }
    shape = tuple((ctypes.c_int64 * array.ndim).from_address(header.shape))
    return shape == array.shape and all(bool(header.flags & f) == on for f, on in flags.items())
