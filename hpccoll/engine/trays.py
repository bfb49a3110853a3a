"""Shared memory in which a rank lays out data for a neighbour on its node, run after run.

The sender packs into a *tray* and labels it, and the receiver unpacks from it: two copies, with no
message. Each pair has two trays each way, used in turn, and that needs no receipts. A rank refills
a tray only after seeing its neighbour's next one, which was laid out after this one had been read.
"""

import ctypes
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll.arrays.buffer import Buffer, host_buffer
from hpccoll.engine import scheduler
from hpccoll.engine.host import HostEngine
from hpccoll.engine.layout import LINE_BYTES, struct
from hpccoll.engine.neighbours import DONE, WAITING, out_of_step
from hpccoll.engine.node import Node, SharedMemory, share
from hpccoll.engine.operation import Operation
from hpccoll.engine.scratch import round_up
from hpccoll.engine.strided import StridedCopies, load_kernel

TURNS = 2
LABELS_BYTES = LINE_BYTES
ONLY_SPIN = 0  # nanoseconds of patience


@struct
class Label(ctypes.Structure):
    run: int  # written last, with release order
    digest: int  # of the sender's calls up to this one


@struct
class Partner(ctypes.Structure):
    our_labels: int
    their_labels: int


@struct
class Turn(ctypes.Structure):
    """Two tables of `strided.Line`."""

    packing: int
    packing_count: int
    unpacking: int
    unpacking_count: int


@struct
class Service(ctypes.Structure):
    engine: int
    turns: int
    partners: int
    partner_count: int
    runs: int  # that have begun
    is_under_way: int
    arrived: int  # how many partners, from the first, are known to have laid out this run's tray


class Shelf(NamedTuple):
    """What one rank writes for one other: a label for each turn, then a tray for each."""

    memory: SharedMemory
    address: int
    tray_bytes: int

    def tray(self, turn: int) -> Buffer:
        address = self.address + LABELS_BYTES + turn * self.tray_bytes
        return host_buffer(np.asarray((ctypes.c_uint8 * self.tray_bytes).from_address(address)))


class Trays(NamedTuple):
    ours: Shelf
    theirs: Shelf


def share_trays(comm: MPI.Intracomm, node: Node, lengths: Mapping[int, int]) -> dict[int, Trays]:
    """Return trays of the given bytes for each partner, or on all ranks none. Collective."""
    tray_bytes = {peer: round_up(nbytes, LINE_BYTES) for peer, nbytes in lengths.items()}
    offsets, end = {}, 0
    for peer, nbytes in tray_bytes.items():
        offsets[peer] = end
        end += LABELS_BYTES + TURNS * nbytes
    all_offsets = comm.allgather(offsets)
    # A node cannot map nothing, and it may have no partners where another node has some.
    memory = share(comm, node, max(end, 1)) if any(all_offsets) else None
    if memory is None:
        return {}

    def shelf(writer: int, reader: int, nbytes: int) -> Shelf:
        part = memory.mapping.address + memory.offsets[node.ranks.index(writer)]
        return Shelf(memory, part + all_offsets[writer][reader], nbytes)

    return {
        peer: Trays(shelf(comm.rank, peer, nbytes), shelf(peer, comm.rank, nbytes))
        for peer, nbytes in tray_bytes.items()
    }


class TrayService(Operation):
    """Advancing it when no run is under way begins one, as the group's latest call."""

    def __init__(
        self,
        host: HostEngine,
        trays: Mapping[int, Trays],
        turns: Sequence[tuple[StridedCopies, StridedCopies]],
        name: str,
    ) -> None:
        """`turns` holds the packing and the unpacking of each turn."""
        self._host = host
        self._trays = trays
        self._copies = turns
        self._name = name
        partners = [Partner(each.ours.address, each.theirs.address) for each in trays.values()]
        self._partners = (Partner * len(partners))(*partners)
        tables = [Turn(out.address, out.count, back.address, back.count) for out, back in turns]
        self._turns = (Turn * TURNS)(*tables)
        self._state = Service(
            engine=host.address,
            turns=ctypes.addressof(self._turns),
            partners=ctypes.addressof(self._partners),
            partner_count=len(partners),
        )
        self._address = ctypes.addressof(self._state)
        self._serve = load_kernel("serve")

    def try_once(self) -> bool:
        """Return whether the run is done. A mismatch is left for `advance` to raise."""
        return self._serve(self._address, ONLY_SPIN) == DONE

    def try_unqueued(self) -> bool:
        """Like `try_once`, but wait as the lean entry does."""
        process = scheduler.process
        process.threads_inside += 1
        try:
            return self._serve(self._address, process.patience) == DONE
        finally:
            process.threads_inside -= 1

    def advance(self, patience: float) -> bool:
        status = self._serve(self._address, int(patience * scheduler.NANOSECONDS))
        if status not in (DONE, WAITING):
            raise out_of_step(self._host, self._name, list(self._trays)[self._state.arrived])
        return status == DONE

    def progress(self) -> int:
        return self._state.arrived

    def awaited(self) -> set[int]:
        runs = self._state.runs
        return {
            peer
            for peer, trays in self._trays.items()
            if (Label * TURNS).from_address(trays.theirs.address)[runs % TURNS].run != runs
        }
