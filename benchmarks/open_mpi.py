"""Communicators of Open MPI with its all-reduce algorithms forced, so that one run can time all.

Open MPI reads the forced algorithm as it makes a communicator, and MPI's tool interface can change
that in between. It reads nothing unless it started with `coll_tuned_use_dynamic_rules` set.
"""

import ctypes
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

MIB = 2**20
PROBE_BYTES = 8 * MIB


class Setting(NamedTuple):
    algorithm: int  # coll_tuned_allreduce_algorithm
    segment_bytes: int
    piece_bytes: int | None  # the most that it reduces at once, of PROBE_BYTES on two ranks


SETTINGS = {
    "default": Setting(0, 0, None),
    "recursive doubling": Setting(3, 0, PROBE_BYTES),
    "ring": Setting(4, 0, PROBE_BYTES // 2),
    "segmented ring, no segment size": Setting(5, 0, PROBE_BYTES // 2),
    "segmented ring, 256 KiB": Setting(5, MIB // 4, MIB // 4),
    "segmented ring, 1 MiB": Setting(5, MIB, MIB),
    "Rabenseifner": Setting(6, 0, PROBE_BYTES // 2),
}


def tuned_communicators(pair: MPI.Intracomm) -> dict[str, MPI.Intracomm]:
    library = ctypes.CDLL(MPI.__file__)
    _call(library.MPI_T_init_thread, MPI.Query_thread(), ctypes.byref(ctypes.c_int()))

    def force(setting: Setting) -> None:
        _write(library, "coll_tuned_allreduce_algorithm", setting.algorithm)
        _write(library, "coll_tuned_allreduce_algorithm_segmentsize", setting.segment_bytes)

    comms = {}
    for name, setting in SETTINGS.items():
        force(setting)
        comms[name] = pair.Dup()
    force(SETTINGS["default"])
    _call(library.MPI_T_finalize)

    for name, setting in SETTINGS.items():
        piece = largest_piece(comms[name])
        if setting.piece_bytes not in (None, piece):
            raise SystemExit(f"Open MPI is not running its {name}: it reduced {piece} B at once")
    return comms


def largest_piece(comm: MPI.Intracomm) -> int:
    """An op of our own sees how the algorithm cuts a message up."""
    pieces = [0]
    op = MPI.Op.Create(lambda piece, _into, _type: pieces.append(len(piece)), commute=True)
    comm.Allreduce(MPI.IN_PLACE, np.zeros(PROBE_BYTES, np.uint8), op)
    op.Free()
    return max(comm.allgather(max(pieces)))


def _write(library: ctypes.CDLL, name: str, value: int) -> None:
    index, handle, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_int()
    _call(library.MPI_T_cvar_get_index, name.encode(), ctypes.byref(index))
    _call(library.MPI_T_cvar_handle_alloc, index, None, ctypes.byref(handle), ctypes.byref(count))
    _call(library.MPI_T_cvar_write, handle, ctypes.byref(ctypes.c_int(value)))
    _call(library.MPI_T_cvar_handle_free, ctypes.byref(handle))


def _call(function, *arguments) -> None:
    if status := function(*arguments):
        raise SystemExit(f"{function.__name__} failed with status {status}")
