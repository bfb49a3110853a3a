"""Plants the faults of `support.faults` in real jobs, and judges how each one ends.

To run cases again: PYTHONPATH=tests python -m support.campaign KIND SEED...
"""

import atexit
import contextlib
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, MismatchError, ProcessGroup
from hpccoll.diagnostics.watchdog import FIRST_QUESTION_SECONDS
from support import faults, launch
from support.calls import assert_equal
from support.endings import run_to_the_end
from support.guards import assert_guards_intact
from support.jobs import assert_finished
from support.scenarios import Trial

HANG_SECONDS = 60  # a group's timeout: a fault that only this finds counts as a hang
JOB_SECONDS = 300
SLOW_SECONDS = 2 * FIRST_QUESTION_SECONDS  # long enough for peers to compare their calls
CHECKPOINT_SECONDS = 3  # longer than a rank takes to abort the job
CHILD_STATUS = 3
SIGNAL_SECONDS = 0.003  # about as long as a few steps take
SAVED = "<saved>"
WRONG_RESULT = "<wrong result>"
PLANTED = re.compile(r"<planted (.*?) (\d+)>")


class PlantedError(Exception):
    """The program's own exception."""


def run(cases):
    """Assert that every case ends as it should, and count those that ran by kind."""
    planted = Counter()
    for size in sorted({case.size for case in cases}):
        batch = [case for case in cases if case.size == size and case.kind not in faults.FATAL]
        if batch:
            planted += _run_survivable(size, batch)
    for case in cases:
        if case.kind in faults.FATAL:
            planted += _run_fatal(case)
    return planted


def _run_survivable(size, cases):
    names = [(case.kind, case.seed) for case in cases]
    try:
        job = run_to_the_end(size, _survive_all, names, timeout=JOB_SECONDS)
    except launch.JobError as error:
        under_way = cases[len(_count(str(error))) :] or cases[-1:]
        error.add_note(_how_to_repeat(under_way[0]))
        raise
    done = _count(job.stdout)
    if len(done) < len(cases):
        pytest.fail(f"{job}\n{_how_to_repeat(cases[len(done)])}", pytrace=False)
    assert_finished(job, size)
    return Counter(done)


def _run_fatal(case):
    with _naming(case):
        job = run_to_the_end(case.size, _die_of, case.kind, case.seed, timeout=JOB_SECONDS)
        assert _count(job.stdout) == [case.kind], job
        assert job.status != 0 or (case.kind == "os._exit(0)" and launch.is_hydra()), job
        assert WRONG_RESULT not in job.stdout, job
        assert "CollectiveTimeout" not in job.stderr, job
        if case.kind in faults.EXITS:
            assert job.stdout.count(SAVED) == case.size, job
        if case.kind == "uncaught exception":
            assert "PlantedError" in job.stderr, job
            assert f"rank {case.culprit}" in job.stderr, job
    return Counter(_count(job.stdout))


def _count(output):
    return [kind for kind, _seed in PLANTED.findall(output)]


def _how_to_repeat(case):
    return f"in {case}\nPYTHONPATH=tests python -m support.campaign {case.kind!r} {case.seed}"


@contextlib.contextmanager
def _naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(_how_to_repeat(case))
        raise


# The rest runs on the ranks.


def _survive_all(names):
    world = hpccoll.init(CollectiveConfig(timeout=2 * HANG_SECONDS))
    for kind, seed in names:
        case = faults.draw(kind, seed)
        with _naming(case):
            with _config_for(case) as config:
                group = ProcessGroup(world.comm, config)
            outcome = None
            try:
                with group:
                    _Player(case, group).play()
            except (MismatchError, GroupBrokenError, PlantedError) as error:
                outcome = error
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            signal.setitimer(signal.ITIMER_REAL, 0)
            _judge(case, world.all_gather_object(outcome))
        world.barrier()  # every rank's verdict is in
        if world.rank == 0:
            _say(f"<planted {kind} {seed}>")


def _judge(case, outcomes):
    if case.kind in faults.HARMLESS:
        assert outcomes == [None] * case.size, f"it was taken for a fault: {outcomes}"
        return
    assert None not in outcomes, f"a rank closed the group without an error: {outcomes}"
    if case.kind == "handler raises":  # a call that it strikes breaks the group, with no mismatch
        assert isinstance(outcomes[case.culprit], PlantedError), f"it was lost: {outcomes}"
        return
    messages = [str(error) for error in outcomes if isinstance(error, MismatchError)]
    assert messages, f"no rank raised MismatchError: {outcomes}"
    for message in messages:
        assert re.search(rf"ranks? (\d+ and )?{case.culprit}\b", message), message
        assert re.search(r"call \d+", message), message


def _die_of(kind, seed):
    case = faults.draw(kind, seed)
    with _config_for(case) as config:
        world = hpccoll.init(config)
    if case.kind in faults.EXITS:
        # One rank is slow to save, while the rest die of the exit around it.
        is_slow = world.rank == (case.culprit + 1) % case.size
        atexit.register(_save, CHECKPOINT_SECONDS * is_slow)
    _Player(case, world).play()
    world.close()


def _save(seconds):
    time.sleep(seconds)
    _say(SAVED)


