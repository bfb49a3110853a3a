"""The two ways in which rows travel. Each is the other's backward pass.

In `scatter`, a token's row goes once to each rank that serves it, to be copied into the batches
there. In `reduce`, each of those ranks adds up its rows for the token, and sends one partial sum
back. Rows that stay on their rank are read where they lie.

These are generators. If `overlap` is set they yield each `Work`, and otherwise they block.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType
from hpccoll.experts.memory import Addresses, Memory, Rows, accumulator_of
from hpccoll_kernels.float_mode import in_default_mode
from hpccoll_kernels.routing import Arrivals, Departures, Sums, addresses_of
from hpccoll_kernels.routing.records import WIRE

if TYPE_CHECKING:
    from hpccoll import ProcessGroup, Work

Result = TypeVar("Result")
Steps: TypeAlias = Generator["Work", None, Result]


class Route(NamedTuple):
    """Where one dispatch took every row. It holds no row itself."""

    dispatcher: object
    number: int  # among that dispatcher's routes
    memory: Memory
    token_count: int
    width: int
    dtype: DType
    departures: Departures
    arrivals: Arrivals


def finish(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


class Mover:
    def __init__(self, group: ProcessGroup, overlap: bool) -> None:
        self._group = group
        self._overlap = overlap

    def all_to_all(
        self, x: Any, sent: list[int] | None, out: Any, received: list[int] | None
    ) -> Iterable[Work]:
        work = self._group.all_to_all(
            x, send_counts=sent, recv_counts=received, out=out, async_op=self._overlap
        )
        return _awaiting(work) if self._overlap else ()

    def all_gather(self, x: Any, out: Any) -> Iterable[Work]:
        work = self._group.all_gather(x, out=out, async_op=self._overlap)
        return _awaiting(work) if self._overlap else ()

    def scatter(self, route: Route, tokens: Rows) -> Steps[tuple[Addresses, Rows]]:
        """Return the address of every batch row's token, and the arrivals that hold some."""
        memory, departures, arrivals = route.memory, route.departures, route.arrivals
        width, dtype = tokens.width, tokens.dtype
        leaving = memory.empty(len(departures.sent_tokens), width, dtype)
        arriving = memory.empty(sum(arrivals.row_counts), width, dtype)
        arrays = np.array((arriving.address, tokens.address), np.int64)
        row_bytes = width * dtype.itemsize
        memory.gather(leaving, addresses_of(departures.sent_tokens, arrays, row_bytes))
        yield from self.all_to_all(
            leaving.array, departures.row_counts, arriving.array, arrivals.row_counts
        )
        return addresses_of(arrivals.origins, arrays, row_bytes), arriving

    def reduce(
        self, route: Route, batches: Sequence[Rows], width: int, dtype: DType, weighted: bool
    ) -> Steps[Rows]:
        """Return, for each token, the sum of its rows in all ranks' batches."""
        memory, departures, arrivals = route.memory, route.departures, route.arrivals
        wide = accumulator_of(dtype)
        leaving = memory.empty(sum(arrivals.row_counts), width, wide)
        arriving = memory.empty(len(departures.sent_tokens), width, wide)
        arrays = np.array([rows.address for rows in (arriving, *batches)], np.int64)

        def add_up(target: Rows, sums: Sums) -> None:
            starts, terms = sums
            sources = addresses_of(terms, arrays, width * dtype.itemsize)
            weights = _weights_of(terms, wide) if weighted else None
            memory.weighted_sum(target, starts, sources, weights, dtype)

        add_up(leaving, arrivals.partial_sums)
        yield from self.all_to_all(
            leaving.array, arrivals.row_counts, arriving.array, departures.row_counts
        )
        del leaving  # the result may take its place

        result = memory.empty(route.token_count, width, dtype)
        if wide == dtype or not arriving.count:
            add_up(result, departures.token_sums)
        else:
            # A kernel reads one dtype, so the local rows become one more float32 partial sum.
            own = memory.empty(route.token_count, width, wide)
            local_sums, wire_sums = _separate(departures.token_sums)
            add_up(own, local_sums)
            tokens = np.arange(route.token_count + 1)
            sources = np.insert(
                addresses_of(wire_sums.terms, arrays, arriving.row_bytes),
                wire_sums.starts[:-1],
                tokens[:-1] * own.row_bytes + own.address,
            )
            memory.weighted_sum(result, wire_sums.starts + tokens, sources, None, wide)
        return result

    def to_batches(self, route: Route, tokens: Rows) -> Steps[list[Any]]:
        """Return each local expert's tokens."""
        sources, _keep_alive = yield from self.scatter(route, tokens)
        batches = route.memory.empty(len(sources), tokens.width, tokens.dtype)
        route.memory.gather(batches, sources)
        return _split(route, batches)

    def to_gradients(
        self, route: Route, grad_y: Rows, outputs: Sequence[Rows], choice_count: int
    ) -> Steps[tuple[list[Any], NDArray[np.float64]]]:
        """Return the gradients of each local expert's outputs, and of the flattened weights."""
        memory, departures, arrivals = route.memory, route.departures, route.arrivals
        width, dtype = grad_y.width, grad_y.dtype
        sources, _keep_alive = yield from self.scatter(route, grad_y)
        grad_outputs = memory.empty(len(sources), width, dtype)
        one_each = np.arange(len(sources) + 1)
        weights = _weights_of(arrivals.origins, accumulator_of(dtype))
        memory.weighted_sum(grad_outputs, one_each, sources, weights, dtype)

        output_rows = np.empty(len(sources), np.int64)
        for rows, (start, stop) in zip(outputs, pairwise(arrivals.batch_starts), strict=True):
            output_rows[start:stop] = np.arange(rows.count) * rows.row_bytes + rows.address
        products = memory.dots(output_rows, sources, width, dtype)[arrivals.places]

        returned = np.empty(len(departures.choices), products.dtype)
        yield from self.all_to_all(
            products, arrivals.choice_counts, returned, departures.choice_counts
        )
        grad_weights = np.zeros(choice_count)
        grad_weights[departures.positions] = returned
        return _split(route, grad_outputs), grad_weights


def _awaiting(work: Work) -> Steps[None]:
    yield work
    work.wait()


def _split(route: Route, batches: Rows) -> list[Any]:
    export, array = route.memory.export, batches.array
    return [export(array[start:stop]) for start, stop in pairwise(route.arrivals.batch_starts)]


def _separate(sums: Sums) -> tuple[Sums, Sums]:
    """Return the sums of the local terms alone, and of the others."""
    is_wire = sums.terms["array"] == WIRE
    wire_starts = np.concatenate([[0], np.cumsum(is_wire)])[sums.starts]
    local = Sums(sums.starts - wire_starts, sums.terms[~is_wire])
    return local, Sums(wire_starts, sums.terms[is_wire])


@in_default_mode
def _weights_of(terms: NDArray[np.void], dtype: np.dtype[Any]) -> NDArray[Any]:
    return terms["weight"].astype(dtype)
