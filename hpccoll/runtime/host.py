"""Owns the memory that the compiled engine works on, and starts and resumes its calls."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from hpccoll.diagnostics.fingerprints import CallRecord, unexpected_message
from hpccoll.diagnostics.trace import GroupTrace
from hpccoll.diagnostics.trace_format import Kind
from hpccoll.errors import GroupBrokenError, HpccollError
from hpccoll.native import cuda, layout, machine_code
from hpccoll.native.layout import (
    CHANNELS,
    HISTORY_LENGTH,
    LINE_BYTES,
    RESUME,
    Channel,
    Edge,
    Engine,
    Fingerprint,
    Instruction,
    Opcode,
    Stack,
    Staging,
    Status,
    round_up,
)
from hpccoll.planning.assembler import AssembledProgram
from hpccoll.runtime.scheduler import CompiledOperation
from hpccoll.transport.mpi.library import mpi_bindings
from hpccoll.transport.shm.node import Fifos, Node, WindowTable, has_message

# Some microseconds: long enough to outlast a message's flight, short against a time slice.
SPINS = 400
# A round has at most two messages for a peer, and over MPI an eager header before them.
MESSAGES_PER_PEER = 3

_RunFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)


def copy_record(fingerprint: Fingerprint) -> CallRecord:
    return CallRecord(
        fingerprint.number, fingerprint.nbytes, fingerprint.signature, fingerprint.digest
    )


class HostEngine:
    def __init__(
        self, comm: MPI.Intracomm, node: Node, fifos: Fifos | None, trace: GroupTrace | None
    ) -> None:
        self.fifos = fifos
        self.rank = comm.rank
        self.size = comm.size
        self._comm = comm
        self._run = _RunFunction(machine_code.run_address())
        self._allocations: list[Any] = []
        self._scratch = [np.empty(0, np.uint8)] * CHANNELS
        self._outgrown_scratch: list[Any] = []  # which a running call may still be using
        self.scratch_lock = threading.RLock()
        shared = layout.Window(fifos.address, fifos.nbytes) if fifos else layout.Window()
        self._windows = WindowTable(node, shared)
        self._history = (Fingerprint * HISTORY_LENGTH)()
        self._channels = (Channel * CHANNELS)(
            *(self._new_channel(index) for index in range(CHANNELS))
        )
        self.trace = trace
        self.state = Engine(
            size=comm.size,
            spins=0 if node.oversubscribed else SPINS,
            channels=ctypes.addressof(self._channels),
            history=ctypes.addressof(self._history),
            shared=shared.address,
            windows=ctypes.addressof(self._windows.stack),
            mpi=mpi_bindings(comm, self._allocate(layout.MPI_STATUS_BYTES)),
            trace=self._keep([self.trace.new_pen()]) if self.trace else 0,
        )
        self.address = ctypes.addressof(self.state)

    def reserve(self, program: AssembledProgram) -> None:
        """Grow the channels' scratch memory to what `program` needs."""
        nbytes = program.scratch_bytes + LINE_BYTES
        with self.scratch_lock:
            if self.state.state == layout.State.IDLE:
                self._outgrown_scratch.clear()
            for index in range(program.channels):
                if len(self._scratch[index]) < nbytes:
                    self._outgrown_scratch.append(self._scratch[index])
                    scratch = self._scratch[index] = np.empty(nbytes, np.uint8)
                    self._channels[index].next_scratch = round_up(scratch.ctypes.data, LINE_BYTES)

    def release_scratch(self) -> None:
        self._scratch, self._outgrown_scratch = [np.empty(0, np.uint8)] * CHANNELS, []

    def run(self, program: int, source: int, target: int, units: int, time_slice: int) -> int:
        self.state.state = layout.State.RUNNING  # while the GIL still keeps other threads out
        return int(self._run(self.address, program, source, target, units, time_slice))

    def record(self, signature: int, nbytes: int = 0, detail: int = 0) -> None:
        """Number and fingerprint a call that sends nothing."""
        self.begin_elsewhere(signature, nbytes, detail, traced_bytes=nbytes)
        self.end_elsewhere()

    def begin_elsewhere(self, signature: int, nbytes: int, detail: int, traced_bytes: int) -> None:
        """Number and fingerprint a call that this engine does not carry."""
        nothing = layout.Program(
            signature=signature,
            detail=detail,
            itemsize=1,
            window_from=layout.NEVER,
            runs_elsewhere=True,
        )
        self.run(ctypes.addressof(nothing), 0, 0, nbytes, time_slice=0)
        if self.trace is not None:
            self.trace.call(Kind.CALL_BEGIN, self.state.fingerprint, traced_bytes)

    def end_elsewhere(self) -> None:
        if self.trace is not None:
            self.trace.call(Kind.CALL_END, self.state.fingerprint, 0)

    def recent_calls(self) -> list[CallRecord]:
        return sorted(copy_record(entry).as_own() for entry in self._history if entry.number > 0)

    def awaited(self) -> set[int]:
        """Return the peers that the call under way cannot go on without."""
        peers = set()
        for channel in self._channels:
            if channel.instruction != 0:
                peers.add(channel.awaited)
                peers.update(self._silent_senders(channel))
        return set() if self.state.is_entering else peers - {layout.NO_PEER}

    def _silent_senders(self, channel: Channel) -> Iterator[int]:
        """Yield the peers of the channel's next reduction whose messages have not come."""
        address = channel.instruction
        end = layout.Program.from_address(self.state.program).end
        while address < end:
            instruction = Instruction.from_address(address)
            if instruction.opcode in (Opcode.SHARED_OPERAND, Opcode.IPC_OPERAND):
                edge = Edge.from_address(channel.edges + instruction.edge * ctypes.sizeof(Edge))
                if not has_message(edge):
                    yield instruction.peer
            elif instruction.opcode == Opcode.MPI_RECEIVE:
                tag = channel.index * layout.TAGS_PER_CHANNEL
                has_header = (
                    instruction.flags & layout.Flag.HAS_HEADER and channel.segment == channel.index
                )
                is_certain = has_header and not instruction.flags & layout.Flag.UNLESS_SHORT
                if is_certain and not self._comm.Iprobe(instruction.peer, tag):
                    yield instruction.peer
            elif instruction.opcode != Opcode.OPERAND:
                return
            address += ctypes.sizeof(Instruction)

    def _new_channel(self, index: int) -> Channel:
        channel = Channel(
            index=index,
            operands=self._new_stack(ctypes.c_int64),
            targets=self._new_stack(ctypes.c_int64),
            borrowers=self._new_stack(layout.Claim),
            sends=self._new_stack(layout.Request),
            receives=self._new_stack(layout.Request),
            eager_header=self._allocate(layout.EAGER_HEADER_BYTES),
        )
        if self.fifos is not None:
            staging_buffers = [
                Staging(self.fifos.staging(index, staging), self._new_stack(layout.Claim))
                for staging in range(layout.STAGING_BUFFERS_PER_CHANNEL)
            ]
            channel.staging_buffers = self._keep(staging_buffers)
            channel.edges = self._keep(self.fifos.edges(index))
        return channel

    def _new_stack(self, item: Any) -> Stack:
        capacity = MESSAGES_PER_PEER * self._comm.size
        return Stack(items=self._allocate(capacity * ctypes.sizeof(item)))

    def _allocate(self, nbytes: int) -> int:
        block = np.empty(nbytes, np.uint8)  # pages that are never touched cost nothing
        self._allocations.append(block)
        return block.ctypes.data

    def _keep(self, items: Sequence[ctypes.Structure]) -> int:
        array = (type(items[0]) * len(items))(*items)
        self._allocations.append(array)
        return ctypes.addressof(array)


