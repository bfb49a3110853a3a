"""Everything behind one rank's ProcessGroup, and the calls that make and release things."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import DType
from hpccoll.config import CollectiveConfig
from hpccoll.engine import windows
from hpccoll.engine.endpoint import Endpoint
from hpccoll.group.dispatch import Dispatcher
from hpccoll.group.founding import Origin, found
from hpccoll.group.planner import Planner
from hpccoll.group.request import check_integer

COLORS = range(2**31)
KEYS = range(-(2**31), 2**31)
LENGTHS = range(2**62)


class Membership:
    def __init__(self, user_comm: MPI.Intracomm, config: object, origin: Origin) -> None:
        comm, self.config, self.topology = found(user_comm, config, origin)
        self.endpoint = Endpoint(comm, self.config, self.topology.local)
        self.planner = Planner(self.endpoint, self.config, self.topology.num_nodes)
        self.dispatcher = Dispatcher(self.endpoint, self.planner)
        if origin.parent is not None:
            self.endpoint.free_with_group(user_comm)

    def meet(self, call: str) -> None:
        """Wait for all ranks under the engine's checks and deadlines, which MPI's calls lack."""
        self.endpoint.check_usable()
        self.endpoint.run(self.planner.meeting(call), 0, 0, 0, keep=None)

    def empty(self, shape: Any, dtype: Any) -> NDArray[Any]:
        with self.endpoint.refusing_on_error():
            lengths = shape if isinstance(shape, Iterable) else [shape]
            shape = tuple(check_integer("each length of shape", n, LENGTHS) for n in lengths)
            dtype = _check_dtype(dtype)
            nbytes = check_integer("shape's bytes", math.prod(shape) * dtype.itemsize, LENGTHS)
        self.meet("empty")
        memory = None
        if self.endpoint.links.shared_memory:
            memory = windows.allocate(self.endpoint.comm, self.topology.local, nbytes)
        return np.ndarray(shape, dtype, buffer=memory)

    def split(self, color: Any, key: Any) -> tuple[MPI.Intracomm, CollectiveConfig, Origin] | None:
        with self.endpoint.refusing_on_error():
            rank = self.endpoint.comm.rank
            color = int(color) if isinstance(color, bool | np.bool) else color
            color = MPI.UNDEFINED if color is None else check_integer("color", color, COLORS)
            key = rank if key is None else check_integer("key", key, KEYS)
        self.meet("split")
        comm = self.endpoint.comm.Split(color, key)
        if comm == MPI.COMM_NULL:
            return None
        # The declared layout described the parent; the child inherits its outcome.
        config = dataclasses.replace(self.config, num_devices=None, num_nodes=None)
        return MPI.Intracomm(comm), config, Origin(parent=self.topology, parent_rank=rank)

    def close(self) -> None:
        self.endpoint.close()
        windows.release_dropped()

    def abandon(self) -> None:
        self.endpoint.abandon()


def _check_dtype(dtype: Any) -> DType:
    try:
        checked: DType = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a NumPy dtype, not {dtype!r}") from None
    if checked.hasobject:
        raise TypeError(f"dtype {checked} holds Python objects, which cannot be shared")
    return checked
