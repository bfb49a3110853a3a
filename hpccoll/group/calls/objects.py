"""Pickled objects, as the bytes that the collectives on them move."""

import pickle
import struct
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import BYTE
from hpccoll.runtime.post import AUTO, Arguments, Post
from hpccoll.runtime.scheduler import Operation

# A broadcast opens with a message of fixed length, which holds most objects whole.
LENGTH_BYTES, OPENING_BYTES = 8, 504
_OPENING = struct.Struct(f"q{OPENING_BYTES}s")

Content = bytes | memoryview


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


def broadcast(
    post: Post, call: str, content: bytes | None, root: int
) -> Generator[Operation, None, Any]:
    """Give every rank the object that the root has pickled, as part of a job."""
    opening = opening_of(content)
    yield from post.job(Arguments(call, opening, root=root))
    whole, rest = after_opening(opening, content)
    if rest is not None:
        yield from post.job(Arguments(call, rest, root=root))
    return pickle.loads(whole)


def all_gather(post: Post, call: str, obj: object) -> Generator[Operation, None, list[Any]]:
    """Give every rank all ranks' objects, as part of a job."""
    content = np.frombuffer(pickled(obj), BYTE)
    given = Arguments(call, content, counts=AUTO, return_counts=True)
    return load_all(*(yield from post.job(given)))
