"""`ProcessGroup`'s collectives that combine or copy whole arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hpccoll.group.call_family import CallFamily
from hpccoll.group.order import fix_order

if TYPE_CHECKING:
    from collections.abc import Iterable

    from mpi4py import MPI

# The lean entry matches these by identity. A status of 0 from it means that the call is done.
ALL_REDUCE, REDUCE, BROADCAST = "all_reduce", "reduce", "broadcast"
SCAN, EXCLUSIVE_SCAN = "scan", "exclusive_scan"


class ElementwiseCalls(CallFamily):
    def all_reduce(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combine every rank's `x` with `op`, and give all ranks the same bits.

        The result goes to `x`, or to `out` with `x` untouched, and is returned. A scalar gives a
        scalar. With `reproducible`, rounding depends only on the group's size.
        """
        choice = fix_order(algorithm) if reproducible else algorithm
        if async_op:
            return self._start(ALL_REDUCE, x, out, op, None, choice)
        try:
            if status := self._enter(ALL_REDUCE, x, out, op, None, choice):
                return self._complete(status, ALL_REDUCE, x, out, op, None, choice)
        except BaseException as error:
            self._interrupt(error)
            raise
        return x if out is None else out

    def reduce(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        root: int = 0,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Like `all_reduce` on `root`. Elsewhere it writes nothing and returns None."""
        choice = fix_order(algorithm) if reproducible else algorithm
        if async_op:
            return self._start(REDUCE, x, out, op, root, choice)
        result = x if out is None else out
        try:
            if status := self._enter(REDUCE, x, out, op, root, choice):
                result = self._complete(status, REDUCE, x, out, op, root, choice)
        except BaseException as error:
            self._interrupt(error)
            raise
        return result if root == self.rank else None

    def broadcast(
        self, x: Any, *, root: int = 0, algorithm: str | None = None, async_op: bool = False
    ) -> Any:
        """Copy `root`'s `x` into every other rank's, and return it."""
        if async_op:
            return self._start(BROADCAST, x, None, None, root, algorithm)
        try:
            if status := self._enter(BROADCAST, x, None, None, root, algorithm):
                return self._complete(status, BROADCAST, x, None, None, root, algorithm)
        except BaseException as error:
            self._interrupt(error)
            raise
        return x

    def scan(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combine the `x` of ranks up to this one, or with `exclusive` of those before it.

        The result goes to `x` or `out`. An exclusive scan gives rank 0 the op's identity.
        """
        collective = EXCLUSIVE_SCAN if exclusive else SCAN
        if async_op:
            return self._start(collective, x, out, op, None, algorithm)
        try:
            status = self._enter(collective, x, out, op, None, algorithm)
            return self._complete(status, collective, x, out, op, None, algorithm)
        except BaseException as error:
            self._interrupt(error)
            raise

    def all_reduce_many(
        self,
        arrays: Iterable[Any],
        op: str | MPI.Op = "sum",
        *,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """All-reduce each array in place, in few messages. Shapes and dtypes may differ."""
        choice = fix_order(algorithm) if reproducible else algorithm
        is_simple = isinstance(arrays, list | tuple) and algorithm is None and not async_op
        if (
            is_simple
            and type(op) is str
            and self._membership.lean_fusion.run([*arrays], op, choice)
        ):
            return arrays
        return self._submit(
            self._recipes.all_reduce_many, arrays, op, algorithm=choice, async_op=async_op
        )

    def exact_sum(self, x: Any) -> float:
        """Return the sum of all elements of every rank's real `x`, rounded once.

        It depends neither on the number of ranks, nor on how the elements are divided among them.
        """
        return self._membership.exact_sum.run(x, x)

    def exact_dot(self, x: Any, y: Any) -> float:
        """Like `exact_sum` of `x * y`, with no product rounded. The two have the same shape."""
        return self._membership.exact_dot.run(x, y)
