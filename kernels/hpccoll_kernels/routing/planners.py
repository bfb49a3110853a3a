"""The planners' loops. Both are counting sorts: count, turn counts into offsets, then place.

An argument whose name ends in `_array` is a C-contiguous NumPy array, passed as a Python object.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
from numba import carray, types

from hpccoll_kernels.routing import records
from hpccoll_kernels.routing.records import (
    ALL_VALID,
    CHOICES,
    DATA_OFFSET,
    DROPPED,
    FIRST_LOCAL,
    MANIFEST_COLUMNS,
    ROWS,
    WIRE,
)

NO_TOKEN = -1
DATA = DATA_OFFSET // ctypes.sizeof(ctypes.c_void_p)  # its place among an array object's words


def _array_of(element: Any) -> Any:
    return types.CPointer(types.CPointer(element))


INTEGER = types.int64
INTEGERS = _array_of(types.int64)
FLOATS = _array_of(types.float64)
CHOICE_LIST = _array_of(numba.from_dtype(records.CHOICE))
TERM_LIST = _array_of(numba.from_dtype(records.TERM))
CURSOR_LIST = _array_of(numba.from_dtype(records.CURSOR))


def build(name: str) -> Any:
    function, signature = PLANNERS[name]
    return numba.cfunc(signature, error_model="numpy")(function)


def _inlined(function: Callable[..., None]) -> Callable[..., None]:
    compiled: Callable[..., None] = numba.njit(function, inline="always")
    return compiled


@_inlined
def _set_term(term: Any, array: int, row: int, weight: float) -> None:
    term.array = array
    term.row = row
    term.weight = weight


def departures(
    token_count: int,
    choices_per_token: int,
    expert_count: int,
    capacity: int,
    own_rank: int,
    rank_count: int,
    indices_array: Any,
    weights_array: Any,
    servers_array: Any,
    demand_array: Any,
    manifest_array: Any,
    cursors_array: Any,
    sent_tokens_array: Any,
    choices_array: Any,
    positions_array: Any,
    starts_array: Any,
    terms_array: Any,
) -> int:
    choice_count = token_count * choices_per_token
    indices = carray(indices_array[DATA], choice_count)
    weights = carray(weights_array[DATA], choice_count)
    servers = carray(servers_array[DATA], expert_count)
    demand = carray(demand_array[DATA], expert_count)
    manifest = carray(manifest_array[DATA], (rank_count, MANIFEST_COLUMNS))
    cursors = carray(cursors_array[DATA], rank_count)
    sent_tokens = carray(sent_tokens_array[DATA], choice_count)
    choices = carray(choices_array[DATA], choice_count)
    positions = carray(positions_array[DATA], choice_count)
    starts = carray(starts_array[DATA], token_count + 1)
    terms = carray(terms_array[DATA], choice_count)

    for rank in range(rank_count):
        cursors[rank].last_token = NO_TOKEN
    for token in range(token_count):
        for position in range(token * choices_per_token, (token + 1) * choices_per_token):
            expert = indices[position]
            if expert == DROPPED:
                continue
            if not 0 <= expert < expert_count:
                return position
            demand[expert] += 1
            if demand[expert] > capacity:
                continue
            rank = servers[expert]
            manifest[rank, CHOICES] += 1
            if rank != own_rank and cursors[rank].last_token != token:
                cursors[rank].last_token = token
                manifest[rank, ROWS] += 1

    rows_before = choices_before = 0
    for rank in range(rank_count):
        cursor = cursors[rank]
        cursor.row = rows_before
        cursor.first_row = rows_before
        cursor.choice = choices_before
        cursor.last_token = NO_TOKEN
        rows_before += manifest[rank, ROWS]
        choices_before += manifest[rank, CHOICES]
    for expert in range(expert_count):
        demand[expert] = 0

    term_count = 0
    for token in range(token_count):
        starts[token] = term_count
        for position in range(token * choices_per_token, (token + 1) * choices_per_token):
            expert = indices[position]
            if expert == DROPPED:
                continue
            demand[expert] += 1
            if demand[expert] > capacity:
                continue
            cursor = cursors[servers[expert]]
            choice = choices[cursor.choice]
            choice.expert = expert
            choice.weight = weights[position]
            positions[cursor.choice] = position
            cursor.choice += 1
            if servers[expert] == own_rank:
                choice.row = token
                terms[term_count].array = FIRST_LOCAL  # `arrivals` knows the rest
                term_count += 1
                continue
            if cursor.last_token != token:
                cursor.last_token = token
                _set_term(sent_tokens[cursor.row], FIRST_LOCAL, token, 1.0)
                _set_term(terms[term_count], WIRE, cursor.row, 1.0)
                term_count += 1
                cursor.row += 1
            choice.row = cursor.row - 1 - cursor.first_row
    starts[token_count] = term_count
    return ALL_VALID


def arrivals(
    choice_count: int,
    batch_count: int,
    token_term_count: int,
    own_rank: int,
    rank_count: int,
    manifest_array: Any,
    choices_array: Any,
    batch_of_expert_array: Any,
    batch_starts_array: Any,
    filled_array: Any,
    origins_array: Any,
    places_array: Any,
    partial_starts_array: Any,
    partial_terms_array: Any,
    token_terms_array: Any,
) -> int:
    manifest = carray(manifest_array[DATA], (rank_count, MANIFEST_COLUMNS))
    choices = carray(choices_array[DATA], choice_count)
    batch_of_expert = batch_of_expert_array[DATA]
    batch_starts = carray(batch_starts_array[DATA], batch_count + 1)
    filled = carray(filled_array[DATA], batch_count)
    origins = carray(origins_array[DATA], choice_count)
    places = carray(places_array[DATA], choice_count)
    partial_starts = partial_starts_array[DATA]
    partial_terms = carray(partial_terms_array[DATA], choice_count)
    token_terms = carray(token_terms_array[DATA], token_term_count)

    for index in range(choice_count):
        batch_starts[batch_of_expert[choices[index].expert] + 1] += 1
    for batch in range(batch_count):
        batch_starts[batch + 1] += batch_starts[batch]

    rows_before = choices_before = partial_term = token_term = rows_started = 0
    for rank in range(rank_count):
        for index in range(choices_before, choices_before + manifest[rank, CHOICES]):
            choice = choices[index]
            batch = batch_of_expert[choice.expert]
            row_in_batch = filled[batch]
            filled[batch] += 1
            places[index] = batch_starts[batch] + row_in_batch
            origin = origins[places[index]]
            if rank == own_rank:
                _set_term(origin, FIRST_LOCAL, choice.row, choice.weight)
                while token_terms[token_term].array == WIRE:
                    token_term += 1
                term = token_terms[token_term]
                token_term += 1
            else:
                wire_row = rows_before + choice.row
                _set_term(origin, WIRE, wire_row, choice.weight)
                if wire_row == rows_started:
                    partial_starts[wire_row] = partial_term
                    rows_started += 1
                term = partial_terms[partial_term]
                partial_term += 1
            _set_term(term, FIRST_LOCAL + batch, row_in_batch, choice.weight)
        rows_before += manifest[rank, ROWS]
        choices_before += manifest[rank, CHOICES]
    partial_starts[rows_started] = partial_term
    return partial_term


def addresses(
    term_count: int, row_bytes: int, terms_array: Any, bases_array: Any, addresses_array: Any
) -> int:
    terms = carray(terms_array[DATA], term_count)
    bases = bases_array[DATA]
    found = carray(addresses_array[DATA], term_count)
    for index in range(term_count):
        term = terms[index]
        found[index] = bases[term.array] + term.row * row_bytes
    return term_count


PLANNERS: dict[str, tuple[Callable[..., int], Any]] = {
    "departures": (
        departures,
        INTEGER(
            *[INTEGER] * 6,
            *(INTEGERS, FLOATS, INTEGERS, INTEGERS, INTEGERS, CURSOR_LIST),
            *(TERM_LIST, CHOICE_LIST, INTEGERS, INTEGERS, TERM_LIST),
        ),
    ),
    "arrivals": (
        arrivals,
        INTEGER(
            *[INTEGER] * 5,
            *(INTEGERS, CHOICE_LIST, INTEGERS, INTEGERS, INTEGERS),
            *(TERM_LIST, INTEGERS, INTEGERS, TERM_LIST, TERM_LIST),
        ),
    ),
    "addresses": (addresses, INTEGER(INTEGER, INTEGER, TERM_LIST, INTEGERS, INTEGERS)),
}
