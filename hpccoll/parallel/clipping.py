"""Clipping by the norm of a model that is spread over ranks.

Each rank reports a few sums for each gradient, and all then work out the same norm from them.
Gradients on several ranks are copies if their sums agree, and they are not known to be different
parts of the model, as those of two stages or of a divided layer are.
"""

import math
import numbers
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import libraries
from hpccoll.arrays.buffer import find_repeats
from hpccoll.group.process_group import ProcessGroup
from hpccoll.group.world import init
from hpccoll.parallel import replicas
from hpccoll.parallel.data_parallel import describe_gradient, is_trained, keyed, refuse_released
from hpccoll.parallel.replicas import CHECKSUM_TOLERANCES, Piece

EPSILON = 1e-6  # added to the norm, as in torch's clip_grad_norm_
LOOSEST_TOLERANCE = 2e-3  # with any more, distinct 16-bit gradients would agree by chance
CHUNK_LENGTH = 2**18  # so that the copies in float64 stay small

REPORT = np.dtype(
    [
        ("owner", np.int64),  # with "number", it joins the pieces of a sharded parameter
        ("number", np.int64),
        ("rank", np.int64),
        ("kind", np.int64),  # a digest of the size, the dtype and the part of the model
        ("tolerance", np.float64),
        ("sums", np.float64, 3),  # of the gradient's squares, of it, and of the weight's squares
    ]
)


class _Entry(NamedTuple):
    given: Any
    gradient: Any
    weight: Any  # or None, if unknown
    parts: dict[str, int]


def clip_grad_norm_(
    parameters: Any, max_norm: float, group: ProcessGroup | None = None
) -> np.float64:
    """Scale the gradients so that their 2-norm is at most `max_norm`, and return what it was.

    Collective. `parameters` is this rank's part of a model that is spread over `group`, or over
    the world, in any form that `sync_gradients` takes. Tied and replicated ones count once.
    """
    group = init() if group is None else replicas.check_group(group)
    with group._refusing_on_error():
        max_norm = _check_max_norm(max_norm)
        entries = _entries_of(parameters)
        own = np.array(list(_reports(entries, group.rank)), REPORT)
    with replicas.signed(group, f"clip_grad_norm_ with max_norm={max_norm}"):
        reports = group.all_gather(own, counts="auto")
    norm = np.sqrt(_sum_of_squares(reports))
    with np.errstate(invalid="ignore"):
        factor = float(max_norm / (norm + EPSILON))
        if factor < 1 or math.isnan(norm):
            for _, gradient, _, _ in entries:
                gradient *= factor
    return np.float64(norm)


def _check_max_norm(max_norm: Any) -> float:
    if not (isinstance(max_norm, numbers.Real) or getattr(max_norm, "shape", None) == ()):
        raise TypeError(f"max_norm must be a number, not {max_norm!r}")
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}")
    return float(max_norm)


def _entries_of(parameters: Any) -> list[_Entry]:
    entries, buffers, names = [], [], []
    is_lone = hasattr(parameters, "shape")
    for key, given in keyed([parameters] if is_lone else parameters, "parameters").items():
        name = f"parameters[{key!r}]"
        refuse_released(given, name)
        if is_trained(given) or libraries.is_parameter(given):
            gradient, weight = given.grad, given
        else:
            gradient, weight = given, replicas.weight_behind(given)
        parts = replicas.parts_of(given)
        if hasattr(gradient, "placements"):  # a DTensor
            parts = parts | _parts_of_mesh(gradient, name)
            gradient, weight = gradient.to_local(), None if weight is None else weight.to_local()
        if gradient is not None:
            buffers.append(describe_gradient(gradient, name))
            names.append(name)
            gradient, weight = libraries.detached(gradient), libraries.detached(weight)
            entries.append(_Entry(given, gradient, weight, parts))
    repeats = find_repeats(buffers, names)
    return [entry for index, entry in enumerate(entries) if index not in repeats]


def _parts_of_mesh(tensor: Any, name: str) -> dict[str, int]:
    """Return this rank's place along each axis that divides a DTensor."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"the gradient of {name} is a partial DTensor; redistribute it first")
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    return {
        f"mesh axis {axis}": place
        for axis, (placement, place) in enumerate(places)
        if not placement.is_replicate()
    }


def _reports(entries: list[_Entry], rank: int) -> Iterator[tuple[Any, ...]]:
    for position, (given, gradient, weight, own_parts) in enumerate(entries):
        dtype = libraries.dtype_name(gradient.real.dtype)
        tolerance = min(CHECKSUM_TOLERANCES.get(dtype, 0), LOOSEST_TOLERANCE)
        whole = Piece(-1 - rank, position, slice(None), math.prod(gradient.shape), own_parts)
        for owner, number, span, size, parts in replicas.pieces_of(given) or [whole]:
            kind = zlib.crc32(repr((size, dtype, sorted(parts.items()))).encode())
            weight_squares = 0.0 if weight is None else _sums(weight.reshape(-1)[span])[0]
            sums = *_sums(gradient.reshape(-1)[span]), weight_squares
            yield owner, number, rank, kind, tolerance, sums


def _sums(flat: Any) -> tuple[float, float]:
    """Return the sum of the squares, and that of the elements."""
    library = libraries.library_of(flat)
    is_complex = "complex" in libraries.dtype_name(flat.dtype)
    squares = total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(flat), CHUNK_LENGTH):
            chunk = flat[start : start + CHUNK_LENGTH]
            for part in (chunk.real, chunk.imag) if is_complex else (chunk,):
                wide = libraries.cast(part, library.float64)
                squares, total = squares + wide @ wide, total + wide.sum()
    return float(squares), float(total)


def _sum_of_squares(reports: NDArray[Any]) -> np.float64:
    everything: np.float64 = reports["sums"][:, 0].sum()
    if everything == 0 or not np.isfinite(everything):
        return everything
    # The reports are in rank order, so a sharded parameter is put down to its first rank.
    first, whole_of = _distinct(reports["owner"], reports["number"])
    wholes = reports[first]
    squares, totals, weight_squares = (np.bincount(whole_of, each) for each in reports["sums"].T)
    norms, weight_norms = np.sqrt(squares), np.sqrt(np.nan_to_num(weight_squares))

    originals = wholes["kind"]
    for values, scales in (norms, norms), (totals, norms), (weight_norms, weight_norms):
        originals = _tell_apart(originals, values, scales * wholes["tolerance"])

    # Equal gradients on one rank are no copies, so the rank with most of them speaks for all.
    first, holding_of = _distinct(originals, wholes["rank"])
    by_original = np.zeros(len(originals))
    np.maximum.at(by_original, originals[first], np.bincount(holding_of, squares))
    return np.float64(by_original.sum())


def _distinct(*columns: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return where each distinct row first occurs, and which of them each row is."""
    _, first, inverse = np.unique(np.stack(columns, 1), True, True, axis=0)
    return first, inverse.reshape(-1)


def _tell_apart(
    classes: NDArray[np.int64], values: NDArray[Any], slack: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Divide each class where its values, in order, have a gap. Number the classes from 0."""
    order = np.lexsort((values, classes))
    is_new = (np.diff(classes[order]) != 0) | (np.diff(values[order]) > slack[order][1:])
    divided = np.zeros(len(classes), np.int64)
    divided[order[1:]] = np.cumsum(is_new)
    return divided
