"""Runs a script as a job in a folder of its own, under `init()` or as an unedited mpi4py program.

The script finds `rank`, `comm`, and `wait_for_all()`, which waits in hpccoll.
"""

import textwrap

from support import launch

IMPORTS = "import atexit, gzip, os, signal, sys, threading, time\nfrom pathlib import Path\n"
UNEDITED = """
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank, wait_for_all = comm.rank, comm.Barrier
for _ in range(200):  # hpccoll takes over a communicator once it is busy
    comm.Barrier()
"""
INIT = """
import hpccoll
world = hpccoll.init()
rank, comm, wait_for_all = world.rank, world.comm, world.barrier
"""
LIBRARY = """
from mpi4py import MPI
import hpccoll
world = hpccoll.ProcessGroup(MPI.COMM_WORLD)
rank, comm, wait_for_all = world.rank, world.comm, world.barrier
"""
# The interpreter's arguments, and how the script starts.
WAYS = {
    "init": ((), INIT),
    "run": (("-m", "hpccoll", "run"), UNEDITED),
    "init under mpi4py": (("-m", "mpi4py"), INIT),
    "library": ((), LIBRARY),
}


def run_program(folder, way, ranks, body, *, before="", **options):
    """`before` comes ahead of the start of MPI. The options are `launch.mpiexec`'s."""
    arguments, start = WAYS[way]
    parts = [IMPORTS, f"os.chdir({str(folder)!r})", before, start, body]
    script = folder / "program.py"
    script.write_text("\n".join(map(textwrap.dedent, parts)))
    return launch.mpiexec(ranks, *arguments, script, **options)
