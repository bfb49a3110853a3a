"""Remakes every published figure, one job at a time, and prints them as Markdown.

python benchmarks/all.py

It wants an idle machine, and an environment for each MPI: `make venv MPI=openmpi`, and for MPICH
`make venv MPI=mpich EXTRAS=plot,torch`. The plot needs matplotlib in the Python that runs this.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from catalogue import CASES, CASES_ON_SHARED_CORES, FIGURES, MPIS, Figure
from publishing import printed_tables, sample_tables
from speedups import read_samples

BENCHMARKS = Path(__file__).resolve().parent
ROOT = BENCHMARKS.parent
sys.path.insert(0, str(ROOT / "tests"))
from support import launch  # noqa: E402

CORES = sorted(os.sched_getaffinity(0))
# Otherwise a launcher moves ranks to cores outside those that the job was given.
NO_BINDING = {"I_MPI_PIN": "off", "PRTE_MCA_hwloc_default_binding_policy": "none"}


def reason_to_skip(figure: Figure) -> str | None:
    if figure.needs_gpu and not shutil.which("nvidia-smi"):
        return "it needs a GPU"
    if (figure.cores or 0) > len(CORES):
        return f"it needs {figure.cores} cores"
    return None


def raw_file(options: argparse.Namespace, name: str, mpi: str, suffix: str) -> Path:
    return options.results / f"{name}-{mpi}{suffix}"


def run_job(name: str, mpi: str, options: argparse.Namespace) -> str | None:
    """Keep the job's output, and say what went wrong, if anything did."""
    figure = FIGURES[name]
    output, log, samples = (raw_file(options, name, mpi, end) for end in (".txt", ".log", ".jsonl"))
    programs = getattr(options, mpi).absolute() / "bin"
    if not (programs / "python").exists():
        return f"there is no {programs / 'python'}: run `make venv MPI={mpi}`, or give --{mpi}"
    output.unlink(missing_ok=True)
    if not options.append:
        samples.unlink(missing_ok=True)

    script, *arguments = figure.command.split()
    command = [programs / "python"]
    env = {
        "PATH": os.pathsep.join([str(programs), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
    }
    if figure.ranks:  # this launcher also makes each MPI yield when ranks outnumber cores
        command += [launch.TESTS / "run.py", "launch", figure.ranks]
    command += [BENCHMARKS / script, *arguments]
    sampling_seconds = options.seconds * (figure.sampling_share or 0)
    if figure.sampling_share:
        command += ["--seconds", sampling_seconds, "--save", samples]
    if figure.cores and figure.cores < len(CORES):
        command = ["taskset", "--cpu-list", ",".join(map(str, CORES[: figure.cores])), *command]
        env |= NO_BINDING

    try:
        job = launch.run(command, env=env, timeout=sampling_seconds + options.timeout)
    except (launch.JobError, OSError) as error:
        log.write_text(f"{error}\n")
        return f"it did not finish; see {log}"
    log.write_text(f"{job!r}\n")
    if job.status != 0:
        return f"exit status {job.status}; see {log}"
    output.write_text(job.stdout)
    return None


def kept_files(options: argparse.Namespace, name: str, suffix: str) -> dict[str, Path]:
    paths = {MPIS[mpi]: raw_file(options, name, mpi, suffix) for mpi in FIGURES[name].mpis}
    return {mpi: path for mpi, path in paths.items() if path.exists()}


def section(name: str, options: argparse.Namespace) -> str:
    figure = FIGURES[name]
    files = kept_files(options, name, ".jsonl" if figure.sampling_share else ".txt")
    if not files:
        return f"No results: {reason_to_skip(figure) or 'it failed, or was not run'}."
    if figure.sampling_share:
        shares_cores = figure.ranks > (figure.cores or figure.ranks)
        cases = CASES_ON_SHARED_CORES if shares_cores else CASES
        return sample_tables(read_samples(files.values()), cases)
    outputs = {mpi: path.read_text() for mpi, path in files.items()}
    return printed_tables(figure, outputs) if figure.targets else "\n".join(outputs.values())


def draw_plot(options: argparse.Namespace) -> str | None:
    """Say what went wrong, if anything did."""
    files = kept_files(options, "host", ".jsonl")
    if len(files) < len(MPIS):
        return "it needs the figure host on every MPI"
    try:
        from speedup_plot import draw

        draw(read_samples(files.values()), options.plot)
    except (ImportError, OSError, ValueError) as error:
        return str(error)
    return None


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for mpi, title in MPIS.items():
        default = ROOT / f".venv-{mpi}"
        add(f"--{mpi}", type=Path, default=default, metavar="ENV", help=f"the one with {title}")
    add("--only", nargs="+", choices=FIGURES, default=list(FIGURES), help="these figures")
    add("--mpis", nargs="+", choices=MPIS, default=list(MPIS), help="run only on these")
    add("--seconds", type=float, default=30, help="of sampling in host.py; others scale with it")
    add("--timeout", type=float, default=180, help="seconds for a job, besides its sampling")
    add("--append", action="store_true", help="add samples to those of earlier runs")
    add("--no-run", action="store_true", help="only print and draw the results that are kept")
    add("--results", type=Path, default=BENCHMARKS / "results", help="folder for raw output")
    add("--plot", type=Path, default=ROOT / "docs" / "speedup.svg")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the job is ended too
    options.results.mkdir(parents=True, exist_ok=True)
    failures = []
    for name in options.only:
        figure = FIGURES[name]
        can_run = not options.no_run and not reason_to_skip(figure)
        for mpi in figure.mpis:
            if can_run and mpi in options.mpis:
                start = time.monotonic()
                failure = run_job(name, mpi, options)
                outcome = f"FAILED: {failure}" if failure else "done"
                seconds = time.monotonic() - start
                print(f"{name} on {mpi}, {seconds:.0f} s: {outcome}", file=sys.stderr)
                if failure:
                    failures.append(f"{name} on {mpi}: {failure}")
        print(f"## {name}\n\n{section(name, options)}\n", flush=True)
    has_every_mpi = set(options.mpis) == set(MPIS)
    if "host" in options.only and has_every_mpi and (failure := draw_plot(options)):
        failures.append(f"the plot: {failure}")
    if failures:
        raise SystemExit("\n".join(["These failed:", *failures]))


if __name__ == "__main__":
    main()
