"""Times a whole job that makes one all-reduce: with plain mpi4py, and with hpccoll warm and cold.

python benchmarks/startup.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PLAIN = (
    "import numpy; from mpi4py import MPI; MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, numpy.ones(2))"
)
OURS = "import numpy, hpccoll; hpccoll.init().all_reduce(numpy.ones(2))"
RUNS = 3
TIMEOUT_SECONDS = 120


def job_seconds(program: str, cache: str) -> float:
    command = ["mpiexec", "-n", "2", sys.executable, "-c", program]
    environment = {**os.environ, "HPCCOLL_CACHE_DIR": cache}
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True, timeout=TIMEOUT_SECONDS)
    return time.perf_counter() - start


def main() -> None:
    samples: dict[str, list[float]] = {"mpi4py": [], "cold cache": [], "warm cache": []}
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            for name, seconds in samples.items():
                seconds.append(job_seconds(PLAIN if name == "mpi4py" else OURS, cache))
    for name, seconds in samples.items():
        print(f"{name}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
