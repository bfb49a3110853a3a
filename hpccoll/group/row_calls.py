"""`ProcessGroup`'s collectives that join rows or deal them out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

from numpy import ndarray

from hpccoll.group.call_family import CallFamily

if TYPE_CHECKING:
    from collections.abc import Sequence

    from mpi4py import MPI
    from numpy.typing import NDArray

    Counts: TypeAlias = Sequence[SupportsIndex] | NDArray[Any]

# The lean entry matches these by identity.
ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = "all_gather", "reduce_scatter", "all_to_all"


class RowCalls(CallFamily):
    def all_gather(
        self,
        x: Any,
        *,
        counts: Counts | str | None = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return every rank's rows, joined in rank order.

        Ranks with different numbers of rows give all of them as `counts`, or `counts="auto"`.
        """
        is_simple = counts is None and algorithm is None and not (return_counts or async_op)
        if type(x) is ndarray and is_simple:
            try:
                if status := self._table.repeat(ALL_GATHER, x, out, None):
                    return self._repeats.complete(status, ALL_GATHER, x, out, None)
            except BaseException as error:
                self._interrupt(error)
                raise
            return out
        return self._submit(
            self._recipes.all_gather,
            x,
            counts=counts,
            out=out,
            return_counts=return_counts,
            algorithm=algorithm,
            async_op=async_op,
        )

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Counts | str | None = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Like `all_gather` on `root`. Elsewhere it returns None."""
        is_simple = counts is None and algorithm is None and not (return_counts or async_op)
        if type(x) is ndarray and type(root) is int and is_simple:
            return self._repeats.call("gather", x, out, root)
        return self._submit(
            self._recipes.gather,
            x,
            root=root,
            counts=counts,
            out=out,
            return_counts=return_counts,
            algorithm=algorithm,
            async_op=async_op,
        )

    def scatter(
        self,
        x: Any,
        *,
        root: int = 0,
        counts: Counts | None = None,
        out: Any = None,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's rows of `root`'s `x`. The other ranks pass None."""
        return self._submit(
            self._recipes.scatter,
            x,
            root=root,
            counts=counts,
            out=out,
            algorithm=algorithm,
            async_op=async_op,
        )

    def reduce_scatter(
        self,
        x: Any,
        op: str | MPI.Op = "sum",
        *,
        counts: Counts | None = None,
        out: Any = None,
        reproducible: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Return this rank's rows of what `all_reduce` would give."""
        is_simple = counts is None and algorithm is None and not (reproducible or async_op)
        if type(x) is ndarray and type(op) is str and is_simple:
            try:
                if status := self._table.repeat(REDUCE_SCATTER, x, out, op):
                    return self._repeats.complete(status, REDUCE_SCATTER, x, out, op)
            except BaseException as error:
                self._interrupt(error)
                raise
            return out
        return self._submit(
            self._recipes.reduce_scatter,
            x,
            op,
            counts=counts,
            out=out,
            reproducible=reproducible,
            algorithm=algorithm,
            async_op=async_op,
        )

    def all_to_all(
        self,
        x: Any,
        *,
        send_counts: Counts | None = None,
        recv_counts: Counts | None = None,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        return_counts: bool = False,
        algorithm: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Send each rank its rows of `x`, and return the rows sent here, in rank order.

        Given axes, it cuts `x` along `split_axis`, and joins the pieces along `concat_axis`.
        """
        is_on_rows = split_axis == 0 == concat_axis
        is_simple = type(x) is ndarray and is_on_rows and algorithm is None and not async_op
        if is_simple and x.ndim and not x.dtype.hasobject:
            if send_counts is None and recv_counts is None and not return_counts:
                try:
                    if status := self._table.repeat(ALL_TO_ALL, x, out, None):
                        return self._repeats.complete(status, ALL_TO_ALL, x, out, None)
                except BaseException as error:
                    self._interrupt(error)
                    raise
                return out
            result, counts = self._membership.lean_all_to_all.run(x, send_counts, recv_counts, out)
            return (result, counts) if return_counts else result
        return self._submit(
            self._recipes.all_to_all,
            x,
            send_counts=send_counts,
            recv_counts=recv_counts,
            split_axis=split_axis,
            concat_axis=concat_axis,
            out=out,
            return_counts=return_counts,
            algorithm=algorithm,
            async_op=async_op,
        )
