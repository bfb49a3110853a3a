"""A group's shared memory. Each rank's part holds its staging memory, bucket and outboxes."""

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from hpccoll.native.layout import (
    BUCKET_BYTES,
    CELLS_PER_FIFO,
    CHANNELS,
    FIFO_BYTES,
    STAGING_BUFFERS_PER_CHANNEL,
    STAGING_BYTES,
    Cell,
    Edge,
    Form,
    cell_offset,
)
from hpccoll.native.message_layout import MESSAGE_FIFO_BYTES, RING_BYTES, RINGS
from hpccoll.transport.shm.node import Node, SharedMemory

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
