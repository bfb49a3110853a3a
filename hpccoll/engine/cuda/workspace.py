"""The streams and memory that device calls borrow, pooled across all groups.

What a failed call has borrowed is never given back, since MPI or the GPU may still be using it.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

from hpccoll.engine.cuda.program import DEVICE_LANES, MIB, DeviceProgram
from hpccoll.engine.cuda.runtime import Memory, Runtime

# A larger temporary array is freed after its call.
LARGEST_POOLED_BYTES = 64 * MIB
POOLED_TEMPORARIES = 2  # enough for one call's input and output
_NOTHING = Memory(0, 0, None)


class LaneSpace:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.device = _NOTHING
        self.pinned = _NOTHING


class Pool:
    """One GPU's. All methods need that GPU to be the current one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle_lanes: list[list[LaneSpace]] = []
        self._temporaries: defaultdict[bool, list[Memory]] = defaultdict(list)

    def borrow_lanes(self, program: DeviceProgram | None = None) -> list[LaneSpace]:
        try:
            lanes = self._idle_lanes.pop()
        except IndexError:
            lanes = [LaneSpace(self._runtime.new_stream()) for _ in range(DEVICE_LANES)]
        if program is not None:
            for lane in lanes:
                lane.device = _grown(lane.device, program.device_bytes, self._allocator(False))
                lane.pinned = _grown(lane.pinned, program.pinned_bytes, self._allocator(True))
        return lanes

    def return_lanes(self, lanes: list[LaneSpace]) -> None:
        self._idle_lanes.append(lanes)

    def borrow_memory(self, nbytes: int, pinned: bool) -> Memory:
        idle = self._temporaries[pinned]
        memory = idle.pop() if idle and nbytes <= LARGEST_POOLED_BYTES else _NOTHING
        return _grown(memory, nbytes, self._allocator(pinned))

    def return_memory(self, memory: Memory, pinned: bool) -> None:
        idle = self._temporaries[pinned]
        if memory.nbytes <= LARGEST_POOLED_BYTES and len(idle) < POOLED_TEMPORARIES:
            idle.append(memory)

    def _allocator(self, pinned: bool) -> Callable[[int], Memory]:
        return self._runtime.allocate_pinned if pinned else self._runtime.allocate


def _grown(memory: Memory, nbytes: int, allocate: Callable[[int], Memory]) -> Memory:
    return memory if memory.nbytes >= nbytes else allocate(nbytes)


@cache
def pool_of(runtime: Runtime, _device: int) -> Pool:
    return Pool(runtime)
