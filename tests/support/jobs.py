"""Runs a test module's function on every rank of a new job.

The function starts with `hpccoll.init()`, so that a failed assertion on any rank ends the job.
"""

import functools
import inspect
from pathlib import Path

from support import launch

FINISHED = "<this rank finished>"


def run_function(ranks, function, *arguments, **options):
    """Return the `Job`. Arguments travel as their `repr`; the options are `launch.mpiexec`'s."""
    path = Path(inspect.getfile(function)).relative_to(launch.TESTS)
    module, name = ".".join(path.with_suffix("").parts), function.__name__
    program = (
        f"import inspect; from {module} import {name}; "
        f"inspect.unwrap({name})(*{arguments!r}); print({FINISHED!r}, flush=True)"
    )
    return launch.mpiexec(ranks, "-c", program, **options)


def assert_finished(job, ranks):
    assert job.stdout.count(FINISHED) == ranks, job


def assert_clean(job, ranks):
    assert_finished(job, ranks)
    assert (job.status, job.stderr) == (0, ""), job
    assert job.stdout.replace(FINISHED, "").strip() == "", job


def in_job(ranks, *, check=assert_clean, **options):
    """Make a test's body run in a job. It may take parameters, but no fixtures.

    A test that breaks a group passes `check=assert_finished`, since its job may then be ended.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**parameters):
            arguments = inspect.signature(body).bind(**parameters).args
            check(run_function(ranks, body, *arguments, **options), ranks)

        return test

    return decorate
