"""Owns the memory behind a group's point-to-point messages."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.dtypes import REDUCIBLE, DType
from hpccoll.native import machine_code
from hpccoll.native.layout import NEVER, Edge
from hpccoll.native.linux import has_split_last_level_cache
from hpccoll.native.message_layout import (
    MOST_DTYPES,
    PIPE_BYTES,
    PIPES,
    WITHDRAWN,
    Counter,
    KnownDtype,
    Phase,
    Pipe,
    Post,
    Transfer,
)
from hpccoll.planning import protocol
from hpccoll.runtime.host import HostEngine
from hpccoll.runtime.program_cache import ProgramCache
from hpccoll.transport.links import Links

# Within any MPI's counts, and small enough to stage through pooled pinned memory.
PIECE_BYTES = 32 * 1024 * 1024

_AdvanceFunction = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class PointToPoint:
    """It compiles nothing until the first message."""

    def __init__(self, host: HostEngine, links: Links, program_cache: ProgramCache) -> None:
        self.sent = np.zeros(host.size, np.int64)
        self._program_cache = program_cache
        self._edges: list[Edge] = host.fifos.message_fifo_edges() if host.fifos else []
        self._edge_addresses = np.zeros(host.size, np.int64)
        for edge in self._edges:
            self._edge_addresses[edge.rank] = ctypes.addressof(edge)
        self._pen = host.trace.new_pen() if host.trace else None
        self.post = Post(
            engine=host.address,
            edges=self._edge_addresses.ctypes.data,
            pipes=host.fifos.pipes() if host.fifos and self._edges else 0,
            single_copy=links.single_copy,
            stream_from=protocol.STREAM_FROM_BYTES if has_split_last_level_cache() else NEVER,
            stream_output_from=protocol.STREAM_OUTPUT_FROM_BYTES,
            piece_bytes=PIECE_BYTES,
            pen=0 if self._pen is None else ctypes.addressof(self._pen),
            sent=self.sent.ctypes.data,
        )
        self._dtypes = (KnownDtype * MOST_DTYPES)()
        self._kept_dtypes: dict[int, DType] = {}  # or other objects could take their identities
        self.counter = Counter(
            entry=ctypes.addressof(program_cache.entry),
            size=host.size,
            dtypes=ctypes.addressof(self._dtypes),
            outgoing=self.new_transfer(),
            incoming=self.new_transfer(stays=True),
        )
        self._advance: Callable[[int, int, int], int] | None = None

    def new_transfer(self, **fields: int) -> Transfer:
        return Transfer(post=ctypes.addressof(self.post), **fields)

    def advance(self, transfer: Transfer, nanoseconds: int) -> int:
        if self._advance is None:
            self._advance = _AdvanceFunction(machine_code.transfers_address())
        address = ctypes.addressof(transfer)
        return self._advance(address, address, nanoseconds)

    def advance_counter(self, nanoseconds: int) -> int:
        transfers = map(ctypes.addressof, (self.counter.outgoing, self.counter.incoming))
        return int(_AdvanceFunction(self.counter.advance)(*transfers, nanoseconds))

    def open_counter(self) -> Callable[..., int]:
        """Return the compiled entry. See `compiled/exchange.py` for its arguments."""
        self.counter.advance = machine_code.transfers_address()
        return self._program_cache.builtin("runtime.compiled.exchange", "exchange", self.counter)

    def is_counter_busy(self) -> bool:
        return (self.counter.outgoing.phase, self.counter.incoming.phase) != (Phase.IDLE,) * 2

    def code_of(self, dtype: DType) -> int | None:
        """Return the number that stands for `dtype`, if any, and tell the compiled entry."""
        if dtype not in REDUCIBLE:
            return None
        code = REDUCIBLE.names.index(dtype.name)
        self._dtypes[code] = KnownDtype(id(dtype), dtype.itemsize)
        self._kept_dtypes[code] = dtype
        return code

    def tallies(self) -> tuple[NDArray[np.int64], int]:
        """Count what was sent to each rank, and taken here. Once all is received, they agree."""
        sent = self.sent.copy()
        for edge in self._edges:
            sent[edge.rank] += edge.sent
        return sent, self.post.received + sum(edge.received for edge in self._edges)

    def withdraw_arrays(self) -> None:
        """Keep late peers away from this rank's arrays, which its program may now reuse."""
        for index in range(PIPES if self.post.pipes else 0):
            Pipe.from_address(self.post.pipes + index * PIPE_BYTES).source = WITHDRAWN
