"""A collective in which each rank swaps one message with each of a few others.

It takes its turn and its number among the group's collectives, but its cost does not depend on the
group's size. Inside a node the sender packs into a shared staging buffer and labels it, and the
receiver unpacks from there: two copies, with no message. Each pair has two buffers each way, used
in turn, and that needs no receipts. A rank refills one only after seeing its neighbour's next,
which was filled after this one had been read. Other neighbours get point-to-point messages.
"""

import ctypes
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from hpccoll.arrays.buffer import Buffer, host_buffer
from hpccoll.diagnostics import fingerprints
from hpccoll.errors import MismatchError
from hpccoll.native import machine_code
from hpccoll.native.layout import LINE_BYTES, NEVER, Entry, Program, Status, round_up
from hpccoll.native.message_layout import LAST_TAG, Phase, Trait, Transfer
from hpccoll.native.packer_layout import TURNS, Label, Line, Neighbourhood, Partner, Turn
from hpccoll.planning.placement import detail_of
from hpccoll.runtime.host import HostEngine, failure
from hpccoll.runtime.operation import CompiledOperation
from hpccoll.runtime.point_to_point import PointToPoint
from hpccoll.transport.shm.node import Node, SharedMemory, share

FEWEST_RUNS = 16  # in a line, if the array allows, so that the table is small beside the data

Side = Literal["target", "source"]
Pairs = list[tuple[Buffer, Buffer]]  # each is a target and its source


def lines_for(pairs: Pairs, in_order_of: Side) -> NDArray[Any]:
    """Each pair has one shape and dtype, and is not empty.

    The lines of all pairs are taken in one pass over the side `in_order_of`. Opposite faces of an
    array's innermost axis share their cache lines, which are then fetched only once.
    """
    tables = [_lines_of(target, source, in_order_of) for target, source in pairs]
    lines = np.concatenate([np.empty(0, Line), *tables])
    return lines[np.argsort(lines[in_order_of], kind="stable")]


def _lines_of(target: Buffer, source: Buffer, in_order_of: Side) -> NDArray[Any]:
    shape = source.shape
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    run_bytes = source.dtype.itemsize
    for axis in sorted(axes, key=lambda axis: source.strides[axis]):
        if target.strides[axis] == source.strides[axis] == run_bytes:
            run_bytes *= shape[axis]
            axes.remove(axis)

    lines = np.zeros(1, Line)
    lines["target"], lines["source"] = target.address, source.address
    lines["runs"], lines["run_bytes"] = 1, run_bytes
    if axes:
        strides = target.strides if in_order_of == "target" else source.strides
        inner = min(axes, key=lambda axis: (-min(shape[axis], FEWEST_RUNS), abs(strides[axis])))
        axes.remove(inner)
        lines["runs"] = shape[inner]
        lines["target_step"], lines["source_step"] = target.strides[inner], source.strides[inner]
    for axis in axes:
        indices = np.tile(np.arange(shape[axis]), len(lines))
        lines = np.repeat(lines, shape[axis])
        lines["target"] += indices * target.strides[axis]
        lines["source"] += indices * source.strides[axis]
    return lines


TAG = LAST_TAG + 1  # which no user can give
LABELS_BYTES = LINE_BYTES

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


class Outbox(NamedTuple):
    """What one rank writes for one other: a label for each turn, then a staging buffer for each."""

    memory: SharedMemory
    address: int
    buffer_bytes: int

    def buffer(self, turn: int) -> Buffer:
        address = self.address + LABELS_BYTES + turn * self.buffer_bytes
        return host_buffer(np.asarray((ctypes.c_uint8 * self.buffer_bytes).from_address(address)))


class Outboxes(NamedTuple):
    ours: Outbox
    theirs: Outbox


