"""Counts the wrong elements that a call has left on this rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import HALVES
from hpccoll.cli.bench import data


class Checker:
    def __init__(self, rank: int, size: int, root: int, op: str, x: NDArray[Any]) -> None:
        self._rank = rank
        self._size = size
        self._root = root
        self._op = op
        self._x = x

    def count_wrong(self, collective: str, out: NDArray[Any]) -> int:
        rank, size, x = self._rank, self._size, self._x
        if collective in ("reduce", "gather") and rank != self._root:
            return self._not_from(rank, x)
        match collective:
            case "broadcast":
                return self._not_from(self._root, x)
            case "scatter":
                return self._not_from(self._root, out, rank * out.size)
            case "sendrecv":
                return self._not_from((rank - 1) % size, out)
            case "all_gather" | "gather" | "all_to_all":
                start = rank * out.size // size if collective == "all_to_all" else 0
                blocks = enumerate(np.split(out, size))
                return sum(self._not_from(peer, block, start) for peer, block in blocks)
            case "reduce_scatter":
                return self._not_reduced(size, out, rank * out.size)
            case "scan":
                return self._not_reduced(rank + 1, x)
            case _:
                return self._not_reduced(size, x)

    def _not_from(self, rank: int, result: NDArray[Any], start: int = 0) -> int:
        expected = data.contribution(rank, self._x.size, result.dtype)
        return data.count_wrong(result, expected, 0, start)

    def _not_reduced(self, ranks: int, result: NDArray[Any], start: int = 0) -> int:
        expected = data.reduction(self._op, ranks, self._x.size, result.dtype)
        roundings = 1 if result.dtype in HALVES else 2 * ranks
        return data.count_wrong(result, expected, roundings, start)
