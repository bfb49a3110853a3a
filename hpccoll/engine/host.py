"""Owns the memory that the compiled engine works on, and starts and resumes its calls."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from hpccoll.engine import layout, machine_code
from hpccoll.engine.assembler import HostProgram
from hpccoll.engine.layout import (
    HISTORY_LENGTH,
    LANES,
    LINE_BYTES,
    Edge,
    Engine,
    Fingerprint,
    Frame,
    Instruction,
    Lane,
    Opcode,
    Stack,
)
from hpccoll.engine.mailboxes import Mailboxes, has_message
from hpccoll.engine.node import Node
from hpccoll.engine.scratch import round_up
from hpccoll.engine.signature import CallRecord
from hpccoll.engine.trace import GroupTrace
from hpccoll.engine.trace_format import Kind
from hpccoll.engine.windows import WindowTable

# Some microseconds: long enough to outlast a message's flight, short against a time slice.
SPINS = 400
# A round has at most two messages for a peer, and over MPI a greeting before them.
MESSAGES_PER_PEER = 3

_RunFunction = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)


def copy_record(fingerprint: Fingerprint) -> CallRecord:
    return CallRecord(
        fingerprint.number, fingerprint.nbytes, fingerprint.signature, fingerprint.digest
    )


class HostEngine:
    def __init__(
        self, comm: MPI.Intracomm, node: Node, mailboxes: Mailboxes | None, trace: GroupTrace | None
    ) -> None:
        self.mailboxes = mailboxes
        self.rank = comm.rank
        self.size = comm.size
        self._comm = comm
        self._run = _RunFunction(machine_code.run_address())
        self._allocations: list[Any] = []
        self._scratch = [np.empty(0, np.uint8)] * LANES
        shared = (
            layout.Window(mailboxes.address, mailboxes.nbytes) if mailboxes else layout.Window()
        )
        self._windows = WindowTable(node, shared)
        self._history = (Fingerprint * HISTORY_LENGTH)()
        self._lanes = (Lane * LANES)(*(self._new_lane(index) for index in range(LANES)))
        self.trace = trace
        self.state = Engine(
            size=comm.size,
            spins=0 if node.oversubscribed else SPINS,
            lanes=ctypes.addressof(self._lanes),
            history=ctypes.addressof(self._history),
            shared=shared.address,
            windows=ctypes.addressof(self._windows.stack),
            mpi=machine_code.mpi_bindings(comm, self._allocate(layout.MPI_STATUS_BYTES)),
            trace=self._keep([self.trace.new_pen()]) if self.trace else 0,
        )
        self.address = ctypes.addressof(self.state)

    def reserve(self, program: HostProgram) -> None:
        """Grow the lanes' scratch memory to what `program` needs."""
        for index in range(program.lanes):
            if len(self._scratch[index]) < program.scratch_bytes + LINE_BYTES:
                self._scratch[index] = np.empty(program.scratch_bytes + LINE_BYTES, np.uint8)
                self._lanes[index].scratch = round_up(self._scratch[index].ctypes.data, LINE_BYTES)

    def release_scratch(self) -> None:
        self._scratch = [np.empty(0, np.uint8)] * LANES

    def run(self, program: int, source: int, target: int, units: int, patience: int) -> int:
        self.state.state = layout.State.RUNNING  # while the GIL still keeps other threads out
        return int(self._run(self.address, program, source, target, units, patience))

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
        self.run(ctypes.addressof(nothing), 0, 0, nbytes, patience=0)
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
        for lane in self._lanes:
            if lane.instruction != 0:
                peers.add(lane.awaited)
                peers.update(self._silent_senders(lane))
        return peers

    def _silent_senders(self, lane: Lane) -> Iterator[int]:
        """Yield the peers of the lane's next reduction whose messages have not come."""
        address = lane.instruction
        end = layout.Program.from_address(self.state.program).end
        while address < end:
            instruction = Instruction.from_address(address)
            if instruction.opcode == Opcode.SHARED_OPERAND:
                edge = Edge.from_address(lane.edges + instruction.edge * ctypes.sizeof(Edge))
                if not has_message(edge):
                    yield instruction.peer
            elif instruction.opcode == Opcode.MPI_RECEIVE:
                tag = lane.index * layout.TAGS_PER_LANE
                greets = instruction.flags & layout.Flag.GREETS and lane.segment == lane.index
                if greets and not self._comm.Iprobe(instruction.peer, tag):
                    yield instruction.peer
            elif instruction.opcode != Opcode.OPERAND:
                return
            address += ctypes.sizeof(Instruction)

    def _new_lane(self, index: int) -> Lane:
        lane = Lane(
            index=index,
            operands=self._new_stack(ctypes.c_int64),
            targets=self._new_stack(ctypes.c_int64),
            borrowers=self._new_stack(layout.Claim),
            sends=self._new_stack(layout.Request),
            receives=self._new_stack(layout.Request),
            greeting=self._allocate(layout.GREETING_BYTES),
        )
        if self.mailboxes is not None:
            frames = [
                Frame(self.mailboxes.frame(index, frame), self._new_stack(layout.Claim))
                for frame in range(layout.FRAMES_PER_LANE)
            ]
            lane.frames = self._keep(frames)
            lane.edges = self._keep(self.mailboxes.edges(index))
        return lane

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
