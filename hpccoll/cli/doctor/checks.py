"""The checks that need no MPI: the config, the compile cache, ranks' nodes and cores, and GPUs."""

import glob
import importlib
import itertools
import os
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpccoll.cli.doctor.report import (
    Finding,
    Findings,
    Host,
    abridged,
    counted,
    failure,
    ok,
    warning,
)
from hpccoll.config import CollectiveConfig
from hpccoll.config.collective import config_from_environment
from hpccoll.errors import ConfigError
from hpccoll.native import cuda as driver
from hpccoll_kernels import cache_folder, store

USUAL_OPS = ("sum", "min", "max")
USUAL_DTYPES = ("float64", "float32", "int64", "int32")
BINDING_REMEDY = (
    "Give each rank a core: mpiexec --bind-to core, srun --cpu-bind=cores, or I_MPI_PIN=1. Look "
    "for a taskset around the launcher, and under SLURM pass --cpus-per-task to srun too."
)


class Reading(NamedTuple):
    config: CollectiveConfig | None
    findings: list[Finding]


def read_config() -> Reading:
    config = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            config = config_from_environment(with_layout=True)
        except ConfigError as error:
            verdict = failure(str(error), "Correct that setting, or remove it.")
        else:
            verdict = ok(_changes(config, CollectiveConfig()) or "the defaults")
    doubts = [warning(str(doubt.message), "Rename it, or unset it.") for doubt in caught]
    return Reading(config, [verdict, *doubts])


def disagreement(own: CollectiveConfig, first: CollectiveConfig) -> Finding:
    return failure(
        f"{_changes(own, first)}, but rank 0 has {_changes(first, own)}",
        "Give all ranks the same HPCCOLL_ variables and file. Open MPI's mpiexec passes a "
        "variable to other nodes only with -x NAME.",
    )


def _changes(config: CollectiveConfig, base: CollectiveConfig) -> str:
    usual = base.to_dict()
    fields = config.to_dict().items()
    return ", ".join(f"{name}={value}" for name, value in fields if value != usual[name])


def check_cache(local_rank: int = 0) -> Findings:
    folder = store.directory()
    try:
        # Permissions alone would not show a full disk or an exhausted quota.
        with cache_folder.opened(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"hpccoll")
    except cache_folder.UntrustedError as error:
        yield warning(f"{error}, so the cache is not used and every job compiles", store.REMEDY)
    except OSError as error:
        yield warning(
            f"cannot write to {folder} ({error.strerror}), so every rank of every job compiles "
            "what is not yet there",
            f"Set {store.DIRECTORY_VARIABLE} to a folder that you can write to.",
        )
    else:
        _fill_cache(local_rank)
        yield ok(f"{folder}, writable, and filled for {', '.join(USUAL_DTYPES)}")


def _fill_cache(local_rank: int) -> None:
    import numpy as np

    from hpccoll.native import machine_code
    from hpccoll_kernels.cpu import reduction_kernel

    machine_code.load_together(*machine_code.FOR_THE_HOST)
    kernels = list(itertools.product(USUAL_OPS, map(np.dtype, USUAL_DTYPES)))
    first = local_rank % len(kernels)  # so that a node's ranks begin with different ones
    for op, dtype in kernels[first:] + kernels[:first]:
        reduction_kernel(op, dtype, dtype)
    for op in USUAL_OPS:
        machine_code.address_of(machine_code.NUMBERS, f"reduce_{op}")


def check_nodes(hosts: Sequence[Host]) -> Findings:
    sizes = [len(host.ranks) for host in hosts]
    text = f"{counted(sum(sizes), 'rank')} on {counted(len(hosts), 'node')}"
    if len(hosts) > 1:
        text += f", {_span(sizes)} on each"
    if any(host.ranks[-1] - host.ranks[0] >= len(host.ranks) for host in hosts):
        text += ", numbered across the nodes"
    yield ok(f"{text}: {abridged([host.name for host in hosts])}")


def check_cores(cores_by_rank: Sequence[frozenset[int]]) -> Findings:
    """Judge one node's bindings."""
    ranks = len(cores_by_rank)
    cores = len(frozenset().union(*cores_by_rank))
    usage = f"{counted(ranks, 'rank')} on {counted(cores, 'core')}"
    crowds = [(n, len(mask)) for mask, n in Counter(cores_by_rank).items() if n > len(mask)]
    installed = os.cpu_count() or cores

    if ranks > cores == 1 and installed > 1:
        text = f"all {ranks} ranks of a node are pinned to one of its {installed} cores"
        yield warning(text, BINDING_REMEDY)
    elif ranks > cores:
        remedy = f"Start at most {counted(cores, 'rank')} on a node, or ask for more cores."
        yield warning(f"oversubscribed: {usage}, so they take turns", remedy)
    elif crowds:
        crowd, room = max(crowds)
        text = f"{usage}, but {crowd} of the ranks are pinned to the same {counted(room, 'core')}"
        yield warning(text, BINDING_REMEDY)
    elif all(len(mask) == installed for mask in cores_by_rank):
        yield ok(f"{usage}, not bound")
    else:
        widths = [len(mask) for mask in cores_by_rank]
        kind = "of its own" if sum(widths) == cores else "that others may use too"
        yield ok(f"{usage}, each bound to {_span(widths)} {kind}")


def _span(numbers: Sequence[int]) -> str:
    return " to ".join(map(str, sorted({min(numbers), max(numbers)})))


class Gpu(NamedTuple):
    name: str
    bus_id: str  # the same for all ranks, however CUDA_VISIBLE_DEVICES numbers it


class Sight(NamedTuple):
    """What one rank sees."""

    gpus: tuple[Gpu, ...] = ()
    obstacle: str = ""
    device_files: int = 0


def look_for_gpus() -> Sight:
    device_files = len(glob.glob("/dev/nvidia[0-9]*"))
    try:
        count = driver.load().device_count()
        return Sight(tuple(map(_describe, range(count))), "", device_files)
    except Exception as error:  # a broken CUDA installation fails in many ways
        return Sight((), str(error), device_files)


def _describe(device: int) -> Gpu:
    cuda = importlib.import_module("cupy").cuda
    name = cuda.runtime.getDeviceProperties(device)["name"].decode()
    return Gpu(name, cuda.Device(device).pci_bus_id)


def check_gpus(own: Sight, node: Sequence[Sight]) -> Findings:
    """`node` is by local rank. Having no GPU is no problem."""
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
