"""Collective communication for clusters. Importing it starts neither MPI nor CUDA."""

import importlib
from typing import TYPE_CHECKING

from hpccoll.errors import (
    CollectiveTimeout,
    ConfigError,
    GroupBrokenError,
    HpccollError,
    LaunchError,
    MismatchError,
)

if TYPE_CHECKING:
    from hpccoll.arrays.dtypes import reduction
    from hpccoll.config import (
        AllReduceStrategy,
        BroadcastStrategy,
        CollectiveConfig,
        ReduceStrategy,
    )
    from hpccoll.group.ghosts import Ghosts
    from hpccoll.group.mesh import Mesh, init_model_parallel
    from hpccoll.group.plan import Plan
    from hpccoll.group.process_group import ProcessGroup
    from hpccoll.group.world import init
    from hpccoll.interop import accelerate
    from hpccoll.runtime.work import Work
else:
    # Under `hpccoll run`, a program must be able to set OMP_NUM_THREADS before NumPy is imported.
    _NAMES_IN = {
        "arrays.dtypes": ["reduction"],
        "config": ["AllReduceStrategy", "BroadcastStrategy", "CollectiveConfig", "ReduceStrategy"],
        "runtime.work": ["Work"],
        "group.ghosts": ["Ghosts"],
        "group.mesh": ["Mesh", "init_model_parallel"],
        "group.plan": ["Plan"],
        "group.process_group": ["ProcessGroup"],
        "group.world": ["init"],
        "interop": ["accelerate"],
    }

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_IN.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "AllReduceStrategy",
    "BroadcastStrategy",
    "CollectiveConfig",
    "CollectiveTimeout",
    "ConfigError",
    "Ghosts",
    "GroupBrokenError",
    "HpccollError",
    "LaunchError",
    "Mesh",
    "MismatchError",
    "Plan",
    "ProcessGroup",
    "ReduceStrategy",
    "Work",
    "accelerate",
    "init",
    "init_model_parallel",
    "reduction",
]
