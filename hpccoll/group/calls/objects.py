"""Collectives on pickled objects, built on those that move bytes."""

import itertools
import pickle
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.buffer import host_buffer
from hpccoll.arrays.dtypes import BYTE
from hpccoll.arrays.kinds import template_of
from hpccoll.group.calls.call import job_of
from hpccoll.group.calls.elementwise import Elementwise
from hpccoll.group.calls.rows import Operands, Rows
from hpccoll.planning.request import Request
from hpccoll.runtime.operation import Job, Operation

# A broadcast opens with a message of fixed length, which holds most objects whole.
OPENING = np.dtype([("length", np.int64), ("start", BYTE, 504)])
OPENING_BYTES = OPENING["start"].itemsize


def dump(obj: object) -> NDArray[np.uint8]:
    try:
        return np.frombuffer(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL), BYTE)
    except (AttributeError, pickle.PicklingError, TypeError) as error:
        raise TypeError(f"obj cannot be pickled: {error}") from error


def load(content: NDArray[np.uint8]) -> Any:
    return pickle.loads(content.data)


def load_all(joined: NDArray[np.uint8], counts: list[int]) -> list[Any]:
    bounds = itertools.accumulate(counts, initial=0)
    return [load(joined[start:stop]) for start, stop in itertools.pairwise(bounds)]


def broadcast(
    elementwise: Elementwise, call: str, content: NDArray[np.uint8] | None, root: int
) -> Generator[Operation, None, NDArray[np.uint8]]:
    """Give every rank the root's `content`."""

    def share(array: NDArray[Any]) -> Job:
        buffer = host_buffer(array)
        return elementwise.call(Request(call, "broadcast", BYTE, root=root), buffer, buffer).job()

    opening = np.zeros((), OPENING)
    if content is not None:
        opening["length"] = content.size
        opening["start"][: content.size] = content[:OPENING_BYTES]
    yield from share(opening)
    if content is None:
        content = np.empty(opening["length"].item(), BYTE)
        content[:OPENING_BYTES] = opening["start"][: content.size]
    if content.size > OPENING_BYTES:
        yield from share(content[OPENING_BYTES:])
    return content


def gather(rows: Rows, collective: str, content: NDArray[np.uint8], root: int | None) -> Job:
    """The job's value is all ranks' contents, joined, and their lengths."""
    request = Request(f"{collective}_object", collective, BYTE, root=root)
    source = host_buffer(content)
    operands = Operands(request, template_of(content, source), source, None, return_counts=True)
    return job_of(rows.join(operands, "auto"))
