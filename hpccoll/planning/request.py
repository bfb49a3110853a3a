"""Checks a call's arguments, and reduces them to what the ranks must agree on."""

from typing import Any, NamedTuple

from hpccoll.arrays import dtypes
from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.dtypes import DType
from hpccoll.config.values import as_integer
from hpccoll.planning.selection import AUTO
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import COLLECTIVES, EXCLUSIVE_SCAN, Collective
from hpccoll.schedules.registry import Algorithm, Order
from hpccoll_kernels.cpu import reduction_kernel
from hpccoll_kernels.user_op import UserOp


class Request(NamedTuple):
    call: str  # as the user knows it, which may be built on another collective
    collective: str
    dtype: DType
    op: str | None = None
    root: int | None = None
    algorithm: Algorithm | None = None
    on_device: bool = False


def check_request(
    name: str, x: Buffer | Template, op: object, root: object, algorithm: object, size: int
) -> Request:
    collective = COLLECTIVES[name]
    dtype = dtypes.native(x.dtype)
    op_name = dtypes.op_name(op, dtype) if collective.has_op else None
    if op_name == "mean" and collective.is_scan:
        raise TypeError("op 'mean' is not defined for a scan")
    if isinstance(op_name, UserOp):
        _check_user_op(op_name, collective, dtype)
    return Request(
        name,
        name,
        dtype,
        op_name,
        check_integer("root", root, range(size)) if collective.has_root else None,
        check_algorithm(name, algorithm),
        x.on_device,
    )


def _check_user_op(op: UserOp, collective: Collective, dtype: DType) -> None:
    if collective is EXCLUSIVE_SCAN:
        raise TypeError(f"an exclusive scan needs the op's identity, which {op!r} does not give")
    reduction_kernel(op, dtype, dtype)  # on every rank, though not all may come to reduce


def check_integer(name: str, value: Any, allowed: range) -> int:
    number = as_integer(name, value)
    if number not in allowed:
        raise ValueError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


def check_algorithm(collective: str, algorithm: object) -> Algorithm | None:
    if algorithm is None or isinstance(algorithm, Algorithm):  # which a plan has found already
        return algorithm
    if algorithm is Order.REPRODUCIBLE:
        return registry.reproducible(collective)
    if algorithm is Order.CONFLICTING:
        raise ValueError("reproducible=True fixes the algorithm, so algorithm must be None")
    if not isinstance(algorithm, str):
        raise TypeError(f"algorithm must be a name or None, not {type(algorithm).__name__}")
    name = algorithm.lower()
    return None if name == AUTO else registry.find(collective, name)
