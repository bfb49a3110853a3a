"""Records calls in the directory that HPCCOLL_TRACE names: one file per process, for all groups."""

import ctypes
import hashlib
import json
import os
import secrets
import socket
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

from mpi4py import MPI

from hpccoll.config.collective import TRACE_VARIABLE, trace_directory
from hpccoll.diagnostics import fingerprints
from hpccoll.diagnostics.trace_format import (
    MAGIC,
    RECORD_BYTES,
    STOPPED,
    SUFFIX,
    VERSION,
    Kind,
    Pen,
    Record,
    Sink,
)
from hpccoll.native import machine_code
from hpccoll.native.layout import Fingerprint, round_up
from hpccoll.native.mpi import world_ranks_of

IDENTITY_BITS = 63
_AppendFunction = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)


class TraceFile:
    def __init__(self, directory: Path) -> None:
        rank = MPI.COMM_WORLD.rank
        path = directory / f"{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}-{secrets.token_hex(4)}"
        self._append = _AppendFunction(
            machine_code.address_of("diagnostics.compiled_trace", "append")
        )
        directory.mkdir(parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
        descriptor = os.open(path.with_suffix(SUFFIX), flags, 0o666)
        warning = f"hpccoll: rank {rank} has stopped tracing, as it cannot write to {directory}"
        self._warning = ctypes.create_string_buffer(os.fsencode(warning))
        self._sink = Sink(descriptor, ctypes.addressof(self._warning))
        self.address = ctypes.addressof(self._sink)
        os.register_at_fork(after_in_child=self._stop)
        self.append(MAGIC + f"{VERSION}\n{json.dumps(_describe_process())}\n".encode())

    def append(self, content: bytes) -> None:
        self._append(self.address, content, len(content))

    def _stop(self) -> None:
        self._sink.descriptor = STOPPED


class GroupTrace:
    """Records what the compiled loop does not carry. Any thread may use it."""

    def __init__(self, file: TraceFile, identity: int, comm: MPI.Intracomm) -> None:
        self._file = file
        self._identity = identity
        members = [None if rank == MPI.UNDEFINED else rank for rank in world_ranks_of(comm)]
        text = json.dumps({"rank": comm.rank, "members": members}).encode()
        padded = text.ljust(round_up(len(text), RECORD_BYTES))
        file.append(self._record(Kind.GROUP, len(text)) + padded)

    def new_pen(self) -> Pen:
        """Return memory for `diagnostics/compiled_trace.py`, which the caller must keep."""
        return Pen(self._file.address, Record(group=self._identity))

    def call(self, kind: Kind, call: Fingerprint, nbytes: int) -> None:
        self._file.append(self._record(kind, nbytes, number=call.number, signature=call.signature))

    def _record(self, kind: Kind, nbytes: int, **fields: int) -> bytes:
        return bytes(Record(kind, time.monotonic_ns(), self._identity, nbytes, **fields))


def draw_identity() -> int:
    """Return a number to tell a group by, in the files of all its ranks."""
    return secrets.randbits(IDENTITY_BITS)


def start_trace(comm: MPI.Intracomm, identity: int) -> GroupTrace | None:
    """Return None if this rank does not trace, though others may."""
    directory = trace_directory()
    file = _open(directory) if directory else None
    return None if file is None else GroupTrace(file, identity, comm)


@cache
def _open(directory: str) -> TraceFile | None:
    try:
        return TraceFile(Path(os.path.expanduser(directory)))
    except OSError as error:
        sys.stderr.write(
            f"hpccoll: rank {MPI.COMM_WORLD.rank} is not tracing, as it cannot write to "
            f"{TRACE_VARIABLE}={directory}: {error.strerror}\n"
        )
        return None


def _describe_process() -> dict[str, Any]:
    return {
        "rank": MPI.COMM_WORLD.rank,
        "size": MPI.COMM_WORLD.size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "clock": _clock_name(),
        "epoch": time.time_ns() - time.monotonic_ns(),
        "byte_order": sys.byteorder,
        "signature": fingerprints.legend(),
    }


def _clock_name() -> str:
    """Return a name that processes share only if they read the same monotonic clock."""
    digest = hashlib.sha256(socket.gethostname().encode())
    for source in ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"):
        try:
            digest.update(Path(source).read_bytes())
        except OSError:
            continue
    return digest.hexdigest()[:16]
