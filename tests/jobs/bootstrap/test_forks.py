"""A forked child ends as it would without MPI, and neither it nor its parent harms the other."""

import importlib.util

import pytest

from support.programs import run_program

CHILDREN = """
def caught():
    try:
        sys.exit(9)
    except SystemExit:
        pass

def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(10)

def raise_exit():
    raise SystemExit(4)

def fork_again():
    if (child := os.fork()) == 0:
        sys.exit(5)
    sys.exit(1 + os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

def recover_from_recursion():
    def recurse():
        recurse()
    try:
        recurse()
    except RecursionError:
        sys.exit(7)

def stop_tracing():
    was_traced = sys.gettrace() is not None
    sys.settrace(None)
    sys.exit(0 if was_traced else 8)

ENDINGS = [
    (recover_from_recursion, 7),
    (stop_tracing, 8),
    (lambda: sys.exit(3), 3),
    (lambda: sys.exit("why"), 1),
    (sys.exit, 0),
    (raise_exit, 4),
    (lambda: 1 / 0, 1),
    (caught, 0),
    (interrupt, -signal.SIGINT),
    (fork_again, 6),
]
for index, (end, status) in enumerate(ENDINGS):
    name = f"{rank}.{index}"
    if (child := os.fork()) == 0:
        log, packed = open(name, "w"), gzip.open(f"{name}.gz", "wt")
        log.write("results")
        packed.write("results")
        atexit.register(Path(f"{name}.handled").touch)
        try:
            end()
        finally:
            caught()
        break
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, index
    assert Path(name).read_text().startswith("results"), index
    assert Path(f"{name}.handled").exists(), index
    if end is not fork_again:  # where two processes have written it
        assert gzip.open(f"{name}.gz", "rt").read() == "results", index
    assert sys.gettrace() is None
else:
    wait_for_all()
    print(f"<{comm.allreduce(1)}>")
"""
MPI_FIRST = "from mpi4py import MPI; atexit.register(MPI.Finalize)"


@pytest.mark.parametrize(
    ("way", "before"),
    [
        ("init", MPI_FIRST),
        ("run", ""),
        pytest.param("init", "", marks=pytest.mark.slow),
        pytest.param("library", "", marks=pytest.mark.slow),
    ],
)
def test_a_child_keeps_its_files_and_its_status(tmp_path, way, before):
    job = run_program(tmp_path, way, 2, CHILDREN, before=before)
    assert (job.status, job.stdout.count("<2>")) == (0, 2), job
    assert "hpccoll: " not in job.stderr, job


def test_a_child_runs_its_own_c_exit_handlers_and_not_its_parents(tmp_path):
    body = """
        import ctypes
        from hpccoll.bootstrap.ending.program_end import call_at_c_exit
        libc = ctypes.CDLL(None)

        def remove_at_exit(name):
            Path(name).touch()
            libc.strdup.restype = ctypes.c_void_p
            call_at_c_exit("unlink", libc.strdup(name.encode()))

        remove_at_exit("parent")
        if (child := os.fork()) == 0:
            remove_at_exit("child")
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        print(Path("parent").exists(), Path("child").exists())
    """
    assert run_program(tmp_path, "init", 1, body) == (0, "True False\n", "")


def test_a_child_keeps_an_array_that_its_parent_drops(tmp_path):
    body = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        dropped, arrays = context.Event(), [world.empty(2**18, "int32")]
        arrays[0][...] = 7

        def check():
            dropped.wait()
            sys.exit(3 if (arrays[0] == 7).all() else 1)

        child = context.Process(target=check)
        child.start()
        arrays.clear()
        wait_for_all()
        world.empty(2**18, "int32")[...] = 8  # which unmaps the first
        dropped.set()
        child.join()
        assert child.exitcode == 3
    """
    job = run_program(tmp_path, "init", 2, body)
    assert (job.status, job.stderr) == (0, ""), job


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_the_workers_of_a_data_loader_keep_their_data(tmp_path):
    body = """
        from torch.utils.data import DataLoader
        rows = [world.empty(64, "int64")]
        rows[0][...] = 1

        class Ones:
            def __len__(self):
                return 64

            def __getitem__(self, index):
                return int(rows[0][index])

        batches = iter(DataLoader(Ones(), num_workers=1, multiprocessing_context="fork"))
        rows.clear()
        assert world.all_reduce(sum(map(int, batches))) == 128
    """
    job = run_program(tmp_path, "init", 2, body)
    assert job.status == 0, job
