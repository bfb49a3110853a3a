"""`hpccoll bench`: times and checks a collective, in the manner of nccl-tests.

The command line is checked in full before MPI starts.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hpccoll
from hpccoll.arrays import dtypes
from hpccoll.arrays.devices import DEVICES
from hpccoll.bootstrap.launchers import library_name
from hpccoll.cli import argument_type, exiting_on
from hpccoll.cli.bench.report import (
    MICROSECONDS,
    PLOT_SUFFIXES,
    Report,
    draw_plot,
    plot_obstacle,
    rates,
)
from hpccoll.cli.bench.trial import BENCHMARKS, Trial, Workload, describe_gpus, slowest
from hpccoll.config.values import parse_size
from hpccoll.schedules import registry
from hpccoll.schedules.collectives import SCAN

# The names that nccl-tests uses.
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64"}
OP_ALIASES = {"avg": "mean"}


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time and check a collective",
        description="Time and check a collective. Start it with mpiexec or srun.",
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    size = argument_type(parse_size)
    add("collective", nargs="?", default="all_reduce", choices=BENCHMARKS)
    add("-b", "--minbytes", type=size, default="8", help="smallest size (default: 8)")
    add("-e", "--maxbytes", type=size, default="64M", help="largest size (default: 64M)")
    add("-f", "--stepfactor", type=_at_least(2), default=2, help="between sizes (default: 2)")
    add("-n", "--iters", type=_at_least(1), default=20, help="samples per size (default: 20)")
    add("-w", "--warmup_iters", type=_at_least(0), default=5, help="samples not used (default: 5)")
    add(
        "-d",
        "--datatype",
        type=_alias(DTYPE_ALIASES),
        default="float32",
        choices=dtypes.REDUCIBLE.names,
    )
    add("-o", "--op", type=_alias(OP_ALIASES), default="sum", choices=dtypes.OPS)
    add("--algorithm", type=str.lower, default="auto", help="run this one (default: auto)")
    add("--device", default="cpu", choices=DEVICES, help="where the arrays are (default: cpu)")
    add("--empty", action="store_true", help="use arrays from ProcessGroup.empty()")
    add("--compare", action="store_true", help="also time the loaded MPI's own call")
    add("--json", action="store_true", help="print JSON instead of the table")
    add("--plot", type=_picture, metavar="FILE", help="also draw the results (needs matplotlib)")


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        _check(options)
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    with exiting_on(parser, hpccoll.HpccollError):
        world = hpccoll.init(device=options.device)
    return _benchmark(world, options)


def _check(options: argparse.Namespace) -> None:
    dtype = dtypes.named(options.datatype)
    if options.minbytes > options.maxbytes:
        raise ValueError(f"-b is {options.minbytes} bytes, more than -e, {options.maxbytes}")
    benchmark = BENCHMARKS[options.collective]
    if options.algorithm != "auto":
        if benchmark.collective is None:
            raise ValueError(f"{options.collective} has no choice of --algorithm")
        registry.find(benchmark.collective.name, options.algorithm)
    if not benchmark.has_op:
        return
    if benchmark.collective is SCAN and options.op == "mean":
        raise TypeError("-o mean is not defined for scan")
    if dtype not in dtypes.DTYPES_OF_OP[options.op]:
        raise TypeError(f"-o {options.op} is not defined for -d {dtype}")
    if options.compare and not _mpi_defines(options.op, dtype):
        raise ValueError(
            f"--compare needs a call that MPI has, and it has no {options.op} of {dtype}"
        )


def _mpi_defines(op: str, dtype: dtypes.DType) -> bool:
    if op in ("land", "lor"):
        return dtype in dtypes.INTEGERS
    return op != "mean" and dtype not in dtypes.HALVES and dtype.kind != "b"


@argument_type
def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"{text!r} must end in one of {', '.join(PLOT_SUFFIXES)}")
    return path


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def _alias(aliases: dict[str, str]) -> Callable[[str], str]:
    return lambda text: aliases.get(text.lower(), text.lower())


def _benchmark(world: hpccoll.ProcessGroup, options: argparse.Namespace) -> int:
    from hpccoll.transport.mpi.library import mpi_is_cuda_aware  # imports MPI

    on_device = options.device == "cuda"
    if on_device and options.compare and not (world.config.cuda_aware or mpi_is_cuda_aware()):
        sys.exit("hpccoll bench: error: --compare on a GPU needs a CUDA-aware MPI, and this is not")
    draws = options.plot is not None and world.rank == 0
    if obstacle := world.comm.bcast(plot_obstacle(options.plot) if draws else None):
        if draws:
            print(f"hpccoll bench: error: {obstacle}", file=sys.stderr)
        return 1
    algorithm = None if options.algorithm == "auto" else options.algorithm
    dtype = dtypes.named(options.datatype)
    workload = Workload(options.collective, dtype, options.op, algorithm, options.empty, on_device)
    setting = _setting(world, workload)
    report = Report(setting, options.compare, options.json, world.rank)
    for count in _counts(options, dtype.itemsize, world.size):
        report.add(_measure(world, workload, count, options, report))
    wrong = report.finish()
    if draws:
        draw_plot(setting, report.rows).savefig(options.plot)
    return 1 if wrong else 0


def _setting(world: hpccoll.ProcessGroup, workload: Workload) -> dict[str, Any]:
    ordinary = "CuPy" if workload.on_device else "NumPy"
    arrays = "empty()" if workload.use_empty else ordinary
    endpoint = world._state.endpoint
    return {
        "hpccoll": hpccoll.__version__,
        "collective": workload.collective,
        "ranks": world.size,
        "nodes": world.num_nodes,
        "mpi": library_name(),
        "links": (endpoint.gpu if workload.on_device else endpoint.links).describe(),
        "arrays": f"{arrays}, {describe_gpus(world)}" if workload.on_device else arrays,
    }


def _counts(options: argparse.Namespace, itemsize: int, size: int) -> list[int]:
    benchmark = BENCHMARKS[options.collective]
    counts = []
    nbytes = options.minbytes
    while nbytes <= options.maxbytes:
        counts.append(benchmark.usable_count(nbytes // itemsize, size))
        nbytes = max(nbytes * options.stepfactor, 1)
    return sorted(set(counts))


def _measure(
    world: hpccoll.ProcessGroup,
    workload: Workload,
    count: int,
    options: argparse.Namespace,
    report: Report,
) -> dict[str, Any]:
    trial = Trial(world, workload, count)
    contenders = [trial.ours, trial.mpi] if options.compare else [trial.ours]
    total = options.warmup_iters + options.iters
    samples = []
    for index in range(total):
        samples.append([trial.sample(contender, index) for contender in contenders])
        report.progress(trial.nbytes, index + 1, total)
    timed = slowest(world.comm, samples[options.warmup_iters :])
    seconds, *mpi_seconds = (float(statistics.median(column)) for column in timed.T)

    row = {
        "size": trial.nbytes,
        "count": trial.count,
        "type": workload.dtype.name,
        "redop": workload.op if BENCHMARKS[workload.collective].has_op else "none",
        "algorithm": trial.algorithm(),
        **rates(workload.collective, world.size, trial.nbytes, seconds),
        "wrong": trial.count_wrong(trial.ours),
    }
    for theirs in mpi_seconds:
        row |= {"mpi_time_us": theirs * MICROSECONDS, "speedup": theirs / seconds}
    return row
