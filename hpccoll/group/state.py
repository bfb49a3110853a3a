"""Everything behind one rank's ProcessGroup, and the calls that make and release things."""

import dataclasses
import math
import pickle
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.buffer import NOTHING
from hpccoll.arrays.devices import DEVICES, check_device
from hpccoll.arrays.dtypes import BYTE, DType
from hpccoll.bootstrap import setup
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.bootstrap.setup import Origin, set_up
from hpccoll.config import CollectiveConfig
from hpccoll.config.values import check_integer
from hpccoll.group.calls import objects
from hpccoll.group.calls.call import Call, resolve
from hpccoll.group.calls.dispatch import Dispatcher
from hpccoll.group.exact import ExactTotal
from hpccoll.native import cuda, signals
from hpccoll.planning.planner import Planner
from hpccoll.planning.tuning_file import Table
from hpccoll.runtime.post import AUTO, Arguments
from hpccoll.transport.shm import node

COLORS = range(2**31)
KEYS = range(-(2**31), 2**31)
LENGTHS = range(2**62)


class GroupState:
    def __init__(self, user_comm: MPI.Intracomm, config: object, origin: Origin) -> None:
        made = set_up(user_comm, config, origin)
        comm, self.config, self.topology, self._tuning, peer_table, trace_identity = made
        self.endpoint = Endpoint(comm, self.config, self.topology.local, peer_table, trace_identity)
        links, fifos = self.endpoint.links, self.endpoint.host.fifos
        edges = dict(fifos.edge_of) if fifos else {}
        self.planner = Planner(comm.rank, self.topology.nodes, self.config, links, edges)
        self.setting = setup.setting_of(self.topology, self.endpoint.links)
        if self._tuning is not None and self._tuning.setting == self.setting:
            self.planner.follow(setup.table_for(self._tuning, self.config))
        elif self._tuning is not None and origin.parent is None and comm.rank == 0:
            setup.warn_of_misfit(self.config, self._tuning.setting, self.setting)
        self._free_user_comm = None
        if origin.parent is not None:
            # The program may keep the communicator for longer than it keeps the group.
            self._free_user_comm = weakref.finalize(user_comm, MPI.Intracomm(user_comm).free)
            self._free_user_comm.atexit = False

    @cached_property
    def dispatcher(self) -> Dispatcher:
        """An accelerated communicator seldom has a use for it, or for the code that it loads."""
        return Dispatcher(self.endpoint, self.planner)

    @cached_property
    def exact_sum(self) -> ExactTotal:
        return self._exact_total("exact_sum")

    @cached_property
    def exact_dot(self) -> ExactTotal:
        return self._exact_total("exact_dot")

    @signals.deferred
    def _exact_total(self, call: str) -> ExactTotal:
        return ExactTotal(call, self.dispatcher)

    def connect_gpus(self) -> None:
        """Only two ranks make a message, so none could set the link between GPUs up."""
        if self.endpoint.links.all_have_gpus:
            self.endpoint.run(self.endpoint.gpu.set_up(cuda.load().current_device()))

    def retune(self, table: Table) -> None:
        """Follow `table` from now on. No call may be unfinished."""
        self.planner.follow(table)
        self.endpoint.program_cache.clear()

    def meet(self, call: str, detail: int = 0) -> None:
        """Wait for all ranks under the engine's checks and deadlines, which MPI's calls lack."""
        self.endpoint.run(self.dispatcher.context.post.job(Arguments(call, NOTHING), detail))

    def plan(self, arguments: Callable[[], Arguments]) -> Call:
        with self.endpoint.refusing_on_error():
            resolution = self.dispatcher.resolve(arguments())
        call: Call = self.endpoint.run(resolve(resolution))
        self.meet("plan", call.fingerprint())
        return call

    def broadcast_object(self, obj: Any, root: Any) -> Any:
        host, post = self.endpoint.host, self.dispatcher.post
        if type(root) is not int:
            with self.endpoint.refusing_on_error():
                root = check_integer("root", root, range(host.size))
        content = self._pickled(obj) if root == host.rank else None
        opening = objects.opening_of(content)
        post("broadcast_object", opening, None, None, root, None, False)
        whole, rest = objects.after_opening(opening, content)
        if rest is not None:
            post("broadcast_object", rest, None, None, root, None, False)
        return pickle.loads(whole) if content is None else obj

    def gather_objects(self, call: str, obj: Any, root: Any) -> list[Any] | None:
        content = np.frombuffer(self._pickled(obj), BYTE)
        arguments = (call, content, None, None, root, None, False, AUTO, None, True)
        joined, counts = self.dispatcher.post(*arguments)
        return None if joined is None else objects.load_all(joined, counts)

    def _pickled(self, obj: Any) -> bytes:
        try:
            return objects.pickled(obj)
        except Exception:
            with self.endpoint.refusing_on_error():
                raise

    @signals.deferred
    def empty(self, shape: Any, dtype: Any, device: Any) -> Any:
        with self.endpoint.refusing_on_error():
            if check_device(device) == "cuda":
                cuda.load()
            lengths = shape if isinstance(shape, Iterable) else [shape]
            shape = tuple(check_integer("each length of shape", n, LENGTHS) for n in lengths)
            dtype = _check_dtype(dtype)
            nbytes = check_integer("shape's bytes", math.prod(shape) * dtype.itemsize, LENGTHS)
        self.meet("empty", detail=DEVICES.index(device))
        if device == "cuda":
            return self.endpoint.run(self.endpoint.gpu.empty(shape, dtype, nbytes))
        memory = None
        if self.endpoint.links.shared_memory:
            memory = node.allocate(self.endpoint.comm, self.topology.local, nbytes)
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
        origin = Origin(parent=self.topology, parent_rank=rank, tuning=self._tuning)
        return MPI.Intracomm(comm), config, origin

    @signals.deferred
    def close(self, user_comm: MPI.Intracomm) -> None:
        self.endpoint.close()
        node.release_dropped()
        if self._free_user_comm is not None and self._free_user_comm.detach():
            user_comm.free()


def _check_dtype(dtype: Any) -> DType:
    try:
        checked: DType = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a NumPy dtype, not {dtype!r}") from None
    if checked.hasobject:
        raise TypeError(f"dtype {checked} holds Python objects, which cannot be shared")
    return checked
