"""Dispatch and combine: checks the arguments, plans the route, and agrees with the other ranks."""

import enum
import itertools
import math
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import FLOATS, DType, named
from hpccoll.arrays.libraries import is_tensor, library_of
from hpccoll.errors import MismatchError
from hpccoll.experts.config import capacity_of, check_values
from hpccoll.experts.memory import Memory, Rows, is_float, memory_of, numpy_dtype, on_host
from hpccoll.experts.movement import Mover, Result, Route, Steps, finish
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll_kernels.routing import Departures, plan_arrivals, plan_departures
from hpccoll_kernels.routing.records import CHOICE

Batches = dict[int, Any]

TOKENS_ALIKE = "dispatch needs every rank's tokens to be alike"
OUTPUTS_ALIKE = "combine needs every rank's outputs to be alike"
NO_ROWS = -1  # in place of a row type, from a rank that holds no experts

# Grad modes. Ranks decide together whether to record a call, as its backward pass is collective.
NOT_TORCH, DISABLED, ENABLED, WANTS_GRADIENT = range(4)
RECORDING = (ENABLED, WANTS_GRADIENT)


class Pass(enum.IntEnum):
    DISPATCH = enum.auto()
    COMBINE = enum.auto()
    COMBINE_BACKWARD = enum.auto()
    COMBINE_BACKWARD_ALONE = enum.auto()
    DISPATCH_BACKWARD = enum.auto()
    ASYNC_START = enum.auto()
    AGGREGATE = enum.auto()


BACKWARD_PASSES = {
    Pass.COMBINE_BACKWARD: "combine",
    Pass.COMBINE_BACKWARD_ALONE: "combine, with none of dispatch to follow",
    Pass.DISPATCH_BACKWARD: "dispatch",
}

_layer_numbers: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


class Handle:
    """Ties `combine` to a `dispatch`. It may be used any number of times."""

    def __init__(self, route: Route, weights: Any, link: Any) -> None:
        self._route = route
        self._weights = weights
        self._link = link  # an empty tensor, through which autograd gets from combine to dispatch

    @property
    def tokens_per_expert(self) -> NDArray[np.int64]:
        """How many of this rank's choices each expert took."""
        departures = self._route.departures
        return np.bincount(departures.choices["expert"], minlength=len(departures.demand))

    @property
    def tokens_dropped(self) -> int:
        """How many of this rank's choices found their expert full."""
        departures = self._route.departures
        return int(departures.demand.sum()) - len(departures.choices)


