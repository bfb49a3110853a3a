"""The ranks of a group that share this node, how they come to share memory, and its FIFOs.

A window has the same slot in all the processes that map it, so a slot and an offset name an
address to any of them. Dropping an array frees its pages at once, but its process keeps the
mapping until the peers have dropped theirs, since they may still send references into it.
An array that a forked child may hold keeps its pages until no process maps the window.
"""

import ctypes
import errno
import itertools
import mmap
import os
import secrets
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.native import linux
from hpccoll.native.layout import (
    BUCKET_BYTES,
    CELLS_PER_FIFO,
    CHANNELS,
    FIFO_BYTES,
    GROUP_SLOT,
    STAGING_BUFFERS_PER_CHANNEL,
    STAGING_BYTES,
    WINDOW_SLOTS,
    Cell,
    Edge,
    Form,
    Stack,
    Window,
    cell_offset,
    round_up,
)
from hpccoll.native.message_layout import MESSAGE_FIFO_BYTES, RING_BYTES, RINGS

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


HEADER_BYTES = mmap.PAGESIZE  # opens each rank's part, and holds its "dropped" flag


class _NodeWindow:
    def __init__(self, memory: SharedMemory, node: Node) -> None:
        self.memory = memory
        self.members = frozenset(node.processes)
        self.is_inherited = False

    def _dropped_flag(self, index: int) -> ctypes.c_bool:
        return ctypes.c_bool.from_address(self.memory.mapping.address + self.memory.offsets[index])

    def is_dropped_by_all(self) -> bool:
        return all(self._dropped_flag(index) for index in range(len(self.members)))

    def drop(self, index: int, owner_pid: int) -> None:
        if os.getpid() != owner_pid:  # a forked child must not free its parent's pages
            return
        if not self.is_inherited:
            start = self.memory.offsets[index] + HEADER_BYTES
            self.memory.mapping.discard(start, self.memory.offsets[index + 1] - start)
        self._dropped_flag(index).value = True


class _Part:
    """This rank's bytes of a window, and the base of every array made from them."""

    def __init__(self, window: _NodeWindow, index: int, nbytes: int) -> None:
        address = window.memory.mapping.address + window.memory.offsets[index] + HEADER_BYTES
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }
        weakref.finalize(self, window.drop, index, os.getpid()).atexit = False


class WindowTable:
    """The windows that all of a group's ranks on this node have mapped, for the compiled engine."""

    def __init__(self, node: Node, groups_own: Window) -> None:
        self._members = frozenset(node.processes)
        self._entries = (Window * WINDOW_SLOTS)()
        self._entries[GROUP_SLOT] = groups_own
        self.stack = Stack(items=ctypes.addressof(self._entries), count=GROUP_SLOT + 1)
        with _lock:
            _tables.add(self)
            for slot, window in _windows.items():
                self.add(slot, window)

    def add(self, slot: int, window: _NodeWindow) -> None:
        if self._members <= window.members:
            self._entries[slot] = Window(window.memory.mapping.address, window.memory.offsets[-1])
            self.stack.count = max(self.stack.count, slot + 1)

    def remove(self, slot: int) -> None:
        self._entries[slot].nbytes = 0


_lock = threading.Lock()
_windows: dict[int, _NodeWindow] = {}
_tables: weakref.WeakSet[WindowTable] = weakref.WeakSet()


def _note_fork() -> None:
    for window in list(_windows.values()):
        window.is_inherited = True


os.register_at_fork(before=_note_fork)


def allocate(comm: MPI.Intracomm, node: Node, nbytes: int) -> NDArray[np.uint8] | None:
    """Return bytes that the node's other ranks can reach, or None on every rank. Collective."""
    release_dropped()
    taken = np.zeros(WINDOW_SLOTS, bool)
    taken[[GROUP_SLOT, *_windows]] = True
    comm.Allreduce(MPI.IN_PLACE, taken, MPI.LOR)
    slot = None if taken.all() else int(taken.argmin())
    if slot is None or (memory := share(comm, node, HEADER_BYTES + nbytes)) is None:
        return None
    window = _NodeWindow(memory, node)
    part = _Part(window, node.ranks.index(comm.rank), nbytes)
    # Another thread may have taken the slot meanwhile.
    return None if is_true_anywhere(comm, not _register(slot, window)) else np.asarray(part)


