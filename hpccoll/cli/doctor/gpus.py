"""Which GPUs the ranks of a node see. Having none is no problem."""

import glob
import importlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpccoll.cli.doctor.findings import Findings, counted, ok, warning
from hpccoll.native import cuda_runtime


class Gpu(NamedTuple):
    name: str
    bus_id: str  # the same for all ranks, however CUDA_VISIBLE_DEVICES numbers it


class Sight(NamedTuple):
    """What one rank sees."""

    gpus: tuple[Gpu, ...] = ()
    obstacle: str = ""
    device_files: int = 0


def look() -> Sight:
    device_files = len(glob.glob("/dev/nvidia[0-9]*"))
    try:
        count = cuda_runtime.load().device_count()
        return Sight(tuple(map(_describe, range(count))), "", device_files)
    except Exception as error:  # a broken CUDA installation fails in many ways
        return Sight((), str(error), device_files)


def _describe(device: int) -> Gpu:
    cuda = importlib.import_module("cupy").cuda
    name = cuda.runtime.getDeviceProperties(device)["name"].decode()
    return Gpu(name, cuda.Device(device).pci_bus_id)


def check(own: Sight, node: Sequence[Sight]) -> Findings:
    """`node` is by local rank."""
    if not own.gpus:
        if own.device_files:
            yield warning(
                f"the node has {counted(own.device_files, 'GPU')}, but {own.obstacle}",
                "If the job needs them, ask for them (sbatch --gpus-per-node), check "
                "CUDA_VISIBLE_DEVICES, and install the extra that matches the driver.",
            )
        else:
            yield ok("none")
        return

    models = Counter(gpu.name for gpu in own.gpus)
    yield ok("a rank sees " + ", ".join(f"{count} x {name}" for name, count in models.items()))
    # The choice that init(device="cuda") makes.
    chosen = [sight.gpus[rank % len(sight.gpus)] for rank, sight in enumerate(node) if sight.gpus]
    if len(set(chosen)) < len(chosen):
        yield warning(
            f"{len(chosen)} ranks would take turns on {counted(len(set(chosen)), 'GPU')}",
            "For a job that uses GPUs, start one rank for each, and let every rank see them all.",
        )