class Dispatcher:
    """`holders[e]` lists the ranks that hold expert e, its owner first.

    A batch has a row for each choice of its expert, by the rank that made it and then by token.

    The `_steps` forms yield each `Work` that they need finished. Every resumption may start another
    collective, so all ranks must resume them at the same points among the group's other calls.
    """

    def __init__(
        self, group: ProcessGroup, holders: Sequence[Sequence[int]], capacity_factor: float | None
    ) -> None:
        self._group = group
        # Ranks make a group's layers in the same order, and so number them alike.
        self._layer = next(_layer_numbers.setdefault(group, itertools.count(1)))
        self._route_numbers = itertools.count(1)
        self._rank, self._size = group.rank, group.size
        self._capacity_factor = capacity_factor
        self._blocking, self._overlapping = Mover(group, False), Mover(group, True)
        servers = [self._rank if self._rank in ranks else ranks[0] for ranks in holders]
        self._servers = np.array(servers, np.int64)
        is_local = self._servers == self._rank
        self._experts: list[int] = np.flatnonzero(is_local).tolist()
        self._batch_of_expert = np.cumsum(is_local, dtype=np.int64) - 1

    @signals.deferred
    def dispatch(self, tokens: Any, expert_indices: Any, weights: Any) -> tuple[Batches, Handle]:
        with self._group._refusing_on_error():
            steps = self._dispatch(self._blocking, tokens, expert_indices, weights)
        return finish(steps)

    def dispatch_steps(
        self, tokens: Any, expert_indices: Any, weights: Any
    ) -> Steps[tuple[Batches, Handle]]:
        return self._dispatch(self._overlapping, tokens, expert_indices, weights)

    @signals.deferred
    def combine(self, outputs: Mapping[int, Any], handle: Handle) -> Any:
        with self._group._refusing_on_error():
            steps = self._combine(self._blocking, outputs, handle)
        return finish(steps)

    def combine_steps(self, outputs: Mapping[int, Any], handle: Handle) -> Steps[Any]:
        return self._combine(self._overlapping, outputs, handle)

    @signals.deferred
    def combine_backward(
        self, grad_y: Any, outputs: Mapping[int, Any], handle: Handle, reaches_dispatch: bool = True
    ) -> tuple[Batches, Any]:
        """Return the gradients of the outputs, and of the routing's weights."""
        with self._group._refusing_on_error():
            route, weights = self._route_of(handle), handle._weights
            batches = _checked_batches(route, self._experts, outputs, "outputs")
            rows = _checked_rows(route.memory, grad_y, "grad_y")
            if rows.count != route.token_count:
                raise ValueError(f"grad_y has {rows.count} rows, but y has {route.token_count}")
            if batches:
                _check_like(rows, "grad_y", batches[0].width, batches[0].dtype, "y")
        kind = Pass.COMBINE_BACKWARD if reaches_dispatch else Pass.COMBINE_BACKWARD_ALONE
        steps = self._blocking.to_gradients(route, rows, batches, math.prod(weights.shape))
        grad_outputs, grad_weights = finish(self._signed(steps, kind, route.number))
        grad_weights = grad_weights.reshape(weights.shape)
        memory = memory_of(weights, "weights")
        return self._by_id(grad_outputs), memory.upload(grad_weights, weights)

    def dispatch_backward(self, grad_batches: Mapping[int, Any], handle: Handle) -> Any:
        """Return the gradient of the tokens."""
        with self._group._refusing_on_error():
            route = self._route_of(handle)
        return self._dispatch_backward(grad_batches, route)

    def sign(self, kind: Pass, route_number: int = 0) -> None:
        """Put the layer and the pass in the next fingerprint, since exchanges can look alike."""
        self._group._sign(self._layer, kind, route_number)

    def _dispatch(
        self, mover: Mover, tokens: Any, expert_indices: Any, weights: Any
    ) -> Steps[tuple[Batches, Handle]]:
        """Check and plan at once: when the steps get their turn, other ranks count on them."""
        memory = memory_of(tokens, "tokens")
        rows = _checked_rows(memory, tokens, "tokens")
        _check_routing(rows.count, expert_indices, weights)
        indices = on_host(expert_indices, np.int64)
        token_count, k = indices.shape
        capacity = capacity_of(self._capacity_factor, token_count, k, len(self._servers))
        mode = _grad_mode_of(memory, [tokens])
        notes = _encode_row_type(rows.width, rows.dtype), mode
        plain_weights = on_host(weights, np.float64)
        departures = plan_departures(
            indices, plain_weights, self._servers, capacity, self._rank, self._size, notes
        )
        if mode in RECORDING and is_tensor(weights):
            weights = weights.clone()  # the values now sent are those that get the gradient
        steps = self._send_tokens(mover, memory, tokens, rows, weights, departures)
        return self._signed(steps, Pass.DISPATCH)

    def _send_tokens(
        self,
        mover: Mover,
        memory: Memory,
        tokens: Any,
        rows: Rows,
        weights: Any,
        departures: Departures,
    ) -> Steps[tuple[Batches, Handle]]:
        manifest: NDArray[np.int64] = np.empty(departures.manifest.shape, np.int64)
        yield from mover.all_to_all(departures.manifest, None, manifest, None)
        _, counts, row_types, modes = manifest.T.tolist()
        _common_row_type(row_types, TOKENS_ALIKE, "hidden size")
        is_recorded = _is_recorded(modes, self._rank, "dispatch")
        number = next(self._route_numbers)

        choices = np.empty(sum(counts), CHOICE)
        yield from mover.all_to_all(departures.choices, departures.choice_counts, choices, counts)
        arrivals = plan_arrivals(
            departures, manifest, choices, self._batch_of_expert, len(self._experts), self._rank
        )
        route = Route(
            self, number, memory, rows.count, rows.width, rows.dtype, departures, arrivals
        )
        batches = yield from mover.to_batches(route, rows)

        link = None
        if is_recorded:
            from hpccoll.experts.torch import record_dispatch

            backward = partial(self._autograd_dispatch_backward, route)
            link, batches = record_dispatch(tokens, batches, backward)
        return self._by_id(batches), Handle(route, weights, link)

    def _combine(self, mover: Mover, outputs: Mapping[int, Any], handle: Handle) -> Steps[Any]:
        route = self._route_of(handle)
        batches = _checked_batches(route, self._experts, outputs, "outputs")
        arrays = [outputs[expert] for expert in self._experts]
        steps = self._send_outputs(mover, arrays, batches, handle)
        return self._signed(steps, Pass.COMBINE, route.number)

    def _send_outputs(
        self, mover: Mover, arrays: list[Any], batches: Sequence[Rows], handle: Handle
    ) -> Steps[Any]:
        route = handle._route
        mode = _grad_mode_of(route.memory, [handle._link, handle._weights, *arrays])
        width, dtype, is_recorded = yield from self._agree(mover, batches, mode)
        rows = yield from mover.reduce(route, batches, width, dtype, weighted=True)
        y = route.memory.export(rows.array)
        if is_recorded:
            from hpccoll.experts.torch import record_combine

            backward = partial(self._autograd_combine_backward, handle)
            return record_combine(y, arrays, handle._weights, handle._link, backward)
        return y

    def _agree(
        self, mover: Mover, batches: Sequence[Rows], mode: int
    ) -> Steps[tuple[int, DType, bool]]:
        """Return the outputs' width and dtype, and whether autograd records the call.

        A rank that holds no experts can learn none of them in another way.
        """
        row_type = _encode_row_type(batches[0].width, batches[0].dtype) if batches else NO_ROWS
        report = np.array([[row_type, mode]], np.int64)
        reports = np.empty((self._size, report.size), np.int64)
        yield from mover.all_gather(report, reports)
        row_types, modes = reports.T.tolist()
        width, dtype = _decode_row_type(_common_row_type(row_types, OUTPUTS_ALIKE, "width"))
        return width, dtype, _is_recorded(modes, self._rank, "combine")

    @signals.deferred
    def _dispatch_backward(self, grad_batches: Mapping[int, Any], route: Route) -> Any:
        width, dtype = route.width, route.dtype
        with self._group._refusing_on_error():
            batches = _checked_batches(route, self._experts, grad_batches, "grad_batches")
            if batches:
                _check_like(batches[0], "grad_batches", width, dtype, "the tokens")
        steps = self._blocking.reduce(route, batches, width, dtype, weighted=False)
        rows = finish(self._signed(steps, Pass.DISPATCH_BACKWARD, route.number))
        return route.memory.export(rows.array)

    def _autograd_dispatch_backward(self, route: Route, grad_batches: Sequence[Any]) -> Any:
        return self._dispatch_backward(self._by_id(grad_batches), route)

    def _autograd_combine_backward(
        self, handle: Handle, grad_y: Any, outputs: Sequence[Any], reaches_dispatch: bool
    ) -> tuple[list[Any], Any]:
        grad_outputs, grad_weights = self.combine_backward(
            grad_y, self._by_id(outputs), handle, reaches_dispatch
        )
        return list(grad_outputs.values()), grad_weights

    def _by_id(self, arrays: Sequence[Any]) -> Batches:
        return dict(zip(self._experts, arrays, strict=True))

    def _signed(self, steps: Steps[Result], kind: Pass, route_number: int = 0) -> Steps[Result]:
        self.sign(kind, route_number)
        try:
            return (yield from steps)
        except MismatchError as error:
            if kind in BACKWARD_PASSES:
                error.add_note(
                    f"This rank was in the backward pass of {BACKWARD_PASSES[kind]}, for call "
                    f"{route_number} of the group's expert manager {self._layer}. All ranks must "
                    "run the same backward passes, in the same order."
                )
            raise

    def _route_of(self, handle: Handle) -> Route:
        if not isinstance(handle, Handle):
            raise TypeError(f"handle must be what dispatch returned, not a {type(handle).__name__}")
        if handle._route.dispatcher is not self:
            raise ValueError("handle comes from another manager's dispatch")
        return handle._route


