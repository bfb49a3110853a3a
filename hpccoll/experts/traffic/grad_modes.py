"""Whether autograd records a call. Ranks decide together, since its backward pass is collective."""

import sys
from collections.abc import Sequence
from typing import Any

from hpccoll.arrays.libraries import is_tensor
from hpccoll.errors import MismatchError
from hpccoll.experts.traffic.memory import Memory

NOT_TORCH, DISABLED, ENABLED, WANTS_GRADIENT = range(4)
RECORDING = (ENABLED, WANTS_GRADIENT)


def mode_of(memory: Memory, inputs: Sequence[Any]) -> int:
    if not memory.is_torch:
        return NOT_TORCH
    if not sys.modules["torch"].is_grad_enabled():
        return DISABLED
    return WANTS_GRADIENT if any(is_tensor(x) and x.requires_grad for x in inputs) else ENABLED


def is_recorded(modes: Sequence[int], rank: int, call: str) -> bool:
    """Every rank has the same `modes`, so all raise or none does, and the group stays usable."""
    if WANTS_GRADIENT not in modes:
        return False
    if DISABLED in modes:
        raise MismatchError(
            f"{call} needs all ranks in the same grad mode, but rank "
            f"{modes.index(WANTS_GRADIENT)} wants gradients, and rank {modes.index(DISABLED)} is "
            "under no_grad or inference_mode"
        )
    return modes[rank] in RECORDING
