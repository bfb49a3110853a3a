"""A rank that exits on purpose leaves the others time to finish."""

import bz2
import gzip
import re
import textwrap

import pytest

from support.programs import run_program

# Longer than the last words of a rank that aborts, or than any limit on an exit.
BRIEFLY, LONG = 2, 13


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def checkpoint(seconds):
    return f"""
def checkpoint():
    with open("checkpoint", "w", buffering=1) as file:
        print("begun", file=file)
        time.sleep({seconds})
        print("whole", file=file)
"""


def assert_saved(folder, job):
    assert (folder / "checkpoint").read_text().split() == ["begun", "whole"], job


@pytest.mark.parametrize(
    ("way", "seconds"),
    [("init", BRIEFLY), ("run", BRIEFLY), slow("init under mpi4py", BRIEFLY), slow("init", LONG)],
)
def test_the_status_is_the_leavers_and_the_others_finish(tmp_path, way, seconds):
    body = """
        if rank == 0:
            sys.exit(143)
        if rank == 2:
            checkpoint()
    """
    job = run_program(tmp_path, way, 3, body, before=checkpoint(seconds))
    assert job.status == 143, job
    assert_saved(tmp_path, job)


# What ranks 0 and 1 do. Rank 0 leaves, and rank 1 dies of waiting for it.
DEPARTURES = {
    "collective": ("sys.exit(3)", "wait_for_all()"),
    "status 0": ("sys.exit()", "wait_for_all()"),
    "recv": ("raise SystemExit(3)", "world.recv(None, 0)"),
    "new group": ("sys.exit(3)", "hpccoll.ProcessGroup(comm)"),
    "with": ("with world: sys.exit(3)", "wait_for_all()"),
    "close": ("try: sys.exit(3)\nfinally: world.close()", "wait_for_all()"),
    "wrapped": ("sys.exit(3)", "try: wait_for_all()\nexcept Exception: raise KeyError"),
    "unreceived": ("world.send(bytearray(2**24), 1, async_op=True); sys.exit(3)", "wait_for_all()"),
    "signal": (
        "signal.signal(signal.SIGALRM, lambda *_: sys.exit(3))\n"
        "signal.setitimer(signal.ITIMER_REAL, 0.2)\nworld.recv(None, 1)",
        "world.recv(None, 0)",
    ),
}


@pytest.mark.parametrize(
    ("way", "how", "seconds"),
    [
        ("init", "collective", BRIEFLY),
        ("run", "collective", BRIEFLY),
        *(slow("init", how, BRIEFLY) for how in DEPARTURES if how != "collective"),
        *(slow(way, "collective", LONG) for way in ("init", "run", "library")),
    ],
)
def test_a_peer_that_dies_of_it_does_not_cut_a_third_rank_short(tmp_path, way, how, seconds):
    steps = enumerate([*DEPARTURES[how], "checkpoint()"])
    body = "".join(f"if rank == {rank}:\n{textwrap.indent(step, '  ')}\n" for rank, step in steps)
    job = run_program(tmp_path, way, 3, body, before=checkpoint(seconds))
    assert job.status != 0, job
    assert re.search(r"errors\.(Mismatch|GroupBroken)Error", job.stderr), job
    assert_saved(tmp_path, job)


@pytest.mark.slow
def test_ranks_that_exit_with_sends_to_each_other_do_not_wait_for_ever(tmp_path):
    body = """
        world.send(bytearray(2**24), (rank + 1) % 3, async_op=True)
        sys.exit(143)
    """
    job = run_program(tmp_path, "init", 3, body)
    assert job.status != 0, job
    assert "has exited with send(tag=0) unfinished" in job.stderr, job


@pytest.mark.slow
def test_a_send_is_kept_for_a_peer_that_waits_for_a_slow_rank(tmp_path):
    body = """
        if rank == 0:
            world.send(bytearray(2**24), 1, async_op=True)
        elif rank == 1:
            world.recv(None, 2)
            assert len(world.recv(None, 0)) == 2**24
        else:
            time.sleep(7)
            world.send(bytearray(1), 1)
    """
    assert run_program(tmp_path, "init", 3, body) == (0, "", "")


def test_a_chain_of_dying_peers_does_not_cut_the_last_rank_short(tmp_path):
    body = """
        first, second = world.split(rank // 2), world.split((rank + 1) // 2)
        if rank == 0:
            sys.exit(3)
        [first.barrier, second.barrier, checkpoint][rank - 1]()
    """
    job = run_program(tmp_path, "init", 4, body, before=checkpoint(BRIEFLY + 1))
    assert job.status != 0, job
    assert job.stderr.count("errors.MismatchError") == 2, job
    assert_saved(tmp_path, job)


@pytest.mark.slow
def test_a_peer_that_has_run_far_ahead_fails_too(tmp_path):
    body = """
        if rank == 1:
            time.sleep(0.1)
            for _ in range(100):
                world.broadcast(1, root=1)
            wait_for_all()
    """
    env = {"HPCCOLL_SHARED_MEMORY": "0", "HPCCOLL_TIMEOUT": "20"}
    job = run_program(tmp_path, "init", 2, body, env=env)
    assert re.search(r"errors.MismatchError: .*disagree about call 1", job.stderr), job


