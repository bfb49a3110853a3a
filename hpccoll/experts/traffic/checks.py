"""Refuses arguments that do not fit, before anything is sent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import library_of
from hpccoll.experts.arguments import check_values
from hpccoll.experts.traffic.handle import Route
from hpccoll.experts.traffic.memory import Memory, Rows, is_float, numpy_dtype


def check_routing(token_count: int, expert_indices: Any, weights: Any) -> None:
    if not (type(expert_indices) is type(weights) is np.ndarray):
        for array, name in (expert_indices, "expert_indices"), (weights, "weights"):
            library_of(array, name)
            check_values(array, name)
    if expert_indices.ndim != 2:
        raise _not_a_matrix(expert_indices, "expert_indices", "tokens, choices")
    if numpy_dtype(expert_indices.dtype).kind not in "iu":
        raise TypeError(f"expert_indices must hold integers, not {expert_indices.dtype}")
    if not is_float(weights.dtype):
        raise _not_floats(weights, "weights")
    if len(expert_indices) != token_count:
        raise ValueError(
            f"expert_indices has {len(expert_indices)} rows, but there are {token_count} tokens"
        )
    if weights.shape != expert_indices.shape:
        raise ValueError(
            f"weights has the shape {tuple(weights.shape)}, "
            f"but expert_indices has {tuple(expert_indices.shape)}"
        )


def checked_rows(memory: Memory, array: Any, name: str) -> Rows:
    if not memory.holds(array):
        kind = f"{type(array).__module__}.{type(array).__name__}"
        where = f" on {array.device}" if hasattr(array, "device") else ""
        raise TypeError(f"{name} must be {memory.name}, as the tokens are, not a {kind}{where}")
    if type(array) is not np.ndarray:
        check_values(array, name)
    if array.ndim != 2:
        raise _not_a_matrix(array, name, "rows, width")
    if not is_float(array.dtype):
        raise _not_floats(array, name)
    return memory.adopt(array)


def checked_batches(route: Route, experts: Sequence[int], arrays: Any, name: str) -> list[Rows]:
    """Return a row for each row of every local expert's batch, all of one width and dtype."""
    _check_experts(experts, arrays, name)
    batches: list[Rows] = []
    for expert, count in zip(experts, route.arrivals.batch_sizes, strict=True):
        array = arrays[expert]
        if batches and (rows := route.memory.adopt_if_like(array, count, batches[0])):
            batches.append(rows)
            continue
        label = f"{name}[{expert}]"
        rows = checked_rows(route.memory, array, label)
        if rows.count != count:
            raise ValueError(f"{label} has {rows.count} rows, but that expert was given {count}")
        if batches:
            check_like(rows, label, batches[0].width, batches[0].dtype, f"{name}[{experts[0]}]")
        batches.append(rows)
    return batches


def check_like(rows: Rows, name: str, width: int, dtype: DType, other: str) -> None:
    if rows.width != width:
        raise ValueError(f"the width of {name} is {rows.width}, but that of {other} is {width}")
    if rows.dtype != dtype:
        raise TypeError(f"the dtype of {name} is {rows.dtype}, but that of {other} is {dtype}")


def _not_a_matrix(array: Any, name: str, axes: str) -> ValueError:
    return ValueError(f"{name} must have the shape ({axes}), not {tuple(array.shape)}")


def _not_floats(array: Any, name: str) -> TypeError:
    return TypeError(f"{name} must hold real floating-point numbers, not {array.dtype}")


def _check_experts(experts: Sequence[int], arrays: Any, name: str) -> None:
    if not isinstance(arrays, (dict, Mapping)):
        raise TypeError(f"{name} must map expert ids to arrays, not be a {type(arrays).__name__}")
    local = set(experts)
    if arrays.keys() == local:
        return
    for expert in arrays:
        if expert not in local:
            raise ValueError(
                f"{name} has rows for expert {expert!r}, which is not local: "
                f"this rank holds {list(experts)}"
            )
    missing = [expert for expert in experts if expert not in arrays]
    raise ValueError(f"{name} lacks the local experts {missing}; even an empty batch needs one")
