"""A pytest plugin for runs on many ranks: rank 0 shows progress, and any failure ends the job."""

import math
import os
import random
import sys
import time
from collections import defaultdict

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import pytest
import pytest_mpi
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
# Ranks take turns, so a failure that all of them have is shown once.
TURN_SECONDS = 0.3


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    del pytest_mpi.MPIPlugin.pytest_terminal_summary  # a page about MPI, after every run
    if WORLD.rank != 0:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def pytest_collection_modifyitems(config, items):
    """Keep at least one case of every test. Each group size and each MPI draws its own sample."""
    cases = defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    draw = random.Random(f"{WORLD.size} {MPI.get_vendor()[0]}")
    one_in = config.getoption("--one-in")
    kept = {
        item for each in cases.values() for item in draw.sample(each, math.ceil(len(each) / one_in))
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_runtest_logreport(report):
    if report.failed:
        _end_job(report)


def pytest_collectreport(report):
    if report.failed:
        _end_job(report)


def _end_job(report):
    """The other ranks would otherwise wait for this one in their next collective."""
    time.sleep(WORLD.rank * TURN_SECONDS)
    heading = f"FAILED on rank {WORLD.rank} of {WORLD.size}: {report.nodeid}"
    sys.stderr.write(f"\n{report.longreprtext}\n{report.capstderr}\n{heading}\n")
    sys.stderr.flush()
    time.sleep(TURN_SECONDS / 2)  # an abort can overtake the output
    WORLD.Abort(1)
