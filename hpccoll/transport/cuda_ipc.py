"""The link between the GPUs of a node: opens the peers' windows and events, and tests them.

No capability flag is trusted. A handle may fail to open where the driver promises access, and an
IOMMU may drop a peer's writes, so every pair reads a pattern. If one fails, the group does without.
"""

import ctypes
import secrets
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hpccoll.native.cuda import (
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
    Cuda,
    CudaError,
    IpcHandle,
    Resource,
)
from hpccoll.native.gpu_layout import (
    ARENA_BYTES,
    ARENA_SLOT,
    GPU_STREAMS,
    GPU_WINDOW_SLOTS,
    MIB,
    NO_FLAGS,
    NO_READER,
    GpuState,
)
from hpccoll.native.message_layout import RINGS

ALLOCATION_BLOCK_BYTES = 2 * MIB
PATTERN_BYTES = 4096
TEST_SECONDS = 20.0  # a peer that shares this GPU may have long kernels queued

Steps: TypeAlias = Generator[Any, None, Any]  # a job of the runtime's
AllGather: TypeAlias = Callable[[Any], Steps]
WaitUntil: TypeAlias = Callable[[Callable[[], bool]], Steps]


class Offer(NamedTuple):
    arena: bytes
    events: list[bytes]
    seed: int  # of the pattern in the arena


