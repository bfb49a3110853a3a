"""Checks the user's arguments, plans the route, and agrees with the other ranks on autograd."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType
from hpccoll.arrays.libraries import device_of, is_tensor, library_of
from hpccoll.experts.capacity import capacity_of
from hpccoll.experts.traffic import checks, grad_modes
from hpccoll.experts.traffic.device import CupyMemory, DeviceTensorMemory
from hpccoll.experts.traffic.forms import NO_ROWS, common_form, form_of, width_and_dtype
from hpccoll.experts.traffic.handle import Handle, Route
from hpccoll.experts.traffic.host import HostTensorMemory, NumpyMemory
from hpccoll.experts.traffic.memory import Memory, Rows, on_host
from hpccoll.experts.traffic.movement import Mover, Steps, finish
from hpccoll.experts.traffic.signer import Pass, Signer
from hpccoll.group import lockstep
from hpccoll.native import signals
from hpccoll_kernels.routing import Departures, plan_arrivals, plan_departures
from hpccoll_kernels.routing.records import CHOICE

if TYPE_CHECKING:
    from hpccoll import ProcessGroup

Batches = dict[int, Any]

TOKENS_ALIKE = "dispatch needs every rank's tokens to be alike"
OUTPUTS_ALIKE = "combine needs every rank's outputs to be alike"


class Dispatcher:
    """`holders[e]` lists the ranks that hold expert e, its owner first.

    A batch has a row for each choice of its expert, by the rank that made it and then by token.

    The `_steps` forms yield each `Work` that they need finished. Every resumption may start another
    collective, so all ranks must resume them at the same points among the group's other calls.
    """

    def __init__(
        self, group: ProcessGroup, holders: Sequence[Sequence[int]], capacity_factor: float | None
    ) -> None:
        self._group, self._signer = group, Signer(group)
        self._route_numbers = itertools.count(1)
        self._rank, self._size = group.rank, group.size
        self._capacity_factor = capacity_factor
        self._blocking, self._overlapping = Mover(group, False), Mover(group, True)
        servers = [self._rank if self._rank in ranks else ranks[0] for ranks in holders]
        self._servers = np.array(servers, np.int64)
        is_local = self._servers == self._rank
        self._experts: list[int] = np.flatnonzero(is_local).tolist()
        self._batch_of_expert = np.cumsum(is_local, dtype=np.int64) - 1
        self._numpy_memory, self._tensor_memory = NumpyMemory(), HostTensorMemory()

    @signals.deferred
    def dispatch(self, tokens: Any, expert_indices: Any, weights: Any) -> tuple[Batches, Handle]:
        with lockstep.refusing_on_error(self._group):
            steps = self._dispatch(self._blocking, tokens, expert_indices, weights)
        return finish(steps)

    def dispatch_steps(
        self, tokens: Any, expert_indices: Any, weights: Any
    ) -> Steps[tuple[Batches, Handle]]:
        return self._dispatch(self._overlapping, tokens, expert_indices, weights)

    @signals.deferred
    def combine(self, outputs: Mapping[int, Any], handle: Handle) -> Any:
        with lockstep.refusing_on_error(self._group):
            steps = self._combine(self._blocking, outputs, handle)
        return finish(steps)

    def combine_steps(self, outputs: Mapping[int, Any], handle: Handle) -> Steps[Any]:
        return self._combine(self._overlapping, outputs, handle)

    @signals.deferred
    def combine_backward(
        self, grad_y: Any, outputs: Mapping[int, Any], handle: Handle, reaches_dispatch: bool = True
    ) -> tuple[Batches, Any]:
        """Return the gradients of the outputs, and of the routing's weights."""
        with lockstep.refusing_on_error(self._group):
            route, weights = self._route_of(handle), handle._weights
            batches = checks.checked_batches(route, self._experts, outputs, "outputs")
            rows = checks.checked_rows(route.memory, grad_y, "grad_y")
            if rows.count != route.token_count:
                raise ValueError(f"grad_y has {rows.count} rows, but y has {route.token_count}")
            if batches:
                checks.check_like(rows, "grad_y", batches[0].width, batches[0].dtype, "y")
        kind = Pass.COMBINE_BACKWARD if reaches_dispatch else Pass.COMBINE_BACKWARD_ALONE
        steps = self._blocking.to_gradients(route, rows, batches, math.prod(weights.shape))
        grad_outputs, grad_weights = finish(self._signer.signed(steps, kind, route.number))
        memory = self._memory_of(weights, "weights")
        return self._by_id(grad_outputs), memory.upload(
            grad_weights.reshape(weights.shape), weights
        )

    def dispatch_backward(self, grad_batches: Mapping[int, Any], handle: Handle) -> Any:
        """Return the gradient of the tokens."""
        with lockstep.refusing_on_error(self._group):
            route = self._route_of(handle)
        return self._dispatch_backward(grad_batches, route)

    def _dispatch(
        self, mover: Mover, tokens: Any, expert_indices: Any, weights: Any
    ) -> Steps[tuple[Batches, Handle]]:
        """Check and plan at once: when the steps get their turn, other ranks count on them."""
        memory = self._memory_of(tokens, "tokens")
        rows = checks.checked_rows(memory, tokens, "tokens")
        checks.check_routing(rows.count, expert_indices, weights)
        indices = on_host(expert_indices, np.int64)
        token_count, k = indices.shape
        capacity = capacity_of(self._capacity_factor, token_count, k, len(self._servers))
        mode = grad_modes.mode_of(memory, [tokens])
        notes = form_of(rows.width, rows.dtype), mode
        plain_weights = on_host(weights, np.float64)
        departures = plan_departures(
            indices, plain_weights, self._servers, capacity, self._rank, self._size, notes
        )
        if mode in grad_modes.RECORDING and is_tensor(weights):
            weights = weights.clone()  # the values now sent are those that get the gradient
        steps = self._send(mover, memory, tokens, rows, weights, departures)
        return self._signer.signed(steps, Pass.DISPATCH)

    def _send(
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
        _, counts, forms, modes = manifest.T.tolist()
        common_form(forms, TOKENS_ALIKE, "hidden size")
        is_recorded = grad_modes.is_recorded(modes, self._rank, "dispatch")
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
            from hpccoll.experts.traffic.autograd import record_dispatch

            link, batches = record_dispatch(tokens, batches, partial(self._undo_dispatch, route))
        return self._by_id(batches), Handle(route, weights, link)

    def _combine(self, mover: Mover, outputs: Mapping[int, Any], handle: Handle) -> Steps[Any]:
        route = self._route_of(handle)
        batches = checks.checked_batches(route, self._experts, outputs, "outputs")
        arrays = [outputs[expert] for expert in self._experts]
        steps = self._bring_home(mover, arrays, batches, handle)
        return self._signer.signed(steps, Pass.COMBINE, route.number)

    def _bring_home(
        self, mover: Mover, arrays: list[Any], batches: Sequence[Rows], handle: Handle
    ) -> Steps[Any]:
        route = handle._route
        mode = grad_modes.mode_of(route.memory, [handle._link, handle._weights, *arrays])
        width, dtype, is_recorded = yield from self._agree(mover, batches, mode)
        rows = yield from mover.homeward(route, batches, width, dtype, weighted=True)
        y = route.memory.export(rows.array)
        if is_recorded:
            from hpccoll.experts.traffic.autograd import record_combine

            backward = partial(self._undo_combine, handle)
            return record_combine(y, arrays, handle._weights, handle._link, backward)
        return y

    def _agree(
        self, mover: Mover, batches: Sequence[Rows], mode: int
    ) -> Steps[tuple[int, DType, bool]]:
        """Return the outputs' width and dtype, and whether autograd records the call.

        A rank that holds no experts can learn none of them in another way.
        """
        form = form_of(batches[0].width, batches[0].dtype) if batches else NO_ROWS
        report = np.array([[form, mode]], np.int64)
        reports = np.empty((self._size, report.size), np.int64)
        yield from mover.all_gather(report, reports)
        forms, modes = reports.T.tolist()
        width, dtype = width_and_dtype(common_form(forms, OUTPUTS_ALIKE, "width"))
        return width, dtype, grad_modes.is_recorded(modes, self._rank, "combine")

    @signals.deferred
    def _dispatch_backward(self, grad_batches: Mapping[int, Any], route: Route) -> Any:
        width, dtype = route.width, route.dtype
        with lockstep.refusing_on_error(self._group):
            batches = checks.checked_batches(route, self._experts, grad_batches, "grad_batches")
            if batches:
                checks.check_like(batches[0], "grad_batches", width, dtype, "the tokens")
        steps = self._blocking.homeward(route, batches, width, dtype, weighted=False)
        rows = finish(self._signer.signed(steps, Pass.DISPATCH_BACKWARD, route.number))
        return route.memory.export(rows.array)

    def _undo_dispatch(self, route: Route, grad_batches: Sequence[Any]) -> Any:
        return self._dispatch_backward(self._by_id(grad_batches), route)

    def _undo_combine(
        self, handle: Handle, grad_y: Any, outputs: Sequence[Any], reaches_dispatch: bool
    ) -> tuple[list[Any], Any]:
        grad_outputs, grad_weights = self.combine_backward(
            grad_y, self._by_id(outputs), handle, reaches_dispatch
        )
        return list(grad_outputs.values()), grad_weights

    def _by_id(self, arrays: Sequence[Any]) -> Batches:
        return dict(zip(self._experts, arrays, strict=True))

    def _memory_of(self, array: Any, name: str) -> Memory:
        if isinstance(array, np.ndarray):
            return self._numpy_memory
        library, device = library_of(array, name).__name__, device_of(array)
        if device == "cpu":
            return self._tensor_memory
        if not device.startswith("cuda:"):
            raise TypeError(f"{name} is on the device {device}, which hpccoll cannot reach")
        return (DeviceTensorMemory if is_tensor(array) else CupyMemory)(library, device)

    def _route_of(self, handle: Handle) -> Route:
        if not isinstance(handle, Handle):
            raise TypeError(f"handle must be what dispatch returned, not a {type(handle).__name__}")
        if handle._route.dispatcher is not self:
            raise ValueError("handle comes from another manager's dispatch")
        return handle._route
