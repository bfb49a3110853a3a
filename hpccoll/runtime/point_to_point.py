"""Owns the memory behind a group's point-to-point messages."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import REDUCIBLE, DType, named
from hpccoll.native import machine_code
from hpccoll.native.layout import NEVER, Edge
from hpccoll.native.linux import has_split_last_level_cache
from hpccoll.native.message_layout import (
    MOST_DTYPES,
    RING_BYTES,
    RINGS,
    WITHDRAWN,
    KnownDtype,
    MessageContext,
    Ring,
    Transfer,
)
from hpccoll.planning import assembler
from hpccoll.runtime.host import HostEngine
from hpccoll.transport.links import Links

# Within any MPI's counts, and small enough to stage through pooled pinned memory.
PIECE_BYTES = 32 * 1024 * 1024

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)


class PointToPoint:
    """It compiles nothing until the first message."""

    def __init__(self, host: HostEngine, links: Links) -> None:
        self.sent = np.zeros(host.size, np.int64)
        self._edges: list[Edge] = host.fifos.message_fifo_edges() if host.fifos else []
        self._edge_addresses = np.zeros(host.size, np.int64)
        for edge in self._edges:
            self._edge_addresses[edge.rank] = ctypes.addressof(edge)
        self._pen = host.trace.new_pen() if host.trace else None
        self._dtypes = (KnownDtype * MOST_DTYPES)()
        self.context = MessageContext(
            dtypes=ctypes.addressof(self._dtypes),
            engine=host.address,
            edges=self._edge_addresses.ctypes.data,
            rings=host.fifos.rings() if host.fifos and self._edges else 0,
            single_copy=links.single_copy,
            stream_from=assembler.STREAM_FROM_BYTES if has_split_last_level_cache() else NEVER,
            stream_output_from=assembler.STREAM_OUTPUT_FROM_BYTES,
            piece_bytes=PIECE_BYTES,
            pen=0 if self._pen is None else ctypes.addressof(self._pen),
            sent=self.sent.ctypes.data,
        )
        for name in REDUCIBLE.names:
            if name != "bfloat16":  # which is slow to import
                self.code_of(np.dtype(name))

    def new_transfer(self, **fields: int) -> Transfer:
        return Transfer(context=self.load(), **fields)

    def load(self) -> int:
        """Return the address of the context, with its machine code in place."""
        if not self.context.advance:
            self.context.advance = machine_code.address_of(*machine_code.TRANSFERS)
        return ctypes.addressof(self.context)

    def advance(self, transfer: Transfer, nanoseconds: int) -> int:
        return int(_AdvanceFunction(self.context.advance)(ctypes.addressof(transfer), nanoseconds))

    def code_of(self, dtype: DType) -> int | None:
        """Return the number that stands for `dtype`, if any, and tell `post`."""
        if dtype not in REDUCIBLE:
            return None
        code = REDUCIBLE.names.index(dtype.name)
        self._dtypes[code] = KnownDtype(id(named(dtype.name)), dtype.itemsize)
        return code

    def tallies(self) -> tuple[NDArray[np.int64], int]:
        """Count what was sent to each rank, and taken here. Once all is received, they agree."""
        sent = self.sent.copy()
        for edge in self._edges:
            sent[edge.rank] += edge.sent
        return sent, self.context.received + sum(edge.received for edge in self._edges)

    def withdraw_arrays(self) -> None:
        """Keep late peers away from this rank's arrays, which its program may now reuse."""
        for index in range(RINGS if self.context.rings else 0):
            Ring.from_address(self.context.rings + index * RING_BYTES).source = WITHDRAWN
