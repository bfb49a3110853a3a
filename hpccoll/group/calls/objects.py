"""Collectives on pickled objects, built on those that move bytes."""

import pickle
import struct
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import template_of
from hpccoll.arrays.buffer import host_buffer
from hpccoll.arrays.dtypes import BYTE
from hpccoll.group.calls.call import job_of
from hpccoll.group.calls.elementwise import Elementwise
from hpccoll.group.calls.rows import Operands, Rows
from hpccoll.planning.request import Request
from hpccoll.runtime.operation import Job, Operation

# A broadcast opens with a message of fixed length, which holds most objects whole.
LENGTH_BYTES, OPENING_BYTES = 8, 504
_OPENING = struct.Struct(f"q{OPENING_BYTES}s")

Content = bytes | memoryview


def dump(obj: object) -> NDArray[np.uint8]:
    return np.frombuffer(pickled(obj), BYTE)


def pickled(obj: object) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except (AttributeError, pickle.PicklingError, TypeError) as error:
        raise TypeError(f"obj cannot be pickled: {error}") from error


def load_all(joined: NDArray[np.uint8], counts: list[int]) -> list[Any]:
    content, start, items = joined.data, 0, []
    for count in counts:
        items.append(pickle.loads(content[start : start + count]))
        start += count
    return items


def share(elementwise: Elementwise, call: str, array: NDArray[Any], root: int) -> Job:
    buffer = host_buffer(array)
    return elementwise.call(Request(call, "broadcast", BYTE, root=root), buffer, buffer).job()


def broadcast(
    elementwise: Elementwise, call: str, content: bytes | None, root: int
) -> Generator[Operation, None, Content]:
    """Give every rank the root's `content`."""
    opening = opening_of(content)
    yield from share(elementwise, call, opening, root)
    whole, rest = after_opening(opening, content)
    if rest is not None:
        yield from share(elementwise, call, rest, root)
    return whole


def opening_of(content: bytes | None) -> NDArray[np.uint8]:
    if content is None:
        return np.empty(LENGTH_BYTES + OPENING_BYTES, BYTE)
    return np.frombuffer(_OPENING.pack(len(content), content), BYTE)


def after_opening(
    opening: NDArray[np.uint8], content: bytes | None
) -> tuple[Content, NDArray[np.uint8] | None]:
    """Return the whole content, and any part of it that has yet to travel."""
    length, start = _OPENING.unpack(opening.data) if content is None else (len(content), content)
    if length <= OPENING_BYTES:
        return start, None  # pickle ignores the padding
    if content is not None:
        return content, np.frombuffer(content, BYTE, offset=OPENING_BYTES)
    whole = np.empty(length, BYTE)
    whole.data[:OPENING_BYTES] = start
    return whole.data, whole[OPENING_BYTES:]


def gather(rows: Rows, call: str, content: NDArray[np.uint8]) -> Job:
    """The job's value is all ranks' contents, joined, and their lengths."""
    request = Request(call, "all_gather", BYTE)
    source = host_buffer(content)
    operands = Operands(request, template_of(content, source), source, None, return_counts=True)
    return job_of(rows.join(operands, "auto"))
