"""Times whole programs, start-up included, under `python` and under `hpccoll run`.

    python benchmarks/programs.py [--quick]

They need mpi4py-fft and pylops-mpi from PyPI. The compile cache is warm.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from speedups import markdown_table

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support import launch  # noqa: E402

RANKS, RUNS = 2, 3
LEAST_SECONDS, AIMED_SECONDS = 12, 14  # under `python`, so that no run is below ten
TRIAL_STEPS = 200  # enough to reach the set-up
RUNNERS = ([], ["-m", "hpccoll", "run"])
ON_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUPY_PYLOPS": "0"}
PROGRAMS = {
    "mpi4py-fft, 64^3": [ROOT / "examples" / "pencil_fft.py", "--points", 64],
    "pylops-mpi, CGLS": [ROOT / "benchmarks" / "least_squares.py"],
}


def job_seconds(*words: object) -> float:
    """Each program checks its own result."""
    start = time.perf_counter()
    job = launch.mpiexec(RANKS, *words, env=ON_ONE_CORE, timeout=600)
    if job.status != 0:
        raise SystemExit(repr(job))
    return time.perf_counter() - start


def steps_for(program: list[object]) -> int:
    steps = TRIAL_STEPS
    while (seconds := job_seconds(*program, "--steps", steps)) < LEAST_SECONDS:
        steps = round(steps * AIMED_SECONDS / seconds)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short run of each")
    is_quick, rows = parser.parse_args().quick, []
    for name, program in PROGRAMS.items():
        job_seconds(*RUNNERS[1], *program, "--steps", TRIAL_STEPS)  # it fills the cache
        steps = TRIAL_STEPS if is_quick else steps_for(program)
        runs = [
            [job_seconds(*runner, *program, "--steps", steps) for runner in RUNNERS]
            for _ in range(1 if is_quick else RUNS)
        ]
        plain, ours = map(statistics.median, zip(*runs, strict=True))
        rows.append([name, str(steps), f"{plain:.2f}", f"{ours:.2f}", f"{plain / ours:.2f}"])
    print(markdown_table(["Program", "Steps", "python, s", "hpccoll run, s", "Speed-up"], rows))


if __name__ == "__main__":
    main()
