import signal
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

MPI_TESTS = Path(__file__).parent / "mpi"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("--with-mpi", default=False):
        config.pluginmanager.import_plugin("support.every_rank")
    else:
        # A test that is interrupted ends the job it has launched; one that is killed cannot.
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """Importing these tests starts MPI, which a process that launches jobs must not do."""
    if collection_path == MPI_TESTS and not config.getoption("--with-mpi", default=False):
        return True
    return None