class IpcLink:
    """Its generators are collective over the group, and all its methods need its GPU current.

    Attributes:
        obstacle: Why the group does without it, or "".
    """

    def __init__(
        self, cuda: Cuda, device: int, ranks: Sequence[int], rank: int, state: GpuState
    ) -> None:
        """`ranks` are those of this node."""
        self.obstacle = ""
        self.events: list[Resource] = []  # one for each stream
        self._cuda, self._device, self._state = cuda, device, state
        self._rank, self._local_rank = rank, ranks.index(rank)
        self._peers = {index: peer for index, peer in enumerate(ranks) if peer != rank}
        self._own: dict[int, Resource] = {}  # by slot
        self._dropped: set[int] = set()  # slots whose array this rank has let go of
        self._opened: dict[int, list[Resource]] = {}  # by slot. The arena's has the events too
        self._test_remains: list[object] = []
        self._windows = np.zeros((GPU_WINDOW_SLOTS, len(ranks)), np.int64)
        self._window_bytes = np.zeros(GPU_WINDOW_SLOTS, np.int64)
        self._peer_events = np.zeros((len(ranks), GPU_STREAMS), np.int64)
        self._ring_readers = np.full(RINGS, NO_READER, np.int64)
        state.local_size, state.local_rank = len(ranks), self._local_rank
        state.windows, state.window_bytes = (
            self._windows.ctypes.data,
            self._window_bytes.ctypes.data,
        )
        state.peer_events = self._peer_events.ctypes.data
        state.ring_readers = self._ring_readers.ctypes.data

    def connect(self, all_gather: AllGather, wait_until: WaitUntil) -> Steps:
        """The test has a stream of its own, so that a failure holds up no other."""
        with self._cuda.on_device(self._device):
            stream = self._cuda.new_stream()
            offer = self._attempt("export its memory", self._offer, stream.address)
        offers = yield from all_gather(offer)
        verdict = next((each for each in offers if isinstance(each, str)), "")
        if not verdict:
            verdict = yield from self._test(offers, stream.address, wait_until)
        verdicts = yield from all_gather(verdict)
        self.obstacle = next(filter(None, verdicts), "")
        self._state.has_ipc = not self.obstacle
        self._test_remains = [stream, *self._test_remains] if self.obstacle else []

    def _attempt(self, purpose: str, action: Callable[..., Any], *arguments: Any) -> Any:
        """Return its result, or else the obstacle."""
        try:
            return action(*arguments)
        except CudaError as error:
            return f"rank {self._rank} cannot {purpose}: {error}"

    def _offer(self, stream: int) -> Offer | None:
        if not self._peers:
            return None
        cuda, seed = self._cuda, secrets.randbits(64)
        arena = self._own[ARENA_SLOT] = cuda.allocate(ARENA_BYTES)
        self._windows[ARENA_SLOT, self._local_rank] = arena.address
        pinned = cuda.allocate_pinned(PATTERN_BYTES)
        self._test_remains.append(pinned)
        ctypes.memmove(pinned.address, _pattern(seed), PATTERN_BYTES)
        cuda.copy(arena.address, pinned.address, PATTERN_BYTES, stream)
        self.events = [cuda.new_event(is_shared=True) for _ in range(GPU_STREAMS)]
        for event in self.events:
            cuda.call("cuEventRecord", event.address, stream)
        events = [cuda.result("cuIpcGetEventHandle", event.address) for event in self.events]
        return Offer(cuda.result("cuIpcGetMemHandle", arena.address), events, seed)

    def _test(self, offers: Sequence[Offer], stream: int, wait_until: WaitUntil) -> Steps:
        """Return the obstacle, if there is one."""
        deadline = time.monotonic() + TEST_SECONDS

        def require(is_done: Callable[[], bool]) -> Steps:
            yield from wait_until(lambda: is_done() or time.monotonic() > deadline)
            if time.monotonic() > deadline:
                raise CudaError(f"it does not arrive within {TEST_SECONDS:g} s")

        for index, peer in self._peers.items():
            try:
                pattern = yield from self._read(index, offers[peer], stream, require)
            except CudaError as error:
                return f"rank {self._rank} cannot read the memory of rank {peer}: {error}"
            if pattern != _pattern(offers[peer].seed):
                return f"rank {self._rank} does not see what rank {peer} has written"
        return ""

    def _read(self, index: int, offer: Offer, stream: int, require: WaitUntil) -> Steps:
        cuda, events = self._cuda, []
        with cuda.on_device(self._device):
            self._open(ARENA_SLOT, index, offer.arena)
            for handle in offer.events:
                event = cuda.result("cuIpcOpenEventHandle", IpcHandle.from_buffer_copy(handle))
                events.append(cuda.owning(event, "cuEventDestroy_v2"))
        self._opened[ARENA_SLOT] += events
        self._peer_events[index] = [event.address for event in events]
        yield from require(lambda: all(map(cuda.has_happened, events)))
        with cuda.on_device(self._device):
            for event in events:
                cuda.call("cuStreamWaitEvent", stream, event.address, NO_FLAGS)
            pinned = cuda.allocate_pinned(PATTERN_BYTES)
            self._test_remains.append(pinned)
            cuda.copy(pinned.address, int(self._windows[ARENA_SLOT, index]), PATTERN_BYTES, stream)
        yield from require(lambda: cuda.is_idle(stream))
        return ctypes.string_at(pinned.address, PATTERN_BYTES)

    def _open(self, slot: int, index: int, handle: bytes) -> None:
        flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = self._cuda.result(
            "cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), flags
        )
        self._opened.setdefault(slot, []).append(self._cuda.owning(address, "cuIpcCloseMemHandle"))
        self._windows[slot, index] = address

    def share(self, memory: Resource, all_gather: AllGather) -> Steps:
        """Make `memory` a window, if all ranks can. Return what its array is to own.

        This rank's streams must be idle. Windows that all ranks have dropped are freed here: an
        exporter may do that only once its peers have closed them.
        """
        cuda, lent = self._cuda, Resource(memory.address, memory.nbytes)
        with cuda.on_device(self._device):
            handle = self._attempt("export", cuda.result, "cuIpcGetMemHandle", memory.address)
        handles, dropped = zip(*(yield from all_gather((handle, set(self._dropped)))), strict=True)
        unused = set.intersection(*dropped)
        free = set(range(ARENA_SLOT + 1, GPU_WINDOW_SLOTS)) - self._own.keys()
        slot = min(free, default=None)
        for each in unused:
            self._window_bytes[each] = 0
            self._opened.pop(each, None)
        is_open = slot is not None and not any(isinstance(each, str) for each in handles)
        for index, peer in self._peers.items() if is_open else ():
            with cuda.on_device(self._device):
                is_open &= not self._attempt("open", self._open, slot, index, handles[peer])
        is_open = all((yield from all_gather(is_open)))
        for each in unused:
            del self._own[each]
        self._dropped -= unused
        if slot is None:
            return memory
        self._own[slot], self._windows[slot, self._local_rank] = memory, memory.address
        self._window_bytes[slot] = memory.nbytes if is_open else 0
        self._state.window_count = max(self._own) + 1
        weakref.finalize(lent, _note_dropped, self._dropped, slot, memory).atexit = False
        return lent

    def close_peers(self) -> None:
        """This rank's streams must be idle."""
        self._opened.clear()

    def release(self) -> None:
        """All ranks must have called `close_peers`."""
        self._own.clear()
        self.events = []


def window_bytes(nbytes: int) -> int:
    """The driver packs smaller allocations into one block, and a handle would export all of it."""
    return max(-(-nbytes // ALLOCATION_BLOCK_BYTES), 1) * ALLOCATION_BLOCK_BYTES


def _note_dropped(dropped: set[int], slot: int, _kept_until_now: Resource) -> None:
    dropped.add(slot)


def _pattern(seed: int) -> bytes:
    return np.random.default_rng(seed).bytes(PATTERN_BYTES)