@pytest.mark.slow
def test_a_peer_that_dies_of_it_lets_its_own_thread_finish(tmp_path):
    body = """
        if rank == 1:
            threading.Thread(target=checkpoint).start()
            wait_for_all()
    """
    job = run_program(tmp_path, "init", 2, body, before=checkpoint(LONG))
    assert job.status != 0, job
    assert_saved(tmp_path, job)


@pytest.mark.slow
def test_a_peer_that_dies_of_it_is_not_kept_alive_by_an_idle_thread(tmp_path):
    body = """
        from hpccoll.bootstrap.ending import job_end
        job_end.THREAD_SECONDS, job_end.STALL_SECONDS = 0.2, 1
        if rank == 1:
            threading.Thread(target=threading.Event().wait).start()
            wait_for_all()
        if rank == 2:
            checkpoint()
    """
    job = run_program(tmp_path, "init", 3, body, before=checkpoint(BRIEFLY + 1))
    assert job.status == 1, job
    assert_saved(tmp_path, job)


@pytest.mark.parametrize("way", ["init", slow("run")])
def test_the_leaver_sleeps_with_its_files_complete(tmp_path, way):
    body = """
        def cpu_seconds(pid):
            ticks = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
            return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

        leaver = comm.bcast(os.getpid())
        if rank == 0:
            log, packed = open("log", "w"), gzip.open("log.gz", "wt")
            log.write("plain")
            packed.write("packed")
            sys.exit(1)
        while not os.path.exists("log.gz") or not os.path.getsize("log.gz"):
            time.sleep(0.05)
        before = cpu_seconds(leaver)
        time.sleep(1)
        print("asleep", cpu_seconds(leaver) - before < 0.25, flush=True)
        os.kill(leaver, signal.SIGKILL)
        time.sleep(60)
    """
    job = run_program(tmp_path, way, 2, body)
    assert "asleep True" in job.stdout, job
    assert (tmp_path / "log").read_text() == "plain"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"packed"


@pytest.mark.slow
def test_a_finalizer_can_still_write_after_the_wait(tmp_path):
    body = """
        import bz2

        class Log:
            def __init__(self):
                self.file = bz2.open(f"{rank}.bz2", "wt")

            def __del__(self):
                self.file.write("last words")
                self.file.close()

        log = Log()
        time.sleep(rank)
        sys.exit()
    """
    job = run_program(tmp_path, "init", 2, body)
    assert (job.status, job.stderr) == (0, ""), job
    assert bz2.decompress((tmp_path / "0.bz2").read_bytes()) == b"last words"


@pytest.mark.parametrize(
    ("way", "first"), [("init", "world.close()"), slow("init", ""), slow("run", "")]
)
def test_one_of_the_leavers_warns(tmp_path, way, first):
    body = f"""
        {first}
        if rank < 2:
            sys.exit(0)
        time.sleep(3)
    """
    env = {"HPCCOLL_WARN_AFTER": "1", "HPCCOLL_TIMEOUT": "2"}
    job = run_program(tmp_path, way, 3, body, env=env)
    assert job.status == 0, job
    assert re.findall(r"has waited .* for (.*) in its exit", job.stderr) == ["rank 2"], job


@pytest.mark.parametrize(
    ("way", "failure"),
    [
        ("run", "sys.exit(7)"),
        slow("init under mpi4py", "sys.exit(7)"),
        slow("run", "threading.Thread(target=threading.Event().wait).start(); sys.exit(7)"),
        slow("run", "with contextlib.ExitStack() as stack: stack.callback(finalize); sys.exit(7)"),
    ],
)
def test_an_exit_that_is_known_to_fail_ends_the_job_after_the_timeout(tmp_path, way, failure):
    body = f"""
        import contextlib
        from mpi4py.MPI import Finalize as finalize
        if rank == 0:
            {failure}
        elif rank == 1:
            comm.recv(source=0)
        else:
            checkpoint()
    """
    job = run_program(tmp_path, way, 3, body, before=checkpoint(1), env={"HPCCOLL_TIMEOUT": "3"})
    assert job.status == 7, job
    assert re.search(r"rank 0 .*, so the job is ending", job.stderr), job
    assert_saved(tmp_path, job)


@pytest.mark.slow
def test_a_signal_to_a_rank_that_has_left_does_not_end_its_wait(tmp_path):
    body = """
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
        leaver = comm.bcast(os.getpid())
        if rank == 1:
            time.sleep(0.5)
            os.kill(leaver, signal.SIGUSR1)
            checkpoint()
    """
    job = run_program(tmp_path, "init", 2, body, before=checkpoint(1))
    assert job.status != 0, job
    assert_saved(tmp_path, job)


def test_init_leaves_the_interpreter_alone(tmp_path):
    before = "code, exit_owner = vars(SystemExit)['code'], sys.exit.__self__"
    body = "assert vars(SystemExit)['code'] is code and sys.exit.__self__ is exit_owner"
    job = run_program(tmp_path, "init", 2, body, before=before)
    assert (job.status, job.stdout, job.stderr) == (0, "", ""), job
