"""What a caller brings to a `CollectiveBarrier`, and the array that it takes away."""

import importlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe, from_list
from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.kinds import template_of
from hpccoll.native import signals
from hpccoll_kernels.float_mode import in_default_mode


class Contribution(NamedTuple):
    shape: tuple[int, ...]
    content: bytes  # float64, in C order
    deliver: Callable[[NDArray[np.float32]], Any]  # to the caller's library and device


@signals.deferred
def contribution_or_refusal(local: Any) -> Contribution | Exception:
    """What a signal's handler raises is no refusal, and must not wait for the round to end."""
    try:
        return _contribution_of(local)
    except Exception as refusal:
        return refusal


@in_default_mode
def _contribution_of(local: Any) -> Contribution:
    is_listed = isinstance(local, list | tuple)
    array: Any = from_list(local, "local") if is_listed else scalars.as_array(local)
    buffer = describe(array, "local")
    _check_real(buffer.dtype)
    deliver: Callable[[NDArray[np.float32]], Any]
    if template_of(array, buffer).is_torch:
        torch = sys.modules["torch"]
        values = array.detach().cpu().double().numpy()
        deliver = partial(torch.as_tensor, device=array.device)
    elif buffer.on_device:
        cupy = importlib.import_module("cupy")
        array = array if isinstance(array, cupy.ndarray) else cupy.asarray(array)
        values = array.get()
        deliver = partial(_to_cupy, device=array.device)
    else:
        values, deliver = buffer.owner, np.asarray
    return Contribution(buffer.shape, values.astype(np.float64, copy=False).tobytes(), deliver)


def _check_real(dtype: DType) -> None:
    if not np.can_cast(dtype, np.longdouble):
        raise TypeError(f"local must hold real numbers, but its dtype is {dtype}")


def _to_cupy(values: NDArray[np.float32], device: Any) -> Any:
    with device:
        return sys.modules["cupy"].asarray(values, blocking=True)


@in_default_mode
def add_up(contributions: Iterable[Contribution]) -> NDArray[np.float64]:
    """Add in the order of their bytes, so that rounding cannot depend on who came first."""
    first, *others = sorted(contribution.content for contribution in contributions)
    total = np.frombuffer(first, np.float64).copy()
    with np.errstate(all="ignore"):
        for content in others:
            total += np.frombuffer(content, np.float64)
    return total


@in_default_mode
def result_for(caller: Contribution, total: NDArray[np.float64], divisor: int) -> Any:
    with np.errstate(all="ignore"):
        rounded = (total / divisor).astype(np.float32)
    return caller.deliver(rounded.reshape(caller.shape))
