"""Interrupts a job from outside, and checks that a job leaves nothing behind."""

import contextlib
import os
import re
import signal
import time
import uuid
from pathlib import Path

from support import launch
from support.jobs import run_function

MARKER_VARIABLE = "TEST_JOB_MARKER"
POLL_SECONDS = 0.02
DYING_SECONDS = 10  # a launcher may exit before the processes that it has killed
SHARED_MEMORY = Path("/dev/shm")
# Some MPIs leave their own segments when they are killed, and hpccoll cannot help that.
MPI_SEGMENT = re.compile(r"mpich|sm_segment|vader_segment|open_mpi|ucx_shm|Intel_MPI|fi_shm")
LAUNCHER = "the launcher"


def run_to_the_end(ranks, function, *arguments, env=None, **options):
    """Like `run_function`, and assert that the job leaves no process and no shared memory."""
    marker = uuid.uuid4().hex
    before = _segments()
    env = (env or {}) | {MARKER_VARIABLE: marker}
    try:
        job = run_function(ranks, function, *arguments, env=env, **options)
        _wait_until(lambda: not marked_processes(marker), DYING_SECONDS)
    finally:
        survivors = marked_processes(marker)
        for pid in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert not survivors, f"processes outlived their job: {survivors}\n{job}"
    # A segment that goes by itself was another program's.
    new = _segments() - before
    _wait_until(lambda: not new & _segments(), DYING_SECONDS)
    left = new & _segments()
    assert not left, f"left in {SHARED_MEMORY}: {sorted(left)}\n{job}"
    return job


def marked_processes(marker):
    """Return the command line of each live process that has inherited `marker`, by its id."""
    entry, found = f"{MARKER_VARIABLE}={marker}".encode(), {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if entry in (process / "environ").read_bytes().split(b"\0"):
                found[int(process.name)] = (process / "cmdline").read_text().replace("\0", " ")
    return found


def _segments():
    return {name for name in os.listdir(SHARED_MEMORY) if not MPI_SEGMENT.match(name)}


def _wait_until(is_met, seconds):
    deadline = time.monotonic() + seconds
    while not is_met() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def report_ready(folder, rank):
    """Tell `run_and_signal` that this rank may be signalled."""
    draft = Path(folder, f"{rank}.draft")
    draft.write_text(str(os.getpid()))
    draft.rename(draft.with_suffix(".pid"))


def run_and_signal(ranks, function, folder, *arguments, target, number=signal.SIGINT, **options):
    """Signal `LAUNCHER` or a rank, once `function(folder, ...)` has reported all ranks ready.

    Return the `Job`, and the seconds from the signal until nothing was left of it.
    """
    sent_at = []

    def is_ready():
        return len(list(folder.glob("*.pid"))) == ranks

    def send(launcher):
        _wait_until(lambda: is_ready() or launcher.poll() is not None, launch.DEFAULT_SECONDS)
        if is_ready():
            pid = launcher.pid if target == LAUNCHER else (folder / f"{target}.pid").read_text()
            os.kill(int(pid), number)
            sent_at.append(time.monotonic())

    # Tests that run in the background ignore SIGINT, and the job would inherit that.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        job = run_to_the_end(ranks, function, str(folder), *arguments, meanwhile=send, **options)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sent_at, f"the job ended before it was ready\n{job}"
    return job, time.monotonic() - sent_at[0]
