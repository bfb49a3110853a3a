"""What the compile server runs to build a function of the engine."""

import importlib
import os
from typing import Any

from hpccoll.engine.compiled import machine


def build(module: str, function: str) -> Any:
    os.environ["MPI4PY_RC_INITIALIZE"] = "false"  # the server has a rank's variables, but is none
    return machine.export(getattr(importlib.import_module(module), function))
