"""The little that the benchmark needs of CuPy."""

import importlib
from typing import Any

from hpccoll import ProcessGroup


def _cupy() -> Any:
    return importlib.import_module("cupy")


def upload(array: Any) -> Any:
    return _cupy().asarray(array)


def synchronize() -> None:
    _cupy().cuda.Device().synchronize()


def describe_arrays(world: ProcessGroup) -> str:
    """Say so when ranks share GPUs: they then take turns, and no link between GPUs is timed."""
    cuda = _cupy().cuda
    properties = cuda.runtime.getDeviceProperties(cuda.Device().id)
    gpus = len(set(world.comm.allgather((world.node, cuda.Device().pci_bus_id))))
    relation = "sharing" if gpus < world.size else "on"
    return f"CuPy, {world.size} ranks {relation} {gpus} x {properties['name'].decode()}"
