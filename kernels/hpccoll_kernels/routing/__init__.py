"""Works out, from tokens' choices of experts, which rows go where. It moves none of them.

Both planners take time and memory in step with the choices, and keep them in token order.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll_kernels import native
from hpccoll_kernels.routing.records import (
    ALL_VALID,
    CHOICE,
    CURSOR,
    DATA_OFFSET,
    DROPPED,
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

# Each planner takes so many numbers, and then so many arrays.
ARGUMENT_COUNTS = {"departures": (6, 11), "arrivals": (5, 10), "addresses": (2, 3)}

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
    batch_sizes: list[int]  # the rows of each local expert
    batch_starts: list[int]  # of those rows among them all, and lastly their end
    origins: Records  # the token in each of those rows
    places: Integers  # which of those rows each choice received has become
    partial_sums: Sums  # what goes back for each row received


def address_of(array: NDArray[Any]) -> int:
    return _integer_at(id(array) + DATA_OFFSET).value


def addresses_of(terms: Records, arrays: Integers, row_bytes: int) -> Integers:
    """Return where each term's row is, given the addresses of the arrays that terms name."""
    count = len(terms)
    addresses = np.empty(count, np.int64)
    _planner("addresses")(count, row_bytes, terms, arrays, addresses)
    return addresses


def plan_departures(
    indices: Integers,
    weights: NDArray[np.float64],
    servers: Integers,
    capacity: int,
    rank: int,
    size: int,
    notes: tuple[int, int],
) -> Departures:
    """Plan what `rank` sends, given that expert e is served by the rank `servers[e]`.

    `indices` and `weights` are C-contiguous, with a row for each token. The manifest takes the
    `notes` to every rank.
    """
    token_count, choices_per_token = indices.shape
    choice_count, expert_count = indices.size, len(servers)
    demand = np.zeros(expert_count, np.int64)
    manifest = np.array([(0, 0, *notes)] * size, np.int64)
    cursors = np.empty(size, CURSOR)
    sent_tokens = np.empty(choice_count, TERM)
    choices = np.empty(choice_count, CHOICE)
    positions = np.empty(choice_count, np.int64)
    starts = np.empty(token_count + 1, np.int64)
    terms = np.empty(choice_count, TERM)
    numbers = token_count, choices_per_token, expert_count, capacity, rank, size
    results = demand, manifest, cursors, sent_tokens, choices, positions, starts, terms
    bad_position = _planner("departures")(*numbers, indices, weights, servers, *results)
    if bad_position != ALL_VALID:
        token, choice = divmod(bad_position, choices_per_token)
        raise ValueError(
            f"expert_indices[{token}, {choice}] is {indices[token, choice]}, but expert ids run "
            f"from 0 to {expert_count - 1}, with {DROPPED} for a dropped choice"
        )
    row_counts, choice_counts, _, _ = manifest.T.tolist()
    row_count, kept = sum(row_counts), sum(choice_counts)
    return Departures(
        demand,
        manifest,
        row_counts,
        choice_counts,
        sent_tokens[:row_count],
        choices[:kept],
        positions[:kept],
        Sums(starts, terms[: row_count + choice_counts[rank]]),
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
    row_counts, choice_counts, _, _ = manifest.T.tolist()
    choice_count, token_terms = len(choices), departures.token_sums.terms
    batch_starts = np.zeros(batch_count + 1, np.int64)
    filled = np.zeros(batch_count, np.int64)
    origins = np.empty(choice_count, TERM)
    places = np.empty(choice_count, np.int64)
    starts = np.empty(sum(row_counts) + 1, np.int64)
    terms = np.empty(choice_count, TERM)
    numbers = choice_count, batch_count, len(token_terms), rank, len(manifest)
    results = batch_starts, filled, origins, places, starts, terms, token_terms
    term_count = _planner("arrivals")(*numbers, manifest, choices, batch_of_expert, *results)
    batches = filled.tolist(), batch_starts.tolist()
    partial_sums = Sums(starts, terms[:term_count])
    return Arrivals(row_counts, choice_counts, *batches, origins, places, partial_sums)


@cache
def _planner(name: str) -> Callable[..., int]:
    build = f"{__name__}.planners:build"
    address = native.load(f"plan_{name}", [Path(__file__).parent], build, name)
    numbers, arrays = ARGUMENT_COUNTS[name]
    parameters = [ctypes.c_int64] * numbers + [ctypes.py_object] * arrays
    return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)(address)
