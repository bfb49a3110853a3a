"""Turns Numba functions into machine code that is cached on disk and called by address.

Numba's own cache watches only the file of the outermost function, its writers race, and reading
it means importing all of Numba. This one stores a plain object file per function, which llvmlite
alone can load.
"""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from hpccoll_kernels import store

ENTRY_SYMBOL = "hpccoll_entry"
OPTIMISATION_LEVEL = 3

_lock = threading.Lock()
_addresses: dict[str, int] = {}
_loaded: list[object] = []  # machine code lives only as long as its execution engine


def load(name: str, sources: Sequence[Path], build: Callable[[], Any]) -> int:
    """Return the address of the `numba.cfunc` that `build` makes, compiling it only if needed.

    `name` identifies the function, and `sources` are the files and folders that define it.
    """
    with _lock:
        if name not in _addresses:
            file_name = f"{name}-{version_of(*sources)}.o"
            code = store.fetch(file_name, lambda: _object_code(build()))
            _addresses[name] = _link(code)
        return _addresses[name]


@cache
def version_of(*sources: Path) -> str:
    """Digest everything that the machine code depends on."""
    digest = hashlib.sha256()
    for source in (*sorted(Path(__file__).parent.glob("*.py")), *sources):
        for path in sorted(source.rglob("*.py")) if source.is_dir() else [source]:
            digest.update(path.read_bytes())
    toolchain = [metadata.version("numba"), metadata.version("llvmlite")]
    processor = [llvm.get_process_triple(), llvm.get_host_cpu_name(), _cpu_features()]
    digest.update(" ".join(toolchain + processor).encode())
    return digest.hexdigest()[:24]


def _cpu_features() -> str:
    return str(llvm.get_host_cpu_features().flatten())


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=_cpu_features(), opt=OPTIMISATION_LEVEL, jit=True
    )


def optimised_module(function: Any) -> Any:
    """Return the LLVM module of a `cfunc`, with nothing in it but what its entry needs."""
    module = llvm.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = ENTRY_SYMBOL
    # Seeing the whole program, LLVM can prove that nothing raises, and drops Numba's error paths.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != ENTRY_SYMBOL:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=OPTIMISATION_LEVEL)
    passes = llvm.create_pass_builder(_target_machine(), tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def _object_code(function: Any) -> bytes:
    module = optimised_module(function)
    process = ctypes.CDLL(None)
    for callee in module.functions:
        is_external = callee.is_declaration and not callee.name.startswith("llvm.")
        if is_external and not hasattr(process, callee.name):
            # LLVM would abort the process that loads such code.
            raise RuntimeError(f"{function.native_name} needs {callee.name}, which is not loaded")
    return bytes(_target_machine().emit_object(module))


def _link(code: bytes) -> int:
    machine = _target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _loaded.append(engine)
    return int(engine.get_function_address(ENTRY_SYMBOL))
