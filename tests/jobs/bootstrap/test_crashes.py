"""An uncaught exception ends the job, once its rank has cleaned up. A handled one ends nothing."""

import bz2
import gzip
import importlib.util
import lzma
import shelve
import tarfile
import zipfile

import pytest

from support.programs import run_program

pytestmark = pytest.mark.waits

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


CRASH = """
import bz2, io, lzma, shelve, tarfile, zipfile

def main():
    local = open("local", "w")
    local.write("results")
    raise RuntimeError("planted")

if rank == 1:
    files = [open("global", "w"), gzip.open("gz", "wt")]
    files += [bz2.open("bz", "wt"), lzma.open("xz", "wt")]
    for file in files:
        file.write("results")
    zipped, tarred = zipfile.ZipFile("zip", "w"), tarfile.open("tar", "w:gz")
    shelf = shelve.open("db")
    zipped.writestr("results", "")
    tarred.addfile(tarfile.TarInfo("results"))
    shelf["key"] = "results"
    atexit.register(lambda: files[0].write(" and more"))
    main()
comm.recv(source=1)
"""
THREAD = "threading.Thread(target=lambda: threading.Event().wait()).start()"
EXECUTOR = """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor()
pool.submit(threading.Event().wait)
"""
OWN_HOOK = "sys.excepthook = lambda *error: sys.__excepthook__(*error)"
TORCH = """
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
"""
IMPATIENT = """
from hpccoll.bootstrap.ending import job_end
job_end.THREAD_SECONDS = job_end.COLLECTIVE_SECONDS = 0.2
job_end.STALL_SECONDS = 2.5
"""


def assert_crashed(job):
    assert job.status != 0, job
    assert job.stderr.count("RuntimeError: planted") == 1, job
    assert "hpccoll: rank 1 failed on" in job.stderr, job


@pytest.mark.parametrize(
    ("way", "before", "after"),
    [
        pytest.param("init", "", THREAD, id="init, thread"),
        pytest.param("run", "", EXECUTOR, id="run, executor"),
        *(
            pytest.param(way, before, after, id=f"{way}, {name}", marks=[pytest.mark.slow, *marks])
            for way, name, before, after, marks in [
                ("init", "alone", "", "", []),
                ("run", "alone", "", "", []),
                ("init under mpi4py", "thread", "", THREAD, []),
                ("init", "executor", "", EXECUTOR, []),
                ("init", "own hook", "", f"{OWN_HOOK}\n{THREAD}", []),
                ("init", "finalize", "", "import mpi4py; atexit.register(mpi4py.MPI.Finalize)", []),
                ("init", "torch first", TORCH, "", [needs_torch]),
                ("init", "torch second", "", TORCH, [needs_torch]),
                ("run", "torch", "", TORCH, [needs_torch]),
            ]
        ),
    ],
)
def test_a_crash_ends_the_job_with_its_files_whole(tmp_path, way, before, after):
    job = run_program(tmp_path, way, 2, f"{after}\n{IMPATIENT}\n{CRASH}", before=before)
    assert_crashed(job)
    assert "Exception ignored" not in job.stderr, job
    assert "stuck" not in job.stderr, job
    assert (tmp_path / "global").read_text() == "results and more"
    assert (tmp_path / "local").read_text() == "results"
    for name, module in {"gz": gzip, "bz": bz2, "xz": lzma}.items():
        assert module.decompress((tmp_path / name).read_bytes()) == b"results"
    with zipfile.ZipFile(tmp_path / "zip") as zipped, tarfile.open(tmp_path / "tar") as tarred:
        assert zipped.namelist() == tarred.getnames() == ["results"]
    with shelve.open(str(tmp_path / "db")) as shelf:
        assert shelf["key"] == "results"


