"""Starts torch.distributed, and makes the hpccoll group behind each of its process groups."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import os
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist

from hpccoll.errors import LaunchError, MismatchError
from hpccoll.group import world as hpccoll_world
from hpccoll.group.process_group import ProcessGroup
from hpccoll.interop.torch.backend import NAME, SET_UP_TAG, TorchProcessGroup
from hpccoll.interop.torch.work import TorchFuture, TorchWork

if TYPE_CHECKING:
    from hpccoll.config import CollectiveConfig

_generations = itertools.count()  # torch reuses its keys when it is initialised again


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    for each in (TorchProcessGroup, TorchWork, TorchFuture):
        _hide_from_compiler(each)


def _hide_from_compiler(cls: type) -> None:
    """torch.compile must pass over these methods, as it does over a backend in C++.

    `torch.compiler.disable` would add a microsecond to each call, and seconds to the import.
    """
    frames = torch._C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in filter(inspect.isfunction, vars(cls).values()):
        frames.set_code_exec_strategy(method.__code__, with_callees)


def init_process_group(
    *, config: CollectiveConfig | None = None, device: str = "cpu", **torch_options: Any
) -> None:
    """Take the place of `torch.distributed.init_process_group`, under mpiexec or srun.

    `config` and `device` go to `hpccoll.init`, and the rest, such as `timeout`, to torch. It sets
    RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, as torchrun does.
    """
    if (backend := torch_options.pop("backend", None)) not in (None, NAME):
        raise ValueError(f"backend must be {NAME!r} or left out, not {backend!r}")
    world = _start(config, device)
    os.environ.update(
        RANK=str(world.rank),
        WORLD_SIZE=str(world.size),
        LOCAL_RANK=str(world.local_rank),
        LOCAL_WORLD_SIZE=str(world.local_size),
    )
    options = {"rank": world.rank, "world_size": world.size, **torch_options}
    if options.get("store") is None and options.get("init_method") is None:
        from hpccoll.interop.torch.store import shared_store  # imports MPI

        store = shared_store(world)
        store.set_timeout(options.get("timeout") or dist.default_pg_timeout)
        options["store"] = dist.PrefixStore(str(next(_generations)), store)
    dist.init_process_group(NAME, **options)


def group_of(pg: dist.ProcessGroup | None = None) -> ProcessGroup:
    """Return the hpccoll group behind `pg`, or behind torch's default group."""
    if pg is None:
        if not dist.is_initialized():
            raise ValueError("there is no default group: call hpccoll.torch.init_process_group()")
        pg = dist.group.WORLD
    if pg == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of that group")
    if not isinstance(pg, TorchProcessGroup):
        found = f"one of {pg.name()}" if isinstance(pg, dist.ProcessGroup) else type(pg).__name__
        raise TypeError(f"pg must be a torch process group of the backend {NAME}, not {found}")
    return pg.group


def _start(config: CollectiveConfig | None = None, device: str = "cpu") -> ProcessGroup:
    world = hpccoll_world.init(config, device=device)

    from hpccoll.runtime import scheduler  # imports MPI

    if not scheduler.allows_threads():
        raise LaunchError(
            "hpccoll.torch needs MPI_THREAD_MULTIPLE, for futures that complete by themselves, "
            "and MPI was started with a lower thread level"
        )
    return world


def _create(options: Any, _pg_options: object) -> TorchProcessGroup:
    """torch calls it on the new group's members only. It lists no ranks for the default group."""
    members = options.global_ranks_in_group
    if not members:
        world = _start()
        _check_same_ranks(world, options.group_rank, options.group_size)
        group = ProcessGroup(world.comm, _with_timeout(world.config, options.timeout))
    elif (started := hpccoll_world.current) is None:
        raise LaunchError("call hpccoll.init() on all ranks before making a subgroup on hpccoll")
    else:
        _check_same_ranks(started, dist.get_rank(), dist.get_world_size())
        parent = group_of() if dist.get_backend() == NAME else started
        group = _subgroup(parent, members, _with_timeout(started.config, options.timeout))
    return TorchProcessGroup(group, options.store, has_gpu=hpccoll_world.uses_gpu)


def _check_same_ranks(world: ProcessGroup, rank: int, size: int) -> None:
    if (rank, size) != (world.rank, world.size):
        raise LaunchError(
            f"this process is rank {rank} of {size} to torch, but rank {world.rank} of "
            f"{world.size} to MPI. Start it with mpiexec or srun, and give torch no rank or size"
        )


def _with_timeout(config: CollectiveConfig, timeout: timedelta) -> CollectiveConfig:
    """torch fills in its default, which must not override HPCCOLL_TIMEOUT."""
    if timeout == dist.default_pg_timeout:
        return config
    return dataclasses.replace(config, timeout=timeout.total_seconds())


def _subgroup(parent: ProcessGroup, members: list[int], config: CollectiveConfig) -> ProcessGroup:
    from hpccoll.bootstrap.setup import Origin

    _meet(parent, members)
    everyone = parent.comm.Get_group()
    chosen = everyone.Incl(members)
    comm = parent.comm.Create_group(chosen)
    chosen.Free()
    everyone.Free()
    # As in a split: the declared layout described the parent, and the child inherits its outcome.
    config = dataclasses.replace(config, num_devices=None, num_nodes=None)
    state = parent._state
    origin = Origin(parent=state.topology, parent_rank=parent.rank, tuning=state._tuning)
    return ProcessGroup._create(comm, config, origin)


def _meet(parent: ProcessGroup, members: list[int]) -> None:
    """MPI_Comm_create_group would wait in silence for a rank that is absent, or lists others."""
    leader, *others = sorted(members)
    if parent.rank != leader:
        parent.send(np.array(members), leader, tag=SET_UP_TAG)
        objection = parent.recv(None, leader, tag=SET_UP_TAG).tobytes().decode()
    else:
        objection = ""
        for rank in others:
            theirs = parent.recv(None, rank, tag=SET_UP_TAG).tolist()
            if theirs != members:
                objection = (
                    f"new_group has ranks {members} on rank {leader}, {theirs} on rank {rank}"
                )
        for rank in others:
            parent.send(np.frombuffer(objection.encode(), np.uint8), rank, tag=SET_UP_TAG)
    if objection:
        raise MismatchError(objection)
