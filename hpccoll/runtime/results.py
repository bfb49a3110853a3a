"""Makes the arrays that calls return. Importing it does not start MPI."""

from typing import Any

from hpccoll.arrays import adapt
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.native import cuda_runtime


def new_array(template: Template, beside: Buffer | None) -> Any:
    """A device array goes on the GPU that holds `beside`, or failing that on the current one."""
    if not template.on_device:
        return adapt.new_host_array(template)
    cuda = cuda_runtime.load()
    device = cuda.device_of(beside.address) if beside is not None and beside.nbytes else None
    device = cuda.current_device() if device is None else device
    if template.is_torch:
        return adapt.new_tensor(template, f"cuda:{device}")
    with cuda.on_device(device):
        return cuda.new_array(template.shape, template.dtype)