@contextlib.contextmanager
def _config_for(case):
    settings = {"timeout": HANG_SECONDS, "shared_memory": case.links != "mpi"}
    if case.links != "mixed":
        yield CollectiveConfig(**settings)
    elif case.size % 2 == 0:
        yield CollectiveConfig(num_nodes=2, **settings)
    else:
        # Declared nodes must be equal, so an odd group is told that it is on two real ones.
        with mock.patch("hpccoll.bootstrap.setup._first_rank_on_node", lambda comm: comm.rank % 2):
            yield CollectiveConfig(**settings)


def _say(line):
    sys.stdout.write(f"{line}\n")  # one write, which stays in one piece
    sys.stdout.flush()


def _fork(group, ending, status):
    """The child unwinds through the case's `with` blocks, and shuts its interpreter down."""
    path = Path(tempfile.mkdtemp(), "log")
    if (child := os.fork()) == 0:
        sys.stderr = path.open("w")  # which it never closes
        sys.stderr.write(SAVED)
        _expect_refusal(group)
        raise ending
    try:
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, path.read_text()
        assert path.read_text().startswith(SAVED)
    finally:
        shutil.rmtree(path.parent)


def _start_process(group):
    child = multiprocessing.get_context("fork").Process(target=_expect_refusal, args=[group])
    child.start()
    child.join()
    assert child.exitcode == 0


def _expect_refusal(group):
    with pytest.raises(GroupBrokenError, match="forked"):
        group.barrier()


def _keep_signalling(_group):
    """Until the case ends, a handler makes calls on another group."""
    alone = ProcessGroup(MPI.COMM_SELF)

    def handler(*_):
        assert alone.all_gather_object("state") == ["state"]
        assert alone.all_reduce(np.ones(4)[::2], async_op=True).wait().tolist() == [1, 1]
        signal.setitimer(signal.ITIMER_REAL, SIGNAL_SECONDS / 10)

    _signal_soon(handler, SIGNAL_SECONDS / 10)


def _signal_soon(handler, seconds):
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)


# What each of `faults.HARMLESS` does, given the group. Earlier calls may still be unfinished.
INTERLUDES = {
    "slow rank": lambda _group: time.sleep(SLOW_SECONDS),
    "forked child exits": lambda group: _fork(group, SystemExit(CHILD_STATUS), CHILD_STATUS),
    "forked child raises": lambda group: _fork(group, LookupError("in the child"), 1),
    "multiprocessing child": _start_process,
    "handlers make calls": _keep_signalling,
}


class _Player:
    """One rank's run through a case."""

    def __init__(self, case, group):
        self._case, self._group = case, group
        self._dice = random.Random(f"{case.kind} {case.seed} on rank {group.rank}")
        self._trials = {}
        self._unfinished = {}

    def play(self):
        case, steps = self._case, self._case.steps_of(self._group.rank)
        is_culprit = self._group.rank == case.culprit
        try:
            if is_culprit and case.kind in faults.SIGNALLED:
                _signal_soon(lambda *_: self._leave(), self._dice.uniform(1e-5, SIGNAL_SECONDS))
            for position, step in enumerate(steps):
                if is_culprit and case.kind in faults.HARMLESS and position == case.place:
                    INTERLUDES[case.kind](self._group)
                self._start(position, step)
                while self._unfinished and self._dice.random() < 0.3:
                    self._finish_any()
            if is_culprit and case.kind in faults.SIGNALLED:
                time.sleep(HANG_SECONDS)
            elif is_culprit and case.kind in faults.LEAVING:
                self._leave()
            while self._unfinished:
                self._finish_any()
        except (MismatchError, GroupBrokenError):
            # Work that had finished may still be collected, and must then be right.
            while self._unfinished:
                with contextlib.suppress(MismatchError, GroupBrokenError):
                    self._finish_any()
            raise
        finally:
            for trial in self._trials.values():
                with self._checking():
                    assert_guards_intact(trial.x, trial.out)

    def _start(self, position, step):
        trial = self._trials[position] = Trial(self._group, step.scenario, step.seed)
        keywords = {"reproducible": True} if step.reproducible else {}
        if step.is_refused:
            with pytest.raises(ValueError, match="no such algorithm"):
                trial.call(algorithm="no such algorithm")
        elif self._dice.random() < self._case.async_share:
            self._unfinished[position] = trial.call(async_op=True, **keywords)
        else:
            self._check(position, trial.call(**keywords))

    def _finish_any(self):
        position = self._dice.choice(sorted(self._unfinished))
        self._check(position, self._unfinished.pop(position).wait())

    def _check(self, position, result):
        with self._checking(position):
            expected = self._case.right_result(self._group.rank, position)
            assert (result is None) == (expected is None)
            if expected is not None:
                assert_equal(np.asarray(result), expected)

    @contextlib.contextmanager
    def _checking(self, position=None):
        """In a job that is bound to fail, the exit status cannot show a wrong result."""
        try:
            yield
        except AssertionError as error:
            _say(WRONG_RESULT)
            if position is not None:
                error.add_note(f"at step {position}: {self._trials[position].scenario}")
            raise

    def _leave(self):
        kind = self._case.kind
        if kind in faults.FATAL:
            _say(f"<planted {kind} {self._case.seed}>")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "os._exit(0)":
            os._exit(0)
        elif kind in faults.EXITS:
            sys.exit(faults.EXITS[kind])
        raise PlantedError


if __name__ == "__main__":
    print(run([faults.draw(sys.argv[1], int(seed)) for seed in sys.argv[2:]]))
