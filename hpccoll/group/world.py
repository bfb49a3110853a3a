"""`init`: the group of all ranks, for applications."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from hpccoll.arrays.devices import check_device
from hpccoll.bootstrap import launchers
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import cuda as driver
from hpccoll.native import signals

if TYPE_CHECKING:
    from hpccoll.config import CollectiveConfig

# Neither is public. A later `init()` does not take back a GPU: `init_model_parallel` makes one.
current: ProcessGroup | None = None
uses_gpu = False


def init(config: CollectiveConfig | None = None, *, device: str = "cpu") -> ProcessGroup:
    """Start MPI, and return the group of all ranks. Later calls return the same one.

    With `device="cuda"` it first picks this rank's GPU. From here on, an uncaught exception on any
    rank ends the whole job. A library should make a `ProcessGroup` instead, which changes nothing
    process-wide.
    """
    if check_device(device) == "cuda":
        return _init_with_gpu(config)
    if current is not None and not current._state.endpoint.is_closed:
        if config is not None and config != current.config:
            warnings.warn("init() has already run, so this config is not used", stacklevel=2)
        return current
    return _start(config)


@signals.deferred
def _start(config: CollectiveConfig | None) -> ProcessGroup:
    global current
    launchers.check_before_start()  # the next import starts MPI

    from hpccoll.bootstrap import launch
    from hpccoll.bootstrap.setup import Origin

    current = ProcessGroup._create(launch.start(), config, Origin(is_world=True))
    launch.connect(current.config)
    return current


def _init_with_gpu(config: CollectiveConfig | None) -> ProcessGroup:
    global uses_gpu
    # Open MPI picks its GPU transport only if a context exists before it starts.
    local_rank = launchers.launcher_local_rank()
    _select_gpu(local_rank or 0, is_final=local_rank is not None)
    world = init(config)
    if local_rank is None:
        _select_gpu(world.local_rank, is_final=True)

    from hpccoll.runtime import gpu  # imports MPI

    gpu.lend_to_progress_thread()
    uses_gpu = True
    return world


def _select_gpu(local_rank: int, is_final: bool) -> None:
    """A rank that sees one GPU takes it, and ranks that outnumber the GPUs share them evenly."""
    cuda = driver.load()
    cuda.select_device(local_rank % cuda.device_count())
    cuda.is_selected = is_final
