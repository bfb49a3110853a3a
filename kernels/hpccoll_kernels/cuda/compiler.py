"""Compiles the CUDA kernel, which needs the toolkit's libraries but no GPU or driver."""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import nvvm
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import config, cuda, types
from numba.cuda.cudadrv import nvrtc

from hpccoll_kernels.cuda import kernel
from hpccoll_kernels.cuda.intrinsics import ElementLanes, PackLanes
from hpccoll_kernels.cuda.launch import Capability
from hpccoll_kernels.cuda.packs import Packing
from hpccoll_kernels.reduction import Reduction
from hpccoll_kernels.steps import steps_for


def cubin(build: tuple[Any, ...], capability: Capability, name: str) -> bytes:
    """Compile a `driver.Kernel`. For a GPU that the toolkit does not know, the result is PTX."""
    function, *arguments = build
    candidates = [each for each in nvrtc.get_supported_ccs() if each <= capability]
    for target in sorted(candidates, reverse=True):
        try:
            ptx = pkgutil.resolve_name(function)(*arguments, target, name)
        except nvvm.nvvmError as error:
            # The list is NVRTC's, which pip may install in a later version than NVVM.
            if error.status != nvvm.Result.ERROR_INVALID_OPTION:
                raise
        else:
            return assemble(ptx, capability) if target == capability else f"{ptx}\0".encode()
    raise RuntimeError(
        "this GPU, of compute capability {}.{}, is too old for the installed CUDA toolkit: "
        "install hpccoll with the extra cuda12 in place of cuda13".format(*capability)
    )


def compile_ptx(reduction: Reduction, capacity: int, capability: Capability, name: str) -> str:
    """Return the PTX of a kernel called `name`, all of whose parameters are 64-bit integers."""
    pack_length = Packing(reduction).length
    pack_steps = steps_for(reduction, pack_length, PackLanes)
    element_steps = steps_for(reduction, 1, ElementLanes)
    function = kernel.define(pack_steps, element_steps, pack_length, capacity)

    _, *scalars = inspect.signature(function).parameters
    signature = (types.UniTuple(types.int64, capacity), *[types.int64] * len(scalars))
    return ptx_of(function, signature, capability, name)


def ptx_of(
    function: Callable[..., None], signature: tuple[Any, ...], capability: Capability, name: str
) -> str:
    if config.ENABLE_CUDASIM:  # in the program's own process, which compiles only its ops
        raise RuntimeError("a reduction(f) cannot run on a GPU while NUMBA_ENABLE_CUDASIM is set")
    with _row_stack_restored():
        ptx, _ = cuda.compile_ptx(function, signature, cc=capability)
    [mangled_name] = re.findall(r"\.entry (\w+)", ptx)
    return str(ptx).replace(mangled_name, name)


def assemble(ptx: str, capability: Capability) -> bytes:
    """Return a cubin, which unlike PTX loads on a driver that is older than the toolkit."""
    options = LinkerOptions(arch="sm_{}{}".format(*capability))
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=options).link("cubin").code)


@contextlib.contextmanager
def _row_stack_restored() -> Iterator[None]:
    """numba-cuda 0.30 looks this alias up at its first compilation, but NumPy 2.5 removed it."""
    namespace = vars(np)
    if "row_stack" in namespace:
        yield
        return
    namespace["row_stack"] = np.vstack
    try:
        yield
    finally:
        del namespace["row_stack"]