class HostCall(CompiledOperation):
    """Goes on with a call that compiled code has begun."""

    def __init__(self, host: HostEngine) -> None:
        self._host = host

    def step(self, time_slice: int) -> int:
        return self._host.run(RESUME, 0, 0, 0, time_slice)

    def failure(self, status: int) -> Exception:
        return failure(self._host, status)

    def progress(self) -> int:
        return self._host.state.progress

    def awaited(self) -> set[int]:
        return self._host.awaited()


def failure(host: HostEngine, status: int) -> HpccollError:
    state = host.state
    if status == Status.MISMATCH:
        theirs = copy_record(state.culprit_fingerprint)
        calls = host.recent_calls()
        return unexpected_message(host.rank, calls, state.culprit, theirs, state.expected_bytes)
    if status == Status.OP_RAISED:
        call = copy_record(state.fingerprint)
        return GroupBrokenError(
            f"the op's function raised an exception on rank {host.rank} in call {call.number}, "
            f"{call}. Numba has printed it on that rank's stderr"
        )
    if status == Status.GPU_FAILED:
        reason = cuda.load().name_of(state.error_code)
        return GroupBrokenError(f"the CUDA driver reported {reason} on rank {host.rank}")
    if status == Status.MPI_FAILED:
        reason = MPI.Get_error_string(state.error_code)
        return GroupBrokenError(f"a message to or from rank {state.culprit} failed: {reason}")
    if status != Status.SINGLE_COPY_FAILED:
        return GroupBrokenError(f"an exception has interrupted a call on rank {host.rank}")
    return GroupBrokenError(
        f"the kernel could not copy from rank {state.culprit}'s array: "
        "that rank has died, or its array is not in ordinary memory"
    )
