"""The ranks of a group that share this node, and how they come to share memory."""

import ctypes
import itertools
import mmap
import os
import secrets
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.engine import linux
from hpccoll.engine.scratch import round_up

_TOKEN_BYTES = 16
_token = ctypes.create_string_buffer(secrets.token_bytes(_TOKEN_BYTES), _TOKEN_BYTES)


class Process(NamedTuple):
    """Identifies a process in every group, and lets its peers test their access to it."""

    pid: int
    token: bytes
    token_address: int


def this_process() -> Process:
    return Process(os.getpid(), _token.raw, ctypes.addressof(_token))


class Node(NamedTuple):
    ranks: tuple[int, ...]
    processes: tuple[Process, ...]
    oversubscribed: bool

    def allows_single_copy(self) -> bool:
        return all(linux.can_reach(p.pid, p.token_address, p.token) for p in self.processes)


class SharedMemory(NamedTuple):
    mapping: linux.Mapping
    offsets: list[int]  # of each local rank's part, and of the end


class _Offer(NamedTuple):
    """A file with no name, which peers open through /proc. Nothing of it outlives the job."""

    path: str
    identity: tuple[int, int]


def share(comm: MPI.Intracomm, node: Node, nbytes: int) -> SharedMemory | None:
    """Map zeroed memory on each node, to which this rank adds `nbytes`. Collective.

    Returns None on every rank if any rank cannot have it.
    """
    descriptor, offer = _create() if comm.rank == node.ranks[0] else (None, None)
    try:
        requests = comm.allgather((offer, nbytes))
        leader_offer, _ = requests[node.ranks[0]]
        sizes = [round_up(requests[rank][1], mmap.PAGESIZE) for rank in node.ranks]
        offsets = list(itertools.accumulate(sizes, initial=0))
        mapping = _attach(leader_offer, offsets, node.ranks.index(comm.rank))
        if is_true_anywhere(comm, mapping is None) or mapping is None:
            return None
        return SharedMemory(mapping, offsets)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_true_anywhere(comm: MPI.Intracomm, fact: bool) -> bool:
    # mpi4py's pickling allreduce would cost a hidden duplicate of the communicator.
    return any(comm.allgather(fact))


def _create() -> tuple[int | None, _Offer | None]:
    try:
        descriptor = os.memfd_create("hpccoll")
    except (AttributeError, OSError):  # some builds of Python lack the call
        return None, None
    status = os.fstat(descriptor)
    return descriptor, _Offer(f"/proc/{os.getpid()}/fd/{descriptor}", _identity(status))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _attach(offer: _Offer | None, offsets: list[int], index: int) -> linux.Mapping | None:
    try:
        # In another PID namespace the path leads to some other process's file.
        if offer is None or _identity(os.stat(offer.path)) != offer.identity:
            return None
        if offsets[-1] > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            return None  # reserving it would not fail, but wake the out-of-memory killer
        with open(offer.path, "r+b", buffering=0) as file:
            # Reserving the pages now turns a later SIGBUS into an error here. Each rank reserves
            # its own part, which puts it on that rank's NUMA node.
            os.posix_fallocate(file.fileno(), offsets[index], offsets[index + 1] - offsets[index])
            return linux.Mapping(file.fileno(), offsets[-1])
    except OSError:
        return None
