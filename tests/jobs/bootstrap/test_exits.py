"""A rank that exits on purpose leaves the others time to finish."""

import bz2
import gzip
import re
import shelve
import textwrap

import pytest

from support.programs import run_program

pytestmark = pytest.mark.waits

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

        def sleeps_for_a_second():
            before = cpu_seconds(leaver)
            time.sleep(1)
            return cpu_seconds(leaver) - before < 0.25

        # It may first have more finalizers to run.
        print("asleep", any(sleeps_for_a_second() for _ in range(5)), flush=True)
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


UNWRITTEN = """
import shelve
import numpy as np

FOOTER = ["footer"]

class Log:
    def __init__(self, name):
        self.file = gzip.open(name, "wt")

    def on_signal(self, *_):
        pass

    def __del__(self):
        self.file.writelines(FOOTER)

def rows():
    with open("generator", "w") as file:
        try:
            yield
        finally:
            file.writelines(FOOTER)

def beat():
    while FOOTER:
        time.sleep(0.001)

if rank == 0:
    shelf = shelve.open("db", writeback=True)
    shelf["loss"] = []
    shelf["loss"].append(np.float64(0.5))
    generator = rows()
    next(generator)
    log = Log("global.gz")
    signal.signal(signal.SIGUSR1, Log("handler.gz").on_signal)
    threading.Thread(target=beat, daemon=True).start()
"""


@pytest.mark.parametrize(
    ("way", "leaver", "peer"),
    [
        ("init", "sys.exit()", "1 / 0"),
        ("run", "sys.exit(2)", "comm.Abort(1)"),
        ("init", "1 / 0", "time.sleep(60)"),
        slow("init", "wait_for_all()", "world.close()"),
        slow("library", "sys.exit()", "os.kill(os.getpid(), signal.SIGKILL)"),
    ],
)
def test_what_finalizers_write_survives_the_end_of_the_job(tmp_path, way, leaver, peer):
    body = f"""
def main():
    local = Log("local.gz")
    {leaver}

if rank == 0:
    main()
time.sleep({BRIEFLY})
{peer}
"""
    job = run_program(tmp_path, way, 2, UNWRITTEN + body)
    assert job.status != 0, job
    assert "Exception ignored" not in job.stderr, job
    with shelve.open(str(tmp_path / "db")) as shelf:
        assert shelf["loss"] == [0.5]
    assert (tmp_path / "generator").read_text() == "footer"
    for name in "global.gz", "handler.gz", "local.gz":
        assert gzip.decompress((tmp_path / name).read_bytes()) == b"footer", name


def test_the_leaver_frees_objects_that_have_no_finalizer(tmp_path):
    body = f"""
        import fcntl, mmap
        if rank == 0:
            with open("locked", "w+b") as file:
                file.truncate(1)
                fcntl.flock(file, fcntl.LOCK_EX)
                mapping = mmap.mmap(file.fileno(), 1)  # holds the lock until it is freed
        wait_for_all()
        if rank == 1:
            signal.alarm({LONG})
            with open("locked") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
            signal.alarm(0)
    """
    assert run_program(tmp_path, "init", 2, body) == (0, "", "")


def test_a_finalizer_may_finalize_mpi(tmp_path):
    body = """
        from mpi4py import MPI

        class Session:
            def __del__(self, finalize=MPI.Finalize):
                finalize()

        session = Session()
        if rank == 1:
            checkpoint()
    """
    job = run_program(tmp_path, "init", 2, body, before=checkpoint(1))
    assert job == (0, "", "")
    assert_saved(tmp_path, job)


@pytest.mark.parametrize(
    ("own_status", "reaction", "status"),
    [
        (143, "raise TimeoutError", 143),
        (143, "sys.exit(143)", 143),
        slow(0, "sys.exit(3)", 3),
        slow(0, "raise KeyboardInterrupt", 0),
        slow(0, "signal.signal(signal.SIGALRM, lambda *_: 1 / 0)", 0),
    ],
)
def test_a_signal_to_a_rank_that_has_left_does_not_end_its_wait(
    tmp_path, own_status, reaction, status
):
    body = f"""
        def react(*_):
            {reaction}

        if rank == 0:
            signal.signal(signal.SIGALRM, react)
            signal.setitimer(signal.ITIMER_REAL, 0.5, 0.02)
            sys.exit({own_status})
        checkpoint()
    """
    job = run_program(tmp_path, "init", 2, body, before=checkpoint(BRIEFLY))
    assert job.status == status, job
    assert ("Traceback" in job.stderr) == ("sys.exit" not in reaction), job
    assert_saved(tmp_path, job)


def test_ctrl_c_to_a_rank_that_has_left_ends_the_job(tmp_path):
    body = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        leaver = comm.bcast(os.getpid())
        if rank == 1:
            time.sleep(1)
            os.kill(leaver, signal.SIGINT)
            time.sleep(1000)
    """
    job = run_program(tmp_path, "init", 2, body)
    assert job.status != 0, job
    assert "with KeyboardInterrupt, so the job is ending" in job.stderr, job


def test_init_leaves_the_interpreter_alone(tmp_path):
    before = "code, exit_owner = vars(SystemExit)['code'], sys.exit.__self__"
    body = "assert vars(SystemExit)['code'] is code and sys.exit.__self__ is exit_owner"
    job = run_program(tmp_path, "init", 2, body, before=before)
    assert (job.status, job.stdout, job.stderr) == (0, "", ""), job
