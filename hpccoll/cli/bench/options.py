"""The benchmark's command line. It is checked in full before MPI starts."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hpccoll
from hpccoll.arrays import dtypes
from hpccoll.cli.bench import plot
from hpccoll.cli.bench.collectives import BENCHMARKS
from hpccoll.config.units import parse_size
from hpccoll.group.world import DEVICES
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
    add("collective", nargs="?", default="all_reduce", choices=BENCHMARKS)
    add("-b", "--minbytes", type=_size, default="8", help="smallest size (default: 8)")
    add("-e", "--maxbytes", type=_size, default="64M", help="largest size (default: 64M)")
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

    try:
        world = hpccoll.init(device=options.device)
    except hpccoll.HpccollError as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")

    from hpccoll.cli.bench.run import run  # imports MPI, which must come after the GPU is picked

    return run(world, options)


def _check(options: argparse.Namespace) -> None:
    dtype = dtypes.named(options.datatype)
    if options.minbytes > options.maxbytes:
        raise ValueError(f"-b is {options.minbytes} bytes, more than -e, {options.maxbytes}")
    if options.empty and options.device != "cpu":
        raise ValueError("--empty gives host arrays, so it cannot go with --device cuda")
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


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in plot.SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(plot.SUFFIXES)}")
    return path


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def _alias(aliases: dict[str, str]) -> Callable[[str], str]:
    return lambda text: aliases.get(text.lower(), text.lower())
