import signal
from pathlib import Path

import pytest

import hpccoll

pytest.register_assert_rewrite("support")

RUN_ON_RANKS = [Path(__file__).parent / name for name in ("mpi", "device")]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="with --with-mpi, use a real GPU")
    parser.addoption(
        "--one-in", type=int, default=1, help="with --with-mpi, sample each test's parameter sets"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("--with-mpi", default=False):
        if config.getoption("--gpu"):
            hpccoll.init(device="cuda")  # a CUDA-aware MPI wants the context before it starts
        config.pluginmanager.import_plugin("support.every_rank")
    else:
        # A test that is interrupted ends the job it has launched; one that is killed cannot.
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """Importing these tests starts MPI, which a process that launches jobs must not do."""
    if collection_path in RUN_ON_RANKS and not config.getoption("--with-mpi", default=False):
        return True
    return None
