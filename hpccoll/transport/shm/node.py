"""The ranks of a group that share this node, and how they come to share memory."""

import ctypes
import errno
import itertools
import mmap
import os
import secrets
import socket
import sys
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.native import linux
from hpccoll.native.layout import round_up

_TOKEN_BYTES = 16
_token = ctypes.create_string_buffer(secrets.token_bytes(_TOKEN_BYTES), _TOKEN_BYTES)

is_loss_reported = False  # by any rank of this node


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


SEPARATE_CONTAINERS = Diagnosis(
    "the ranks of a node are in different PID or user namespaces",
    "Run a node's ranks in one container, or have their containers share those namespaces.",
)
NO_DESCRIPTORS = Diagnosis("a rank has too many open files", "Raise the limit: ulimit -n.")
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def of_creating(error: OSError) -> Diagnosis:
    if error.errno in _OUT_OF_DESCRIPTORS:
        return NO_DESCRIPTORS
    return Diagnosis(
        f"memfd_create failed ({error.strerror})",
        "Allow it in the container's seccomp profile; it needs Linux 3.17 and glibc 2.27.",
    )


def of_opening(error: OSError, *, is_in_other_namespaces: bool) -> Diagnosis:
    if error.errno in _OUT_OF_DESCRIPTORS:
        return NO_DESCRIPTORS
    if is_in_other_namespaces:
        return SEPARATE_CONTAINERS
    if isinstance(error, PermissionError):
        return Diagnosis(
            "the ranks may not open each other's files in /proc",
            "Run all ranks as one user and group, with no setuid or setcap program, "
            "and check SELinux or AppArmor.",
        )
    return Diagnosis(
        f"/proc does not show the ranks' files ({error.strerror})",
        "Mount /proc for the ranks' PID namespace, and run them as one user.",
    )


def of_reserving(error: OSError, nbytes: int) -> Diagnosis:
    if error.errno == errno.EFBIG:
        return Diagnosis(
            f"the limit on file sizes is below {nbytes:,} bytes", "Raise it: ulimit -f unlimited."
        )
    return Diagnosis(
        f"the ranks cannot reserve and map {nbytes:,} bytes ({error.strerror})",
        "Check the node's free memory, the job's memory limit, ulimit -v and vm.max_map_count.",
    )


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
    namespaces: tuple[str, ...]


def share(comm: MPI.Intracomm, node: Node, nbytes: int) -> SharedMemory | None:
    """Map zeroed memory on each node, to which this rank adds `nbytes`. Collective.

    Returns None on every rank if any rank cannot have it. A node at fault says why, once.
    """
    outcome = try_to_share(comm, node, nbytes)
    if isinstance(outcome, SharedMemory):
        return outcome
    _report_loss(comm, node, outcome)
    return None


def try_to_share(comm: MPI.Intracomm, node: Node, nbytes: int) -> SharedMemory | Diagnosis | None:
    """As `share`, but silent. A node at fault gets the diagnosis, and the other nodes None."""
    descriptor, offer = _create() if comm.rank == node.ranks[0] else (None, None)
    try:
        requests = comm.allgather((offer, nbytes))
        leader_offer, _ = requests[node.ranks[0]]
        sizes = [round_up(requests[rank][1], mmap.PAGESIZE) for rank in node.ranks]
        offsets = list(itertools.accumulate(sizes, initial=0))
        attached = _attach(leader_offer, offsets, node.ranks.index(comm.rank))
        failures = comm.allgather(attached if isinstance(attached, Diagnosis) else None)
        if isinstance(attached, Diagnosis) or any(failures):
            return next((failures[rank] for rank in node.ranks if failures[rank]), None)
        return SharedMemory(attached, offsets)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def is_true_anywhere(comm: MPI.Intracomm, fact: bool) -> bool:
    # mpi4py's pickling allreduce would cost a hidden duplicate of the communicator.
    return any(comm.allgather(fact))


def _report_loss(comm: MPI.Intracomm, node: Node, diagnosis: Diagnosis | None) -> None:
    """Collective. It goes by host, since a declared layout may cut one into several nodes."""
    global is_loss_reported
    host = socket.gethostname()
    would_speak = diagnosis is not None and comm.rank == node.ranks[0]
    states = comm.allgather((host, would_speak, is_loss_reported))
    speakers, is_known = [], False
    for rank, (its_host, it_would_speak, it_knows) in enumerate(states):
        if its_host == host or rank in node.ranks:
            is_known |= it_knows
            if it_would_speak:
                speakers.append(rank)
    is_loss_reported = is_known or bool(speakers)
    if diagnosis is not None and not is_known and comm.rank == speakers[0]:
        sys.stderr.write(
            f"hpccoll: shared memory is unavailable on {host}, so calls are slower: "
            f"{diagnosis.cause}. {diagnosis.remedy} "
            "To do without it, set HPCCOLL_SHARED_MEMORY=off.\n"
        )
        sys.stderr.flush()


def _create() -> tuple[int | None, _Offer | Diagnosis]:
    try:
        descriptor = linux.memfd_create(b"hpccoll")
    except OSError as error:
        return None, of_creating(_from_the_system(error))
    path = f"/proc/{os.getpid()}/fd/{descriptor}"
    return descriptor, _Offer(path, _identity(os.fstat(descriptor)), linux.namespaces())


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _attach(offer: _Offer | Diagnosis, offsets: list[int], index: int) -> linux.Mapping | Diagnosis:
    if isinstance(offer, Diagnosis):
        return offer
    try:
        # In another PID namespace the path leads to some other process's file.
        if _identity(os.stat(offer.path)) != offer.identity:
            raise linux.os_error(errno.ENOENT)
        descriptor = os.open(offer.path, os.O_RDWR)
    except OSError as error:
        own = linux.namespaces()
        is_apart = bool(own and offer.namespaces) and own != offer.namespaces
        return of_opening(_from_the_system(error), is_in_other_namespaces=is_apart)
    try:
        return _reserve_and_map(descriptor, offsets, index)
    except OSError as error:
        return of_reserving(_from_the_system(error), offsets[-1])
    finally:
        os.close(descriptor)


def _reserve_and_map(descriptor: int, offsets: list[int], index: int) -> linux.Mapping:
    if offsets[-1] > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        # Reserving it would not fail, but wake the out-of-memory killer.
        raise linux.os_error(errno.ENOMEM)
    # Reserving the pages now turns a later SIGBUS into an error here. Each rank reserves its own
    # part, which puts it on that rank's NUMA node.
    os.posix_fallocate(descriptor, offsets[index], offsets[index + 1] - offsets[index])
    return linux.Mapping(descriptor, offsets[-1])


def _from_the_system(error: OSError) -> OSError:
    """A signal handler's TimeoutError is an OSError too, and must reach the program."""
    if error.errno is None:
        raise error
    return error
