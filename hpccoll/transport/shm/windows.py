"""The memory behind `empty()`: one mapping per node, in which peers reduce without copying.

A window has the same slot in all the processes that map it, so a slot and an offset name an
address to any of them. Dropping an array frees its pages at once, but its process keeps the
mapping until the peers have dropped theirs, since they may still send references into it.
An array that a forked child may hold keeps its pages until no process maps the window.
"""

import ctypes
import mmap
import os
import threading
import weakref

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.native.layout import GROUP_SLOT, WINDOW_SLOTS, Stack, Window
from hpccoll.transport.shm.node import Node, SharedMemory, is_true_anywhere, share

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
