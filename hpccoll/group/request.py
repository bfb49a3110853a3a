"""Checks a call's arguments, and reduces them to what the ranks must agree on."""

import operator
from typing import Any, NamedTuple

from hpccoll.arrays import dtypes
from hpccoll.arrays.buffer import Buffer
from hpccoll.arrays.dtypes import DType
from hpccoll.group.selection import AUTO
from hpccoll.schedules import registry
from hpccoll.schedules.registry import Algorithm


class Request(NamedTuple):
    collective: str
    dtype: DType
    op: str | None
    root: int | None
    algorithm: Algorithm | None
    on_device: bool


def check_request(
    collective: str, x: Buffer, op: object, root: object, algorithm: object, size: int
) -> Request:
    dtype = dtypes.native(x.dtype)
    return Request(
        collective,
        dtype,
        None if collective == "broadcast" else dtypes.op_name(op, dtype),
        None if collective == "all_reduce" else check_integer("root", root, range(size)),
        _check_algorithm(collective, algorithm),
        x.on_device,
    )


def check_integer(name: str, value: Any, allowed: range) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = operator.index(value)
    if number not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


def _check_algorithm(collective: str, algorithm: object) -> Algorithm | None:
    if algorithm is None:
        return None
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or None, not {type(algorithm).__name__}")
    name = algorithm.lower()
    return None if name == AUTO else registry.find(collective, name)
