"""Works out, from tokens' choices of experts, which rows go where. It moves none of them.

Both planners take time and memory in step with the choices, and keep them in token order.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll_kernels import native
from hpccoll_kernels.routing.records import (
    ALL_VALID,
    CHOICE,
    CHOICES,
    CURSOR,
    DATA_OFFSET,
    DROPPED,
    MANIFEST_COLUMNS,
    ROWS,
    TERM,
)

__all__ = [
    "Arrivals",
    "Departures",
    "Sums",
    "address_of",
    "addresses_of",
    "plan_arrivals",
    "plan_departures",
]

Integers = NDArray[np.int64]
Records = NDArray[np.void]

_integer_at = ctypes.c_int64.from_address


class Sums(NamedTuple):
    """Row r of the result is the weighted sum of `terms[starts[r] : starts[r + 1]]`."""

    starts: Integers
    terms: Records


class Departures(NamedTuple):
    demand: Integers  # the choices of each expert, before capacity drops any
    manifest: Integers  # how much goes to each rank
    row_counts: list[int]  # two of its columns
    choice_counts: list[int]
    sent_tokens: Records  # the token in each row that is sent
    choices: Records  # those kept, by the rank that serves them
    positions: Integers  # of each of them in the flattened routing
    token_sums: Sums  # of local experts' rows and returned ones; `plan_arrivals` completes it


class Arrivals(NamedTuple):
    row_counts: list[int]  # from each rank
    choice_counts: list[int]
    batch_starts: list[int]  # of each local expert's rows among them all, and lastly their end
    origins: Records  # the token in each of those rows
    places: Integers  # which of those rows each choice received has become
    partial_sums: Sums  # what goes back for each row received


def address_of(array: NDArray[Any]) -> int:
    return _integer_at(id(array) + DATA_OFFSET).value


def addresses_of(terms: Records, arrays: Sequence[int], row_bytes: int) -> Integers:
    """Return where each term's row is, given the addresses of the arrays that terms name."""
    addresses = np.empty(len(terms), np.int64)
    _run("addresses", (len(terms), row_bytes), (terms, np.array(arrays, np.int64), addresses))
    return addresses


def plan_departures(
    indices: Integers,
    weights: NDArray[np.float64],
    servers: Integers,
    capacity: int,
    rank: int,
    size: int,
) -> Departures:
    """Plan what `rank` sends, given that expert e is served by the rank `servers[e]`.

    `indices` and `weights` are C-contiguous, with a row for each token.
    """
    token_count, choices_per_token = indices.shape
    demand = np.zeros(len(servers), np.int64)
    manifest = np.zeros((size, MANIFEST_COLUMNS), np.int64)
    cursors = np.empty(size, CURSOR)
    sent_tokens = np.empty(indices.size, TERM)
    choices = np.empty(indices.size, CHOICE)
    positions = np.empty(indices.size, np.int64)
    starts = np.empty(token_count + 1, np.int64)
    terms = np.empty(indices.size, TERM)
    inputs = indices, weights, servers
    bad_position = _run(
        "departures",
        (token_count, choices_per_token, len(servers), capacity, rank, size),
        (*inputs, demand, manifest, cursors, sent_tokens, choices, positions, starts, terms),
    )
    if bad_position != ALL_VALID:
        token, choice = divmod(bad_position, choices_per_token)
        raise ValueError(
            f"expert_indices[{token}, {choice}] is {indices[token, choice]}, but expert ids run "
            f"from 0 to {len(servers) - 1}, with {DROPPED} for a dropped choice"
        )
    columns = manifest.T.tolist()
    kept = sum(columns[CHOICES])
    return Departures(
        demand,
        manifest,
        columns[ROWS],
        columns[CHOICES],
        sent_tokens[: sum(columns[ROWS])],
        choices[:kept],
        positions[:kept],
        Sums(starts, terms[: starts[-1]]),
    )


def plan_arrivals(
    departures: Departures,
    manifest: Integers,
    choices: Records,
    batch_of_expert: Integers,
    batch_count: int,
    rank: int,
) -> Arrivals:
    """Plan the batches of `rank`'s experts, from the manifest and choices that were sent to it."""
    columns = manifest.T.tolist()
    token_terms = departures.token_sums.terms
    batch_starts = np.zeros(batch_count + 1, np.int64)
    filled = np.zeros(batch_count, np.int64)
    origins = np.empty(len(choices), TERM)
    places = np.empty(len(choices), np.int64)
    starts = np.empty(sum(columns[ROWS]) + 1, np.int64)
    terms = np.empty(len(choices), TERM)
    inputs = manifest, choices, batch_of_expert
    term_count = _run(
        "arrivals",
        (len(choices), batch_count, len(token_terms), rank, len(manifest)),
        (*inputs, batch_starts, filled, origins, places, starts, terms, token_terms),
    )
    partial_sums = Sums(starts, terms[:term_count])
    return Arrivals(
        columns[ROWS], columns[CHOICES], batch_starts.tolist(), origins, places, partial_sums
    )


def _run(name: str, numbers: tuple[int, ...], arrays: tuple[NDArray[Any], ...]) -> int:
    return _planner(name, len(numbers) + len(arrays))(*numbers, *map(id, arrays))


@cache
def _planner(name: str, argument_count: int) -> Callable[..., int]:
    def build() -> Any:
        from hpccoll_kernels.routing import planners  # imports Numba

        return planners.build(name)

    address = native.load(f"plan_{name}", [Path(__file__).parent], build)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * argument_count)(address)
