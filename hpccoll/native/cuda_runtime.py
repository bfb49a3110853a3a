"""All that the executor asks of a GPU. Tests put a stand-in behind this seam."""

import importlib.util
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, Protocol

from hpccoll.arrays.buffer import Buffer
from hpccoll.arrays.dtypes import DType
from hpccoll.errors import LaunchError

PACKAGE_OF_MODULE = {"cupy": "CuPy", "numba_cuda": "numba-cuda"}


class Memory(NamedTuple):
    address: int
    nbytes: int
    owner: object  # the memory is freed with it


class Kernel(NamedTuple):
    op: str
    source_dtype: DType
    target_dtype: DType
    divisor: int


class Runtime(Protocol):
    """Streams are `CUstream` handles. Work on one is only known to be done once it is idle."""

    def __hash__(self) -> int: ...

    def device_count(self) -> int: ...

    def select_device(self, device: int) -> None:
        """Make `device` the current one, and create its context."""

    def device_of(self, address: int) -> int | None:
        """Return None if the address is not a GPU's."""

    def current_device(self) -> int: ...

    def on_device(self, device: int) -> AbstractContextManager[object]: ...

    def allocate(self, nbytes: int) -> Memory: ...

    def allocate_pinned(self, nbytes: int) -> Memory: ...

    def new_array(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """Return an array for the user to keep."""

    def new_stream(self) -> int: ...

    def is_idle(self, stream: int) -> bool: ...

    def record(self, stream: int) -> object:
        """Return an event that happens once the work now on `stream` is done."""

    def has_happened(self, event: Any) -> bool: ...

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    def copy_strided(self, target: Buffer, source: Buffer, stream: int) -> None: ...

    def launch(
        self, kernel: Kernel, sources: Sequence[int], target: int, count: int, stream: int
    ) -> None: ...


@cache
def load() -> Runtime:
    """Return the real runtime, or raise `LaunchError` saying what is missing."""
    missing = [
        package
        for module, package in PACKAGE_OF_MODULE.items()
        if importlib.util.find_spec(module) is None
    ]
    if missing:
        raise LaunchError(
            f"using a GPU needs {' and '.join(missing)}: install hpccoll with the extra "
            "cuda12 or cuda13, whichever matches the driver"
        )

    from hpccoll.native.cupy_runtime import CupyRuntime

    return CupyRuntime()
