"""`hpccoll ... | head` ends without a word."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import launch

SAMPLE = launch.TESTS / "data" / "trace-format-1"


def run_with_no_reader(*arguments, unbuffered=""):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        job = subprocess.run(
            [sys.executable, "-m", "hpccoll", *arguments],
            stdout=output,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            timeout=launch.DEFAULT_SECONDS,
            check=False,
        )
    assert (job.returncode, job.stderr) == (128 + signal.SIGPIPE, b"")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_trace_still_writes_its_timeline(tmp_path, unbuffered):
    sample = shutil.copytree(SAMPLE, tmp_path / "sample")
    run_with_no_reader("trace", sample, unbuffered=unbuffered)
    assert (sample / "timeline.json").exists()


def test_help():
    run_with_no_reader("trace", "--help")


def test_a_programs_own_broken_pipe_keeps_its_traceback(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("raise BrokenPipeError('of a socket')")
    job = launch.run([sys.executable, "-m", "hpccoll", "run", program])
    assert job.status == 1, job
    assert "BrokenPipeError: of a socket" in job.stderr, job
