"""Whether a communicator gets a group. Its ranks vote, so that all of them get one or none."""

from __future__ import annotations

import array
import contextlib
import dataclasses
import importlib
import math
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mpi4py import MPI

from hpccoll.bootstrap.ending import shutdown
from hpccoll.config import CollectiveConfig
from hpccoll.config.collective import config_from_environment
from hpccoll.errors import LaunchError
from hpccoll.native.mpi import poll
from hpccoll_kernels.compile_client import CompileError
from hpccoll_kernels.os_errors import ignoring_os_errors

if TYPE_CHECKING:
    from hpccoll.group.state import GroupState

# Use is counted in calls, and a long call counts once more for every so many bytes.
BYTES_PER_CALL = 128 * 1024
FIRST_USE = 128
REPAYING_USE = 16384
FIRST_VOTE = 8  # calls. Lengths differ between ranks, so these compare their use now and then
VOTE_SPACING = 4  # the most, as a factor, between the calls at one vote and at the next
MOST_GROUPS = 16  # each takes one of MPI's contexts, and 6 MiB of shared memory per rank
MOST_PRIVATE_COPIES = 64  # each takes one of MPI's contexts
CONTEXTS_NEEDED = 4  # for a moment, during the set-up
DESCRIPTORS_NEEDED = 12
RELEASE_SECONDS = 0.05  # that `Free` waits for the other ranks; the rest then happens later

REASONS = (
    NO_OBJECTION := "",
    NO_RESOURCES := "resources ran out",
    NO_COMPILER := "the engine is not in the compile cache, and Numba cannot compile it",
    NO_ENGINE := "the engine cannot be loaded into this Python",
    TOO_MANY := "too many accelerated communicators are in use",
    ON_DEVICE := "the communicator carries device buffers",
)
NO_SHARED_MEMORY = "the ranks share no memory"
UNSUITABLE_MPI = "this MPI has too few tags"

_use_needed = FIRST_USE  # it grows in a program that frees communicators before they have repaid
_lock = threading.RLock()
_contexts: list[MPI.Intracomm] = []  # of groups; each becomes null once all ranks have let go
_private_copies: list[MPI.Intracomm] = []
_being_set_up = 0


def read_config() -> CollectiveConfig:
    """MPI waits for ever and in silence, so only a deadline that has been asked for applies."""
    config = config_from_environment(with_layout=False)
    defaults = CollectiveConfig()
    for field in ("timeout", "warn_after"):
        is_default = getattr(config, field) == getattr(defaults, field)
        if is_default and f"HPCCOLL_{field.upper()}" not in os.environ:
            config = dataclasses.replace(config, **{field: None})  # type: ignore[arg-type]
    config = dataclasses.replace(config, progress_thread=False)
    config.validate()
    return config


def apply(comm: MPI.Intracomm, calls: int, nbytes: int, on_device: bool) -> GroupState | str | int:
    """Return a group, the reason why there is none, or the number of calls at which to apply again.

    All ranks have made the same `calls`. The other arguments are this rank's own.
    """
    with _reserving() as has_room, _returning_errors(comm):
        objection = ON_DEVICE if on_device else NO_OBJECTION if has_room else TOO_MANY
        objection, use_needed, use = _vote(comm, objection, _use_needed, use_of(calls, nbytes))
        if use < use_needed:
            return min(math.ceil(calls * use_needed / use), VOTE_SPACING * calls)
        return objection or _set_up(comm)


def use_of(calls: int, nbytes: int) -> int:
    return calls + nbytes // BYTES_PER_CALL


def private_copy(comm: MPI.Intracomm) -> MPI.Intracomm | str:
    """Return a communicator to `apply` on later, or on all ranks the reason why there is none."""
    with _lock:
        _private_copies[:] = filter(None, _private_copies)
        has_room = len(_private_copies) < MOST_PRIVATE_COPIES
    try:
        with _returning_errors(comm):
            copy = MPI.Intracomm(comm.Split(0 if has_room else MPI.UNDEFINED))
    except MPI.Exception:
        return NO_RESOURCES
    if not copy or copy.size < comm.size:
        copy.free()
        return TOO_MANY
    with _lock:
        _private_copies.append(copy)
    return copy


