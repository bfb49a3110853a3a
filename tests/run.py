"""What the Makefile runs: every launch under a timeout, on whichever MPI is installed."""

import argparse
import signal
import sys

from support import launch

PYTEST = ("-m", "pytest", "-q")
SECONDS_IN_ONE_PROCESS = 1200
SECONDS_ON_RANKS = 600


def in_one_process(marks):
    print(f"== tests/unit and tests/jobs: {marks}", flush=True)
    command = [sys.executable, *PYTEST, "-m", marks, launch.TESTS / "unit", launch.TESTS / "jobs"]
    return launch.run(command, timeout=SECONDS_IN_ONE_PROCESS, capture=False).status


def on_ranks(ranks, *selection):
    print(f"== {' '.join(selection)} on {ranks} rank(s)", flush=True)
    return python_job(ranks, *PYTEST, "--with-mpi", "-pno:cacheprovider", *selection)


def python_job(ranks, *arguments):
    return launch.mpiexec(ranks, *arguments, timeout=SECONDS_ON_RANKS, capture=False).status


def suite(rank_counts):
    failed = ["one process"] if in_one_process("not slow and not gpu") else []
    failed += [f"{ranks} rank(s)" for ranks in rank_counts if on_ranks(ranks, "tests/mpi")]
    return f"FAILED on: {', '.join(failed)}" if failed else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("suite", help="all tests but the slow ones and the GPU's")
    command.add_argument("ranks", type=int, nargs="*", help="group sizes for tests/mpi")
    command.set_defaults(run=lambda options: suite(options.ranks))

    command = commands.add_parser("slow", help="the slow tests")
    command.set_defaults(run=lambda _: in_one_process("slow and not gpu"))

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
