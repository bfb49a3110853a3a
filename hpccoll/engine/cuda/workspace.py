"""The streams and scratch memory that device calls borrow, pooled across all groups."""

from collections import defaultdict
from collections.abc import Callable

from hpccoll.engine.cuda.program import DEVICE_LANES, MIB, DeviceProgram
from hpccoll.engine.cuda.runtime import Memory, Runtime

# A larger strided array is packed in memory of its own, which is freed after the call.
LARGEST_POOLED_PACK_BYTES = 64 * MIB
_NOTHING = Memory(0, 0, None)


class LaneSpace:
    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.device = _NOTHING
        self.pinned = _NOTHING


class Workspace:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.lanes = [LaneSpace(runtime.new_stream()) for _ in range(DEVICE_LANES)]
        self._pack = _NOTHING

    def reserve(self, program: DeviceProgram) -> None:
        for lane in self.lanes:
            lane.device = _grown(lane.device, program.device_bytes, self.runtime.allocate)
            lane.pinned = _grown(lane.pinned, program.pinned_bytes, self.runtime.allocate_pinned)

    def pack_memory(self, nbytes: int) -> Memory:
        if nbytes > LARGEST_POOLED_PACK_BYTES:
            return self.runtime.allocate(nbytes)
        self._pack = _grown(self._pack, nbytes, self.runtime.allocate)
        return self._pack


def _grown(memory: Memory, nbytes: int, allocate: Callable[[int], Memory]) -> Memory:
    return memory if memory.nbytes >= nbytes else allocate(nbytes)


_idle: defaultdict[tuple[Runtime, int], list[Workspace]] = defaultdict(list)


def borrow(runtime: Runtime, device: int) -> Workspace:
    """There is one workspace per device, and another for each call that runs at the same time."""
    try:
        return _idle[runtime, device].pop()
    except IndexError:
        return Workspace(runtime)


def give_back(workspace: Workspace, device: int) -> None:
    _idle[workspace.runtime, device].append(workspace)
