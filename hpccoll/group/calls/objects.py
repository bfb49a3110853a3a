"""Collectives on pickled objects, built on those that move bytes."""

import itertools
import pickle
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import template_of
from hpccoll.arrays.buffer import NOTHING, host_buffer
from hpccoll.arrays.dtypes import BYTE
from hpccoll.group.calls.call import job_of
from hpccoll.group.calls.elementwise import Elementwise
from hpccoll.group.calls.rows import Operands, Rows
from hpccoll.planning.request import Request
from hpccoll.runtime.operation import Job, Operation

# A broadcast opens with a message of fixed length, which holds most objects whole.
LENGTH_BYTES, OPENING_BYTES = 8, 504


def dump(obj: object) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), BYTE)
    except (AttributeError, pickle.PicklingError, TypeError) as error:
        raise TypeError(f"obj cannot be pickled: {error}") from error


def load(content: NDArray[np.uint8]) -> Any:
    return pickle.loads(content.data)


def load_all(joined: NDArray[np.uint8], counts: list[int]) -> list[Any]:
    content, bounds = joined.data, itertools.accumulate(counts, initial=0)
    return [pickle.loads(content[start:stop]) for start, stop in itertools.pairwise(bounds)]


def share(elementwise: Elementwise, call: str, array: NDArray[Any], root: int) -> Job:
    buffer = host_buffer(array)
    return elementwise.call(Request(call, "broadcast", BYTE, root=root), buffer, buffer).job()


def broadcast(
    elementwise: Elementwise, call: str, content: NDArray[np.uint8] | None, root: int
) -> Generator[Operation, None, NDArray[np.uint8]]:
    """Give every rank the root's `content`."""
    opening = opening_of(content)
    yield from share(elementwise, call, opening, root)
    content, rest = after_opening(opening, content)
    if rest.size:
        yield from share(elementwise, call, rest, root)
    return content


def opening_of(content: NDArray[np.uint8] | None) -> NDArray[np.uint8]:
    if content is None:
        return np.empty(LENGTH_BYTES + OPENING_BYTES, BYTE)
    start = content.size.to_bytes(LENGTH_BYTES) + content[:OPENING_BYTES].tobytes()
    return np.frombuffer(start.ljust(LENGTH_BYTES + OPENING_BYTES), BYTE)


def after_opening(
    opening: NDArray[np.uint8], content: NDArray[np.uint8] | None
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return the whole content, and the part of it that has yet to travel."""
    if content is None:
        length = int.from_bytes(opening.data[:LENGTH_BYTES])
        if length <= OPENING_BYTES:
            return opening[LENGTH_BYTES : LENGTH_BYTES + length], NOTHING
        content = np.empty(length, BYTE)
        content[:OPENING_BYTES] = opening[LENGTH_BYTES:]
    return content, content[OPENING_BYTES:]


def gather(rows: Rows, call: str, content: NDArray[np.uint8]) -> Job:
    """The job's value is all ranks' contents, joined, and their lengths."""
    request = Request(call, "all_gather", BYTE)
    source = host_buffer(content)
    operands = Operands(request, template_of(content, source), source, None, return_counts=True)
    return job_of(rows.join(operands, "auto"))
