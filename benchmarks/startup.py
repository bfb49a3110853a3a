"""Times a whole job that makes one all-reduce: with plain mpi4py, and with hpccoll warm and cold.

python benchmarks/startup.py
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from speedups import markdown_table

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import launch

PLAIN = (
    "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, numpy.ones(2))"
)
OURS = "import numpy, hpccoll; hpccoll.init().all_reduce(numpy.ones(2))"
JOBS = {  # in this order, since the cold job fills the cache
    "plain mpi4py": PLAIN,
    "hpccoll, cold compile cache": OURS,
    "hpccoll, warm compile cache": OURS,
}
RUNS = 3


def job_seconds(program: str, cache: str) -> float:
    start = time.perf_counter()
    job = launch.mpiexec(2, "-c", program, env={"HPCCOLL_CACHE_DIR": cache})
    if job.status != 0:
        raise SystemExit(repr(job))
    return time.perf_counter() - start


def main() -> None:
    samples: dict[str, list[float]] = {name: [] for name in JOBS}
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            for name, seconds in samples.items():
                seconds.append(job_seconds(JOBS[name], cache))
    rows = [[name, f"{statistics.median(seconds):.2f}"] for name, seconds in samples.items()]
    print(markdown_table(["Job", "Seconds"], rows))


if __name__ == "__main__":
    main()