@lru_cache
def _encode_row_type(width: int, dtype: DType) -> int:
    """Encode the rows' width and dtype in one integer, to report to the other ranks."""
    return width * len(FLOATS.names) + FLOATS.names.index(dtype.name)


@lru_cache
def _decode_row_type(row_type: int) -> tuple[int, DType]:
    width, index = divmod(row_type, len(FLOATS.names))
    return width, named(FLOATS.names[index])


def _common_row_type(row_types: Sequence[int], requirement: str, width_name: str) -> int:
    """Ranks have the same `row_types`, so all raise or none does, and the group stays usable."""
    distinct = set(row_types) - {NO_ROWS}
    if len(distinct) == 1:
        return distinct.pop()
    findings = []
    for rank in sorted(map(row_types.index, distinct)):
        width, dtype = _decode_row_type(row_types[rank])
        findings.append(f"rank {rank}'s are {dtype} of {width_name} {width}")
    raise MismatchError(f"{requirement}, but {'; '.join(findings)}")


def _grad_mode_of(memory: Memory, inputs: Sequence[Any]) -> int:
    if not memory.is_torch:
        return NOT_TORCH
    if not sys.modules["torch"].is_grad_enabled():
        return DISABLED
    return WANTS_GRADIENT if any(is_tensor(x) and x.requires_grad for x in inputs) else ENABLED


def _is_recorded(modes: Sequence[int], rank: int, call: str) -> bool:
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


def _check_routing(token_count: int, expert_indices: Any, weights: Any) -> None:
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


def _checked_rows(memory: Memory, array: Any, name: str) -> Rows:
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


def _checked_batches(route: Route, experts: Sequence[int], arrays: Any, name: str) -> list[Rows]:
    """Return a row for each row of every local expert's batch, all of one width and dtype."""
    _check_experts(experts, arrays, name)
    batches: list[Rows] = []
    for expert, count in zip(experts, route.arrivals.batch_sizes, strict=True):
        array = arrays[expert]
        if batches and (rows := route.memory.adopt_if_like(array, count, batches[0])):
            batches.append(rows)
            continue
        label = f"{name}[{expert}]"
        rows = _checked_rows(route.memory, array, label)
        if rows.count != count:
            raise ValueError(f"{label} has {rows.count} rows, but that expert was given {count}")
        if batches:
            _check_like(rows, label, batches[0].width, batches[0].dtype, f"{name}[{experts[0]}]")
        batches.append(rows)
    return batches


def _check_like(rows: Rows, name: str, width: int, dtype: DType, other: str) -> None:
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
