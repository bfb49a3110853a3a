"""What the Makefile runs: every launch under a timeout, on whichever MPI is installed."""

import argparse
import importlib.util
import signal
import sys

from support import launch

PYTEST = ("-m", "pytest", "-q")
# Many of these tests wait on timeouts. A file stays on one worker, with its fixtures.
# Files start in the order given, so that the longest need not come last and run alone.
IN_PARALLEL = ("--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder")
SECONDS_IN_ONE_PROCESS = 2400  # about twice what the slow tests take on two cores
SECONDS_ON_RANKS = 600
RANKS_TESTED_IN_FULL = 2  # p ranks beyond that share cores, and run one case in p of each test
DEVICE_CASES_ONE_IN = {2: 1, 3: 7, 4: 7}  # by ranks. Most tests have seven routes
DEVICE_RANKS = tuple(DEVICE_CASES_ONE_IN)
SIMULATED = {"NUMBA_ENABLE_CUDASIM": "1"}
GPU_BENCH_RANKS = (2, 4)
GPU_BENCH = ("-m", "hpccoll", "bench", "--device=cuda", "-n5", "-w2")
ALL_SIZES = ("-b16", "-e256M", "-f4")
FEW_SIZES = ("-b1K", "-e64M", "-f16")
OTHER_COLLECTIVES = ("reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
EXIT_UNLESS_CUDA_AWARE = """
import hpccoll
hpccoll.init(device="cuda")
from hpccoll.transport.mpi.library import mpi_is_cuda_aware
raise SystemExit(not mpi_is_cuda_aware())
"""


def in_one_process(marks, folders):
    print(f"== tests/{' and tests/'.join(folders)}: {marks}", flush=True)
    paths = [launch.TESTS / name for name in folders]
    command = [sys.executable, *PYTEST, *IN_PARALLEL, "-m", marks, *paths]
    return launch.run(command, timeout=SECONDS_IN_ONE_PROCESS, capture=False).status


def on_ranks(ranks, *selection, env=None):
    print(f"== {' '.join(selection)} on {ranks} rank(s)", flush=True)
    return python_job(ranks, *PYTEST, "--with-mpi", "-pno:cacheprovider", *selection, env=env)


def python_job(ranks, *arguments, env=None):
    return launch.mpiexec(
        ranks, *arguments, env=env, timeout=SECONDS_ON_RANKS, capture=False
    ).status


def suite(rank_counts, with_unit, in_full):
    folders = ["jobs", "unit"] if with_unit else ["jobs"]
    failed = ["one process"] if in_one_process("not (slow or waits or gpu)", folders) else []
    for ranks in rank_counts:
        one_in = 1 if in_full or ranks <= RANKS_TESTED_IN_FULL else ranks
        if on_ranks(ranks, "tests/mpi", f"--one-in={one_in}"):
            failed.append(f"{ranks} rank(s)")
    return verdict(failed + on_simulated_gpus(DEVICE_RANKS if in_full else [2], in_full))


def slow_suite():
    has_failed = in_one_process("(slow or waits) and not gpu", ["unit", "jobs"])
    failed = ["one process"] if has_failed else []
    return verdict(failed + on_simulated_gpus(DEVICE_RANKS[1:], in_full=False))


def on_simulated_gpus(rank_counts, in_full):
    """Return the runs that have failed."""
    if importlib.util.find_spec("numba_cuda") is None:
        print("== tests/device is skipped: it needs the extra cuda12 or cuda13")
        return []
    failed = []
    for ranks in rank_counts:
        sample = f"--one-in={1 if in_full else DEVICE_CASES_ONE_IN[ranks]}"
        if on_ranks(ranks, "tests/device", sample, env=SIMULATED):
            failed.append(f"{ranks} simulated GPUs")
    return failed


def gpu_suite():
    """The kernels' tests come first, and leave the compile cache warm for the rest."""
    print("== tests/gpu", flush=True)
    kernels = launch.run(
        [sys.executable, *PYTEST, "tests/gpu"], timeout=SECONDS_ON_RANKS, capture=False
    )
    statuses = {"the kernels": kernels.status}
    for ranks in DEVICE_RANKS:
        sample = f"--one-in={DEVICE_CASES_ONE_IN[ranks]}"
        statuses[f"{ranks} ranks"] = on_ranks(ranks, "--gpu", "tests/device", sample)
    statuses["the kernel benchmark"] = python_job(1, "benchmarks/gpu_kernel.py")
    is_cuda_aware = python_job(1, "-c", EXIT_UNLESS_CUDA_AWARE) == 0
    for ranks, arguments, settings in gpu_benchmarks(is_cuda_aware):
        name = " ".join([*arguments, *map("=".join, settings.items()), f"on {ranks} ranks"])
        print(f"== {name}", flush=True)
        statuses[name] = python_job(ranks, *arguments, env=settings)
    return verdict([name for name, status in statuses.items() if status])


def gpu_benchmarks(is_cuda_aware):
    """Yield the ranks, Python's arguments and the settings. Without any, the route is CUDA IPC."""
    bench = (*GPU_BENCH, "--compare") if is_cuda_aware else GPU_BENCH
    for ranks in GPU_BENCH_RANKS:
        yield ranks, ("benchmarks/gpu_bandwidth.py",), {}
        for arrays in ((), ("--empty",)):
            yield ranks, (*bench, "all_reduce", *ALL_SIZES, *arrays), {}
            for collective in OTHER_COLLECTIVES:
                yield ranks, (*bench, collective, *FEW_SIZES, *arrays), {}
    for route in ("true", "false") if is_cuda_aware else ("false",):
        settings = {"HPCCOLL_SHARED_MEMORY": "false", "HPCCOLL_CUDA_AWARE": route}
        yield min(GPU_BENCH_RANKS), (*bench, "all_reduce", *FEW_SIZES), settings


def verdict(failed):
    return f"FAILED on: {', '.join(failed)}" if failed else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("suite", help="all tests but the slow ones and the GPU's")
    command.add_argument("ranks", type=int, nargs="*", help="group sizes for tests/mpi")
    command.add_argument("--no-unit", action="store_true", help="leave out tests/unit")
    command.add_argument("--full", action="store_true", help="every case on every group size")
    command.set_defaults(
        run=lambda options: suite(options.ranks, not options.no_unit, options.full)
    )

    command = commands.add_parser("slow", help="the slow tests")
    command.set_defaults(run=lambda _: slow_suite())

    command = commands.add_parser("gpu", help="the tests and benchmarks that need a GPU")
    command.set_defaults(run=lambda _: gpu_suite())

    for name, run, summary in [
        ("mpi", on_ranks, "pytest with these arguments, on every rank"),
        ("launch", python_job, "python with these arguments, on every rank"),
    ]:
        command = commands.add_parser(name, help=summary)
        command.add_argument("ranks", type=int)
        command.add_argument("arguments", nargs=argparse.REMAINDER)
        command.set_defaults(run=lambda options, run=run: run(options.ranks, *options.arguments))

    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended too
    try:
        return options.run(options)
    except launch.JobError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
