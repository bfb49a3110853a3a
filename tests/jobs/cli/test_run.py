"""`hpccoll run`, compared with `python` itself."""

import importlib.util
import pickle
import py_compile
import re
import sys
import textwrap
import zipapp

import pytest

from support import launch

RUN = ("-m", "hpccoll", "run")
EXAMPLE = launch.TESTS.parent / "examples" / "plain_mpi4py.py"
OUR_OWN_FLAGS = ["--report", "-m", "-h", "--", "--version", "--rep", "two words", ""]
SELF_PORTRAIT = """
    import atexit, multiprocessing, pickle, sys

    class Point:
        x: int = 3

    def square(point):
        return point.x**2

    def portrait():
        import __main__
        print(sys.argv, sys.path, __main__.Point is Point)
        print(type(pickle.loads(pickle.dumps(Point()))))

    if __name__ == "__main__":
        print(sorted(globals()), __file__, __package__, __spec__ and __spec__.name)
        print(type(__loader__), Point.__annotations__, "mpi4py" in sys.modules)
        if __spec__ is None and __file__.endswith(".py"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [Point()]))
        portrait()
        atexit.register(portrait)
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_program(source, name="program.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    return write_program


def report_of(job):
    """Return the count, bytes and seconds of each call, by what made it."""
    rows = re.findall(r"^  (\S+) +(\d+) +(\d+) +([\d.]+)  (.+)$", job.stderr, re.MULTILINE)
    return {(row[0], row[4]): (int(row[1]), int(row[2]), float(row[3])) for row in rows}


def python(*arguments):
    return launch.run([sys.executable, *arguments])


@pytest.mark.parametrize(
    "command", ["app/__main__.py", "link.py", "-m app", "app", "app.pyz", "compiled.pyc"]
)
def test_the_program_sees_what_it_would_under_python(write, tmp_path, command):
    script = write(SELF_PORTRAIT, "app/__main__.py")
    (tmp_path / "link.py").symlink_to(script)
    zipapp.create_archive("app")
    py_compile.compile(script, "compiled.pyc")
    expected = python(*command.split(), *OUR_OWN_FLAGS)
    assert expected.status == 0, expected
    assert python(*RUN, *command.split(), *OUR_OWN_FLAGS) == expected


@pytest.mark.parametrize(
    ("source", "command"),
    [
        ("def f(): raise KeyError(1)\nf()", "program.py"),
        ("def f(): raise KeyError(1)\nf()", "-m program"),
        ("def f(:", "program.py"),
        ("raise SystemExit(3)", "program.py"),
        ("raise SystemExit('why')", "program.py"),
        ("raise KeyboardInterrupt", "program.py"),
        ("import sys\nsys.excepthook = lambda *e: print(e[2].tb_lineno)\n1 / 0", "program.py"),
        ("", "-m no_such_module"),
    ],
)
def test_a_lone_program_fails_as_under_python(write, source, command):
    write(source)
    expected = python(*command.split())
    assert expected.status != 0
    assert python(*RUN, *command.split()) == expected


@pytest.mark.parametrize(
    ("words", "cause"), [(["absent.py"], "cannot open 'absent.py'"), (["-m"], "name a script")]
)
def test_a_bad_command_line_is_explained(words, cause):
    job = python(*RUN, *words)
    assert job.status == 2
    assert cause in job.stderr


def test_the_program_is_the_first_to_import_numpy(write):
    program = """
        import array, sys
        from mpi4py import MPI
        comm, x = MPI.COMM_WORLD.Dup(), array.array("d", [1])
        comm.Barrier()
        comm.Allreduce(MPI.IN_PLACE, x)
        comm.Bcast([x, MPI.DOUBLE])
        assert comm.allreduce(x[0]) == 2 * comm.bcast(2)
        assert "numpy" not in sys.modules
        assert all(comm.allreduce(step) == 2 * step for step in range(200))
    """
    job = launch.mpiexec(2, *RUN, "--report", write(program))
    assert job.status == 0, job
    assert ("allreduce", "hpccoll") in report_of(job), job


@pytest.mark.slow
def test_a_rank_that_cannot_import_numpy_keeps_all_with_mpi(write):
    program = """
        import sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            sys.modules["numpy"] = None
        assert all(MPI.COMM_WORLD.allreduce(step) == 2 * step for step in range(200))
    """
    job = launch.mpiexec(2, *RUN, "--report", write(program))
    assert job.status == 0, job
    assert "the engine cannot be loaded" in job.stderr, job


@pytest.mark.slow
def test_another_order_of_reduction_is_left_to_mpi4py(write):
    program = """
        import mpi4py
        mpi4py.rc.fast_reduce = False
        from mpi4py import MPI
        comm = MPI.COMM_WORLD
        for _ in range(200):  # now every rank applies its own op
            assert comm.allreduce(1, lambda *_: comm.rank) == comm.rank
    """
    job = launch.mpiexec(2, *RUN, "--report", write(program))
    assert job.status == 0, job
    assert "fast_reduce is off" in job.stderr, job


@pytest.mark.parametrize(
    "first_import",
    [
        "from mpi4py.MPI import COMM_WORLD",
        "import importlib.util; importlib.util.find_spec('mpi4py.MPI')\n"
        "COMM_WORLD = importlib.import_module('mpi4py.MPI').COMM_WORLD",
        "import hpccoll; assert hpccoll.init().all_reduce(1) == 2\n"
        "import mpi4py.MPI; COMM_WORLD = mpi4py.MPI.COMM_WORLD",
    ],
    ids=["from", "importlib", "by hpccoll"],
)
def test_any_first_import_gets_the_accelerated_world(write, first_import):
    checks = """
        import pickle
        from mpi4py import MPI
        assert COMM_WORLD is MPI.COMM_WORLD and type(COMM_WORLD) is not MPI.Intracomm
        assert pickle.loads(pickle.dumps(COMM_WORLD)) is COMM_WORLD
        assert COMM_WORLD.allreduce(1) == 2
    """
    job = launch.mpiexec(2, *RUN, write(first_import + textwrap.dedent(checks)))
    assert job == (0, "", "")


def test_the_program_starts_and_finalizes_mpi_in_its_own_way(write):
    program = """
        import mpi4py
        mpi4py.rc(initialize=False, finalize=False)
        from mpi4py.MPI import COMM_WORLD
        from mpi4py import MPI
        assert not MPI.Is_initialized()
        MPI.Init_thread(MPI.THREAD_FUNNELED)
        assert all(COMM_WORLD.allreduce(step) == 2 * step for step in range(2000))
        MPI.Finalize()
    """
    job = launch.mpiexec(2, *RUN, "--report", write(program))
    assert (job.status, job.stdout) == (0, ""), job
    assert job.stderr.count("hpccoll:") == 1, job
    assert ("allreduce", "hpccoll") in report_of(job), job


def test_the_thread_level_is_the_programs(write):
    program = """
        import mpi4py
        mpi4py.rc.threads = False
        from mpi4py import MPI
        assert MPI.Query_thread() == MPI.THREAD_SINGLE
    """
    assert python(*RUN, write(program)) == (0, "", "")


@pytest.mark.parametrize(("failure", "status"), [("1 / 0", 1), ("raise SystemExit(7)", 7)])
def test_a_failing_rank_ends_the_job(write, tmp_path, failure, status):
    program = f"""
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            log = open("log", "w")
            log.write("never closed")
            {failure}
        MPI.COMM_WORLD.recv(source=1)
    """
    job = launch.mpiexec(2, *RUN, write(program), env={"HPCCOLL_TIMEOUT": "1"})
    assert job.status == status, job
    assert re.search(r"hpccoll: rank 1 .*, so the job is ending", job.stderr), job
    assert ("ZeroDivisionError" in job.stderr) == (status == 1)
    assert (tmp_path / "log").read_text() == "never closed"


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_the_example_prints_the_same(ranks):
    assert "hpccoll" not in EXAMPLE.read_text()
    example = (EXAMPLE, "--points", "17")
    expected = launch.mpiexec(ranks, *example)
    assert "converged" in expected.stdout, expected
    job = launch.mpiexec(ranks, *RUN, "--report", *example)
    assert (job.status, job.stdout) == (0, expected.stdout), job
    for method in ("Allreduce", "allreduce", "Reduce"):
        assert (method, "hpccoll") in report_of(job), job


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_mpi4py_fft_gives_the_same_bits_and_is_soon_taken_over(ranks):
    if importlib.util.find_spec("mpi4py_fft") is None:
        pytest.skip("mpi4py-fft is not installed. pip builds it against FFTW's headers")
    example = (EXAMPLE.with_name("pencil_fft.py"), "--points", "64", "--steps", "20")
    expected = launch.mpiexec(ranks, *example)
    assert (expected.status, "digest" in expected.stdout) == (0, True), expected
    job = launch.mpiexec(ranks, *RUN, "--report", *example)
    assert (job.status, job.stdout) == (0, expected.stdout), job
    taken_over, nbytes, _ = report_of(job)["Alltoallw", "hpccoll"]
    assert taken_over >= 20
    assert nbytes == taken_over * 64**3 * 16 // ranks


def test_the_report_lists_every_call(write):
    program = """
        import time, numpy as np
        from mpi4py import MPI
        comm, x = MPI.COMM_WORLD.Create_cart([2], periods=[True]), np.zeros(10)
        peer, own_op = 1 - comm.rank, MPI.Op.Create(lambda *_: None)
        for _ in range(200):
            comm.Allreduce(MPI.IN_PLACE, x)
        comm.Allreduce(MPI.IN_PLACE, x, own_op)
        comm.Allreduce(MPI.IN_PLACE, np.zeros(1, "g"))
        comm.Reduce(x, x.copy() if comm.rank else None, own_op, root=1)
        comm.Gatherv(x[: 3 + comm.rank].copy(), [x, [3, 4]])
        time.sleep(0.3 * comm.rank)
        requests = [comm.Irecv([x, 4, MPI.DOUBLE], peer), comm.Isend(np.ones(4), dest=peer)]
        assert all(isinstance(request, MPI.Request) for request in requests)
        MPI.Request.Waitall(requests)
        assert x[0] == 1 and requests[0] == MPI.REQUEST_NULL
        comm.Iallreduce(MPI.IN_PLACE, x).Wait()
        persistent = comm.Send_init(x, MPI.PROC_NULL)
        assert isinstance(persistent, MPI.Request) and not isinstance(requests[0], MPI.Prequest)
        persistent.Start()
        persistent.Wait()
        comm.send(bytes(1000), peer)
        assert comm.irecv(source=peer).wait() == bytes(1000)
        comm.Neighbor_alltoall(x, x.copy())
        window = MPI.Win.Allocate(80, comm=comm)
        window.Fence()
        window.Put(x, peer)
        window.Fence()
        window.Free()
    """
    job = launch.mpiexec(2, *RUN, "--report", write(program))
    assert job.status == 0, job
    report, never = report_of(job), "MPI: never taken over"
    pickled = len(pickle.dumps(bytes(1000), pickle.HIGHEST_PROTOCOL))
    assert {key: row[:2] for key, row in report.items()} == {
        ("Allreduce", "MPI: not yet used enough to repay the set-up"): (128, 128 * 80),
        ("Allreduce", "hpccoll"): (72, 72 * 80),
        ("Allreduce", "MPI: an op of the program's is not supported"): (1, 80),
        ("Allreduce", "MPI: MPI_SUM is not supported on MPI_LONG_DOUBLE"): (1, 16),
        ("Reduce", "MPI: an op of the program's is not supported"): (1, 80),
        ("Gatherv", "hpccoll"): (1, 56),
        ("Irecv", never): (1, 32),
        ("Isend", never): (1, 32),
        ("Request.Waitall", never): (1, 0),
        ("Iallreduce", never): (1, 80),
        ("Request.Wait", never): (1, 0),
        ("Send_init", never): (1, 80),
        ("Prequest.Start", never): (1, 0),
        ("Prequest.Wait", never): (1, 0),
        ("send", never): (1, pickled),
        ("irecv", never): (1, 0),
        ("Request.wait", never): (1, pickled),
        ("Neighbor_alltoall", never): (1, 80),
        ("Win.Fence", never): (2, 0),
        ("Win.Put", never): (1, 80),
    }
    assert report["Request.Waitall", never][2] > 0.1


def test_without_the_report_other_calls_are_mpi4pys_own(write):
    program = """
        from mpi4py import MPI
        assert type(MPI.COMM_WORLD).Isend is MPI.Comm.Isend
        assert type(MPI.REQUEST_NULL) is MPI.Request
    """
    assert python(*RUN, write(program)) == (0, "", "")