def share_outboxes(
    comm: MPI.Intracomm, node: Node, lengths: Mapping[int, int]
) -> dict[int, Outboxes]:
    """Return outboxes of the given bytes for each partner, or on all ranks none. Collective."""
    buffer_bytes = {peer: round_up(nbytes, LINE_BYTES) for peer, nbytes in lengths.items()}
    offsets, end = {}, 0
    for peer, nbytes in buffer_bytes.items():
        offsets[peer] = end
        end += LABELS_BYTES + TURNS * nbytes
    all_offsets = comm.allgather(offsets)
    # A node cannot map nothing, and it may have no partners where another node has some.
    memory = share(comm, node, max(end, 1)) if any(all_offsets) else None
    if memory is None:
        return {}

    def outbox(writer: int, reader: int, nbytes: int) -> Outbox:
        part = memory.mapping.address + memory.offsets[node.ranks.index(writer)]
        return Outbox(memory, part + all_offsets[writer][reader], nbytes)

    return {
        peer: Outboxes(outbox(comm.rank, peer, nbytes), outbox(peer, comm.rank, nbytes))
        for peer, nbytes in buffer_bytes.items()
    }


class NeighbourExchange(CompiledOperation):
    """Advancing it when no run is under way begins one, as the group's next call."""

    def __init__(
        self,
        host: HostEngine,
        entry: Entry,
        point_to_point: PointToPoint,
        lengths: Mapping[int, int],
        outboxes: Mapping[int, Outboxes],
        on_device: bool = False,
    ) -> None:
        """`lengths` are the bytes for each neighbour. Those without `outboxes` get messages."""
        self._host = host
        self._outboxes = outboxes
        made_in = host.state.fingerprint.number
        self._name = f"the halo plan that was made in call {made_in}"
        partners = [
            Partner(p, each.ours.address, each.theirs.address) for p, each in outboxes.items()
        ]
        self._partners = (Partner * len(partners))(*partners)
        self._distant = [peer for peer in lengths if peer not in outboxes]
        self._transfers = (Transfer * (2 * len(self._distant)))()
        for index, transfer in enumerate(self._transfers):
            transfer.context = point_to_point.load()
            transfer.peer, transfer.tag = self._distant[index // 2], TAG
            transfer.nbytes = transfer.stop = transfer.envelope.nbytes = lengths[transfer.peer]
            transfer.envelope.traits = Trait.ON_DEVICE if on_device else Trait.NONE
        self._turns = (Turn * TURNS)()
        self._tables: list[object] = []
        detail = detail_of("halo", made_in)
        signature = fingerprints.with_counts(fingerprints.encode("halo"), detail)
        self._state = Neighbourhood(
            advance=machine_code.address_of("runtime.compiled.neighbours", "advance"),
            entry=ctypes.addressof(entry),
            program=Program(
                signature=signature,
                detail=detail,
                itemsize=1,
                window_from=NEVER,
                runs_elsewhere=True,
            ),
            sent_bytes=sum(lengths.values()),
            turns=ctypes.addressof(self._turns),
            partners=ctypes.addressof(self._partners),
            partner_count=len(partners),
            transfers=ctypes.addressof(self._transfers),
            transfer_count=len(self._transfers),
        )
        self.address = ctypes.addressof(self._state)

    def aim(self, peer: int, source: int, target: int) -> None:
        """Say where the messages to and from `peer` lie."""
        index = 2 * self._distant.index(peer)
        self._transfers[index].address, self._transfers[index + 1].address = source, target

    def set_copies(self, turn: int, packing: Pairs, unpacking: Pairs) -> None:
        out, back = lines_for(packing, "source"), lines_for(unpacking, "target")
        self._tables += [packing, unpacking, out, back]
        self._turns[turn] = Turn(out.ctypes.data, len(out), back.ctypes.data, len(back))

    def step(self, time_slice: int) -> int:
        if not self._state.is_under_way:
            self._state.stays = False
        return int(_AdvanceFunction(self._state.advance)(self.address, time_slice))

    def failure(self, status: int) -> Exception:
        host = self._host
        if status != Status.MISMATCH:
            return failure(host, status)
        return MismatchError(
            f"ranks disagree about call {host.state.fingerprint.number}, or one before it: rank "
            f"{host.rank} runs {self._name}, but rank {host.state.culprit} runs another plan, "
            "or has made other calls first"
        )

    def progress(self) -> int:
        return self._host.state.progress

    def awaited(self) -> set[int]:
        runs = self._state.runs
        silent = {
            peer
            for peer, outboxes in self._outboxes.items()
            if (Label * TURNS).from_address(outboxes.theirs.address)[runs % TURNS].run != runs
        }
        return silent | {each.peer for each in self._transfers if each.phase != Phase.IDLE}