@pytest.mark.parametrize(
    ("way", "blocked", "later_handlers_run"),
    [
        ("init", "comm.Barrier", False),
        slow("init", "wait_for_all", True),
        slow("run", "wait_for_all", True),
        slow("run", "comm.alltoall, [0, 0]", False),
    ],
)
def test_a_handler_that_blocks_does_not_keep_the_job_alive(
    tmp_path, way, blocked, later_handlers_run
):
    body = f"""
if rank == 1:
    log = gzip.open("log", "wt")
    log.write("results")
    atexit.register(Path("later").touch)
    atexit.register({blocked})
    raise RuntimeError("planted")
comm.recv(source=1)
"""
    job = run_program(tmp_path, way, 2, IMPATIENT + body)
    assert_crashed(job)
    assert gzip.decompress((tmp_path / "log").read_bytes()) == b"results"
    assert (tmp_path / "later").exists() == later_handlers_run


def test_handlers_that_keep_writing_finish_on_every_rank_that_crashed(tmp_path):
    body = """
def save():
    with open(f"checkpoint{rank}", "wb", buffering=0) as file:
        for _ in range(7):
            time.sleep(rank / 2)
            file.write(b"x")

if rank < 2:
    atexit.register(save)
    raise RuntimeError("planted")
time.sleep(1000)
"""
    job = run_program(tmp_path, "init", 3, IMPATIENT + body)
    assert job.status != 0, job
    assert job.stderr.count("RuntimeError: planted") == 2, job
    assert [path.read_bytes() for path in tmp_path.glob("checkpoint*")] == [b"x" * 7] * 2


def test_a_thread_that_keeps_writing_finishes(tmp_path):
    body = """
job_end.THREAD_SECONDS, job_end.STALL_SECONDS = 1, 1.5

def save():
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in range(16):
            time.sleep(0.2)
            file.write(b"x")

if rank == 1:
    threading.Thread(target=save).start()
    atexit.register(Path("handled").touch)
    raise RuntimeError("planted")
wait_for_all()
"""
    job = run_program(tmp_path, "init", 2, IMPATIENT + body)
    assert_crashed(job)
    assert (tmp_path / "checkpoint").read_bytes() == b"x" * 16
    assert (tmp_path / "handled").exists()
    assert "stops waiting" not in job.stderr, job


@pytest.mark.parametrize(
    ("step", "timeout"),
    [
        ("pass", 1000),
        ("print('alive', file=appended, flush=True)", 1000),
        slow("print('alive', flush=True)", 1000),
        slow("print('alive', file=written, flush=True)", 4),
    ],
)
def test_a_thread_that_never_ends_is_cut_and_named(tmp_path, step, timeout):
    body = f"""
def log():
    with open("appended", "a") as appended, open("written", "w") as written:
        while True:
            time.sleep(0.05)
            {step}

if rank == 1:
    threading.Thread(target=log, name="logger").start()
    atexit.register(Path("handled").touch)
    raise RuntimeError("planted")
time.sleep(1000)
"""
    job = run_program(tmp_path, "init", 2, IMPATIENT + body, env={"HPCCOLL_TIMEOUT": str(timeout)})
    assert_crashed(job)
    assert job.stderr.count("rank 1 stops waiting for its thread 'logger'") == 1, job
    assert (tmp_path / "handled").exists()


@pytest.mark.parametrize("way", ["init", slow("run")])
def test_a_handled_exception_ends_nothing(tmp_path, way):
    body = """
        import code
        if rank == 1:
            code.InteractiveInterpreter().runsource("1 / 0")
            try:
                {}[0]
            except KeyError:
                sys.excepthook(*sys.exc_info())
        wait_for_all()
        if rank == 0:
            time.sleep(2)
            print("finished")
    """
    job = run_program(tmp_path, way, 2, body)
    assert (job.status, job.stdout) == (0, "finished\n"), job
    assert "ZeroDivisionError" in job.stderr, job
    assert "KeyError" in job.stderr, job
    assert "hpccoll: " not in job.stderr, job
