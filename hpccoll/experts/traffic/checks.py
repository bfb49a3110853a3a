"""Refuses arguments that do not fit, before anything is sent."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpccoll.arrays.dtypes import FLOATS, DType
from hpccoll.arrays.libraries import library_of
from hpccoll.experts.traffic.handle import Route
from hpccoll.experts.traffic.memory import Memory, Rows, dtype_of


def check_matrix(array: Any, name: str, axes: str) -> None:
    if array.ndim != 2:
        raise ValueError(f"{name} must have the shape ({axes}), not {tuple(array.shape)}")


def check_routing(token_count: int, expert_indices: Any, weights: Any) -> None:
    library_of(expert_indices, "expert_indices")
    library_of(weights, "weights")
    check_matrix(expert_indices, "expert_indices", "tokens, choices")
    if dtype_of(expert_indices).kind not in "iu":
        raise TypeError(f"expert_indices must hold integers, not {expert_indices.dtype}")
    _check_floats(weights, "weights")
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
    check_matrix(array, name, "rows, width")
    _check_floats(array, name)
    return memory.adopt(array)


def checked_batches(route: Route, experts: Sequence[int], arrays: Any, name: str) -> list[Rows]:
    """Return a row for each row of every local expert's batch, all of one width and dtype."""
    _check_experts(experts, arrays, name)
    starts = route.arrivals.batch_starts
    batches: list[Rows] = []
    for index, expert in enumerate(experts):
        array, count = arrays[expert], starts[index + 1] - starts[index]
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


def _check_floats(array: Any, name: str) -> None:
    if dtype_of(array) not in FLOATS:
        raise TypeError(f"{name} must hold real floating-point numbers, not {array.dtype}")


def _check_experts(experts: Sequence[int], arrays: Any, name: str) -> None:
    if not isinstance(arrays, Mapping):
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
