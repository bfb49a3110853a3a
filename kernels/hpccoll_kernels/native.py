"""Turns Numba functions into machine code that is cached on disk and called by address.

Numba's own cache watches only the file of the outermost function, its writers race, and reading
it means importing all of Numba. This one stores a plain object file per function, which llvmlite
alone can load.
"""

import ctypes
import hashlib
import pkgutil
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import machinery, metadata
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from hpccoll_kernels import compile_client, store

ENTRY_SYMBOL = "hpccoll_entry"
OPTIMISATION_LEVEL = 3
MOST_OPTIMISATIONS = 6

_addresses: dict[str, int] = {}
_loaded: list[object] = []  # machine code lives only as long as its execution engine


class Processor(NamedTuple):
    triple: str
    name: str
    features: str


class Order(NamedTuple):
    """What the compile server is asked for. Under Valgrind, its own processor would differ."""

    build: str
    arguments: tuple[object, ...]
    sources: Sequence[Path]
    software: bytes
    processor: Processor


def load(
    name: str, sources: Sequence[Path], build: str, *arguments: object, waits: bool = True
) -> int:
    """Return the address of the `numba.cfunc` that `build(*arguments)` makes, compiled if needed.

    `name` identifies the function, and `sources` are the files and folders that define it. `build`
    is given as "module:name", since only the compile server imports it. Unless it `waits`,
    this returns 0 while another process compiles the function.
    """
    if name not in _addresses:
        order = Order(build, arguments, sources, _software(*sources), _processor())
        make = partial(compile_client.run, f"{__name__}:object_code", order)
        code = store.fetch(f"{name}-{version_of(*sources)}.o", make, waits)
        if not code:
            return 0
        _addresses.setdefault(name, _link(code))  # another thread may have been first
    return _addresses[name]


def version_of(*sources: Path) -> str:
    """Digest everything that the machine code depends on."""
    return hashlib.sha256(_software(*sources) + " ".join(_processor()).encode()).hexdigest()[:24]


@cache
def _software(*sources: Path) -> bytes:
    digest = hashlib.sha256()
    for source in (*sorted(Path(__file__).parent.glob("*.py")), *sources):
        for path in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(path.read_bytes())
    toolchain = [metadata.version("numba"), metadata.version("llvmlite"), np.__version__]
    # The suffix names the ABI, down to free threading. The size of objects' headers is compiled in.
    python = [machinery.EXTENSION_SUFFIXES[0], str(object.__basicsize__)]
    digest.update(" ".join(toolchain + python).encode())
    return digest.digest()


@cache
def _processor() -> Processor:
    features = str(llvm.get_host_cpu_features().flatten())
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _target_machine(processor: Processor) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=OPTIMISATION_LEVEL, jit=True
    )


def optimised_module(function: Any, processor: Processor | None = None) -> Any:
    """Return the LLVM module of a `cfunc`, with nothing in it but what its entry needs."""
    module = llvm.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = ENTRY_SYMBOL
    # Seeing the whole program, LLVM can prove that nothing raises, and drops Numba's error paths.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_SYMBOL:
            value.linkage = "internal"
    for _ in range(MOST_OPTIMISATIONS):  # one may bring that proof only a part of the way up
        tuning = llvm.create_pipeline_tuning_options(speed_level=OPTIMISATION_LEVEL)
        passes = llvm.create_pass_builder(_target_machine(processor or _processor()), tuning)
        passes.getModulePassManager().run(module, passes)
        if not any(each.name.startswith("numba_") for each in module.functions):
            break
    return module


def object_code(order: Order) -> bytes:
    if _software(*order.sources) != order.software:
        raise RuntimeError(
            f"{sys.executable} has another Python, hpccoll, Numba or NumPy than the program. "
            "One may have been changed since the program started"
        )
    function = pkgutil.resolve_name(order.build)(*order.arguments)
    module = optimised_module(function, order.processor)
    process = ctypes.CDLL(None)
    for callee in module.functions:
        is_external = callee.is_declaration and not callee.name.startswith("llvm.")
        if is_external and not hasattr(process, callee.name):
            # LLVM would abort the process that loads such code.
            raise RuntimeError(f"{function.native_name} needs {callee.name}, which is not loaded")
    return bytes(_target_machine(order.processor).emit_object(module))


def _link(code: bytes) -> int:
    machine = _target_machine(_processor())
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _loaded.append(engine)
    return int(engine.get_function_address(ENTRY_SYMBOL))
