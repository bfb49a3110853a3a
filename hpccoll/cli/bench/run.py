"""Runs the benchmark over its sizes."""

import argparse
import statistics
import sys
from typing import Any

import hpccoll
from hpccoll.arrays import dtypes
from hpccoll.bootstrap.launchers import library_name
from hpccoll.cli.bench import gpu, plot
from hpccoll.cli.bench.collectives import BENCHMARKS
from hpccoll.cli.bench.report import MICROSECONDS, Report, rates
from hpccoll.cli.bench.trial import Trial, Workload, slowest
from hpccoll.transport.mpi.cuda_awareness import mpi_is_cuda_aware


def run(world: hpccoll.ProcessGroup, options: argparse.Namespace) -> int:
    on_device = options.device == "cuda"
    if on_device and options.compare and not (world.config.cuda_aware or mpi_is_cuda_aware()):
        sys.exit("hpccoll bench: error: --compare on a GPU needs a CUDA-aware MPI, and this is not")
    draws = options.plot is not None and world.rank == 0
    if obstacle := world.comm.bcast(plot.obstacle(options.plot) if draws else None):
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
        plot.draw(setting, report.rows).savefig(options.plot)
    return 1 if wrong else 0


def _setting(world: hpccoll.ProcessGroup, workload: Workload) -> dict[str, Any]:
    host_arrays = "empty()" if workload.use_empty else "NumPy"
    return {
        "hpccoll": hpccoll.__version__,
        "collective": workload.collective,
        "ranks": world.size,
        "nodes": world.num_nodes,
        "mpi": library_name(),
        "links": world._state.endpoint.links.describe(workload.on_device),
        "arrays": gpu.describe_arrays(world) if workload.on_device else host_arrays,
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