def release(group: GroupState, use: int) -> None:
    """Programs free communicators in finalizers too, so this cannot insist on the other ranks."""
    global _use_needed
    endpoint = group.endpoint
    if endpoint.is_closed or MPI.Is_finalized():
        return
    if use + endpoint.host.state.fingerprint.number < REPAYING_USE:
        _use_needed = min(2 * _use_needed, REPAYING_USE)
    endpoint.abandon()
    poll(lambda: shutdown.advance_unfinished() or not endpoint.comm, RELEASE_SECONDS)


def _vote(
    comm: MPI.Intracomm, objection: str, needed: int = 0, use: int = 0
) -> tuple[str, int, int]:
    votes = array.array("q", [REASONS.index(objection), needed, use])
    comm.Allreduce(MPI.IN_PLACE, votes, MPI.MAX)
    return REASONS[votes[0]], votes[1], votes[2]


def _set_up(comm: MPI.Intracomm) -> GroupState | str:
    config = read_config()
    with contextlib.ExitStack() as scaffolding:
        # Unlike `Dup`, `Split` does not call the copy callbacks of the program's attributes.
        contexts = []
        with contextlib.suppress(MPI.Exception):
            for _ in range(CONTEXTS_NEEDED):
                contexts.append(comm.Split())
                scaffolding.callback(contexts[-1].free)
        has_resources = len(contexts) == CONTEXTS_NEEDED and _has_descriptors()
        objection, *_ = _vote(comm, _load_engine() if has_resources else NO_RESOURCES)
        if objection:
            return objection
        for spare in contexts[1:]:
            spare.Free()
        from hpccoll.bootstrap.setup import Origin
        from hpccoll.group.state import GroupState

        try:
            group = GroupState(MPI.Intracomm(contexts[0]), config, Origin())
        except LaunchError:  # on all ranks, before any has sent anything
            return UNSUITABLE_MPI
    if config.shared_memory and not group.endpoint.links.shared_memory:
        group.endpoint.close()
        return NO_SHARED_MEMORY
    with _lock:
        _contexts.append(group.endpoint.comm)
    return group


@contextlib.contextmanager
def _reserving() -> Iterator[bool]:
    global _being_set_up
    shutdown.advance_unfinished()
    with _lock:
        _contexts[:] = filter(None, _contexts)
        _being_set_up += 1
        has_room = len(_contexts) + _being_set_up <= MOST_GROUPS
    try:
        yield has_room
    finally:
        with _lock:
            _being_set_up -= 1


@contextlib.contextmanager
def _returning_errors(comm: MPI.Intracomm) -> Iterator[None]:
    handler = comm.Get_errhandler()
    comm.Set_errhandler(MPI.ERRORS_RETURN)
    try:
        yield
    finally:
        comm.Set_errhandler(handler)
        handler.Free()


def _has_descriptors() -> bool:
    with contextlib.ExitStack() as opened, ignoring_os_errors():
        for _ in range(DESCRIPTORS_NEEDED):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        return True
    return False


def _load_engine() -> str:
    """Load NumPy and the rest before the vote, since that can fail, as it does late in the exit."""
    try:
        with ignoring_os_errors():
            importlib.import_module("hpccoll.interop.mpi4py.objects")
            from hpccoll.interop.mpi4py.datatypes import handles_are_as_expected
            from hpccoll.native import machine_code
            from hpccoll.runtime.program_cache import check_interpreter

            machine_code.load_together(*machine_code.FOR_MPI4PY)
            check_interpreter()
            return NO_OBJECTION if handles_are_as_expected() else NO_ENGINE
    except CompileError:
        return NO_COMPILER
    except (ImportError, LaunchError):
        return NO_ENGINE
    except MemoryError:
        return NO_RESOURCES
    return NO_RESOURCES
