"""A collective in which each rank swaps one message with each of a few others.

It takes its turn and its number among the group's collectives, but travels as point-to-point
messages, so its cost does not depend on the group's size.

Shared memory in which a rank lays out data for a neighbour on its node, run after run.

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
from hpccoll.errors import MismatchError
from hpccoll.native import machine_code
from hpccoll.native.layout import LINE_BYTES, Status, round_up
from hpccoll.native.message_layout import LAST_TAG, Phase, Trait
from hpccoll.native.packer_layout import TURNS, Label, Partner, Service, Turn
from hpccoll.native.polling import poll
from hpccoll.runtime import scheduler
from hpccoll.runtime.host import HostEngine, failure
from hpccoll.runtime.operation import Operation
from hpccoll.runtime.packer import StridedCopies, load_kernel
from hpccoll.runtime.point_to_point import PointToPoint
from hpccoll.runtime.scheduler import NANOSECONDS
from hpccoll.transport.shm.node import Node, SharedMemory, share

TAG = LAST_TAG + 1  # which no user can give
AT_ONCE = 1  # a time slice, in nanoseconds
# Looking up an enum's member takes as long as a short copy.
DONE, WAITING = Status.DONE.value, Status.WAITING.value
IDLE, HELD = Phase.IDLE.value, Phase.HELD.value
TO_SEND, TO_RECEIVE = Phase.TO_SEND.value, Phase.TO_RECEIVE.value

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)

LABELS_BYTES = LINE_BYTES
ONLY_SPIN = 0  # in place of a time slice


def out_of_step(host: HostEngine, name: str, peer: int) -> MismatchError:
    return MismatchError(
        f"ranks disagree about call {host.state.fingerprint.number}, or one before it: rank "
        f"{host.rank} runs {name}, but rank {peer} runs another plan, or has made other calls first"
    )


class Swap:
    """The two messages, of one length, between this rank and `peer`."""

    def __init__(
        self, point_to_point: PointToPoint, peer: int, nbytes: int, on_device: bool
    ) -> None:
        fields = {"peer": peer, "tag": TAG, "nbytes": nbytes, "stop": nbytes}
        self.outgoing = point_to_point.new_transfer(**fields)
        self.incoming = point_to_point.new_transfer(**fields)
        self.envelope = self.outgoing.envelope
        self.envelope.nbytes = nbytes
        self.envelope.traits = Trait.ON_DEVICE if on_device else Trait.NONE
        self.addresses = ctypes.addressof(self.outgoing), ctypes.addressof(self.incoming)

    def aim(self, source: int, target: int) -> None:
        self.outgoing.address, self.incoming.address = source, target


class NeighbourCall(Operation):
    """It can be begun again once it is done."""

    def __init__(self, host: HostEngine, swaps: Sequence[Swap], name: str) -> None:
        self._host = host
        self._fingerprint = host.state.fingerprint  # a view, of the latest call's
        self._swaps = swaps
        self._name = name
        self._unfinished: Sequence[Swap] = ()
        self._advance = _AdvanceFunction(machine_code.transfers_address())

    def begin(self, stays: bool) -> None:
        """The call must have its number. `stays` promises that this rank waits for it."""
        # A payload is taken only if its envelope has the expected dtype. With the call's digest
        # in that place, none is taken from a rank whose calls have differed.
        digest = self._fingerprint.digest
        for swap in self._swaps:
            outgoing, incoming = swap.outgoing, swap.incoming
            swap.envelope.dtype = incoming.dtype = digest
            outgoing.stays = incoming.stays = stays
            outgoing.phase, incoming.phase = TO_SEND, TO_RECEIVE
        self._unfinished = self._swaps

    def advance(self, time_slice: float) -> bool:
        if len(self._unfinished) == 1:
            return self._advance_swap(self._unfinished[0], int(time_slice * NANOSECONDS))
        return poll(self._try_each, time_slice)

    def _try_each(self) -> bool:
        self._unfinished = [s for s in self._unfinished if not self._advance_swap(s, AT_ONCE)]
        return not self._unfinished

    def _advance_swap(self, swap: Swap, nanoseconds: int) -> bool:
        status = self._advance(*swap.addresses, nanoseconds)
        if status not in (DONE, WAITING):
            raise failure(self._host, status)
        if swap.incoming.phase == HELD:
            raise out_of_step(self._host, self._name, swap.incoming.peer)
        return bool(status == DONE)

    def progress(self) -> int:
        return sum(swap.outgoing.progress + swap.incoming.progress for swap in self._swaps)

    def awaited(self) -> set[int]:
        transfers = [each for swap in self._swaps for each in (swap.outgoing, swap.incoming)]
        return {transfer.peer for transfer in transfers if transfer.phase != IDLE}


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
        """Like `try_once`, but wait as the compiled entry does."""
        process = scheduler.process
        process.threads_inside += 1
        try:
            return self._serve(self._address, process.time_slice) == DONE
        finally:
            process.threads_inside -= 1

    def advance(self, time_slice: float) -> bool:
        status = self._serve(self._address, int(time_slice * scheduler.NANOSECONDS))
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