def _register(slot: int, window: _NodeWindow) -> bool:
    with _lock:
        if _windows.setdefault(slot, window) is not window:
            return False
        for table in _tables:
            table.add(slot, window)
        return True


def release_dropped() -> None:
    """Unmap the windows that no rank has an array in any more."""
    with _lock:
        for slot in [slot for slot, window in _windows.items() if window.is_dropped_by_all()]:
            for table in _tables:
                table.remove(slot)
            del _windows[slot]


ALL_STAGING_BUFFERS_BYTES = CHANNELS * STAGING_BUFFERS_PER_CHANNEL * STAGING_BYTES
RINGS_OFFSET = ALL_STAGING_BUFFERS_BYTES + BUCKET_BYTES
BUFFER_BYTES = RINGS_OFFSET + RINGS * RING_BYTES


def bytes_per_rank(local_size: int) -> int:
    if local_size == 1:
        return FIFO_BYTES  # it has nobody to talk to, but takes part in the set-up
    return BUFFER_BYTES + local_size * (CHANNELS * FIFO_BYTES + MESSAGE_FIFO_BYTES)


class Fifos:
    def __init__(self, memory: SharedMemory, node: Node, rank: int) -> None:
        self._memory = memory
        self._node = node
        self._index = node.ranks.index(rank)
        self.address = memory.mapping.address
        self.nbytes = memory.offsets[-1]
        self.edge_of = {peer: index for index, peer in enumerate(node.ranks) if peer != rank}

    def staging(self, channel: int, index: int) -> int:
        part = self.address + self._memory.offsets[self._index]
        return part + (channel * STAGING_BUFFERS_PER_CHANNEL + index) * STAGING_BYTES

    def bucket(self) -> NDArray[np.uint8] | None:
        """It is valid only while the group is open."""
        if not self.edge_of:
            return None
        address = self.staging(0, 0) + ALL_STAGING_BUFFERS_BYTES
        return np.asarray((ctypes.c_uint8 * BUCKET_BYTES).from_address(address), np.uint8)

    def rings(self) -> int:
        return self.staging(0, 0) + RINGS_OFFSET

    def edges(self, channel: int) -> list[Edge]:
        return self._edges(partial(self._fifo, channel=channel))

    def message_fifo_edges(self) -> list[Edge]:
        return [edge for edge in self._edges(self._message_fifo) if edge.rank in self.edge_of]

    def _edges(self, box: Callable[[int, int], int]) -> list[Edge]:
        return [
            Edge(
                rank=rank,
                local_rank=peer,
                pid=self._node.processes[peer].pid,
                outbox=box(self._index, peer),
                inbox=box(peer, self._index),
            )
            for peer, rank in enumerate(self._node.ranks)
        ]

    def has_sent_in(self, peer: int, number: int) -> bool:
        """Return whether `peer` is seen to have sent anyone a message in that call, or since."""
        if peer not in self.edge_of:
            return False
        for receiver in range(len(self._node.ranks)):
            outbox = self._fifo(self.edge_of[peer], receiver, channel=0)
            if any(cell.fingerprint.number >= number for cell in _cells(outbox)):
                return True
        return False

    def withdraw_references(self) -> None:
        """Keep late peers away from this rank's arrays, which its program may now reuse."""
        for channel in range(CHANNELS):
            for peer in self.edge_of.values():
                for cell in _cells(self._fifo(self._index, peer, channel)):
                    if cell.form in (Form.WINDOW, Form.PRIVATE):
                        cell.form = Form.WITHDRAWN

    def _fifo(self, sender: int, receiver: int, channel: int) -> int:
        first = self.address + self._memory.offsets[sender] + BUFFER_BYTES
        return first + (channel * len(self._node.ranks) + receiver) * FIFO_BYTES

    def _message_fifo(self, sender: int, receiver: int) -> int:
        after_fifos = self._fifo(sender, 0, CHANNELS)
        return after_fifos + receiver * MESSAGE_FIFO_BYTES


def _cells(fifo: int) -> list[Cell]:
    return [Cell.from_address(fifo + cell_offset(index)) for index in range(CELLS_PER_FIFO)]


def has_message(edge: Edge) -> bool:
    return Cell.from_address(edge.inbox + cell_offset(edge.received + 1)).sequence > edge.received
