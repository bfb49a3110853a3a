"""The `hpccoll bench` command."""

import contextlib
import io
import json
import math
import sys
from importlib.util import find_spec
from unittest import mock

import pytest

import hpccoll
from hpccoll import ProcessGroup
from hpccoll.cli import main
from hpccoll.cli.bench.report import draw_plot, plot_obstacle
from hpccoll.cli.bench.trial import BENCHMARKS
from support import launch
from support.jobs import assert_finished, in_job, run_function

BRIEFLY = ["-n", "2", "-w", "1"]


def bench(ranks, flags):
    job = launch.mpiexec(ranks, "-m", "hpccoll", "bench", *flags.split(), *BRIEFLY)
    assert job.status == 0, job
    return job.stdout


def test_the_table_has_the_columns_of_nccl_tests():
    lines = bench(2, "-b 8 -e 2K -f 16 -d half -o avg --algorithm RING").splitlines()
    [titles] = [line.lstrip("#").split() for line in lines if "busbw" in line]
    rows = [dict(zip(titles, line.split(), strict=True)) for line in lines if line[0] != "#"]
    assert {"time", "algbw", "busbw"} <= set(titles)
    keys = ("size", "count", "type", "redop", "algorithm", "#wrong")
    assert [[row[key] for key in keys] for row in rows] == [
        [str(size), str(size // 2), "float16", "mean", "ring", "0"] for size in (8, 128, 2048)
    ]


# What nccl-tests has for three ranks. The other collectives have 1.
BUS_FACTORS = {
    **dict.fromkeys(["all_reduce", "all_reduce_many"], 4 / 3),
    **dict.fromkeys(["all_gather", "gather", "scatter", "reduce_scatter", "all_to_all"], 2 / 3),
}


def check_report(report, collective):
    assert (report["collective"], report["ranks"], report["wrong"]) == (collective, 3, 0)
    rows = report["results"]
    assert len(rows) == (1 if collective == "barrier" else 2)
    for row in rows:
        assert row["algbw_gbps"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        bus_factor = BUS_FACTORS.get(collective, 1)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * bus_factor), collective
        assert row["speedup"] == pytest.approx(row["mpi_time_us"] / row["time_us"])
    mean = math.prod(row["speedup"] for row in rows) ** (1 / len(rows))
    assert report["geometric_mean_speedup"] == pytest.approx(mean)


@in_job(3, check=assert_finished)  # a slow run reports its progress on stderr
def test_every_collective_is_right_and_its_rates_follow_from_its_times():
    world = hpccoll.init()
    for collective in BENCHMARKS:
        for arrays in ("", "--empty"):
            flags = f"{collective} -b 64K -e 1M -f 16 --compare --json {arrays}"
            with contextlib.redirect_stdout(io.StringIO()) as output:
                assert main(["bench", *flags.split(), *BRIEFLY]) == 0, flags
            if world.rank == 0:
                check_report(json.loads(output.getvalue()), collective)


def bench_a_faulty_all_reduce():
    all_reduce = ProcessGroup.all_reduce

    def spoil_one_element(group, x, *arguments, **keywords):
        all_reduce(group, x, *arguments, **keywords)
        x[-1] *= 1 + 0.001 * group.rank

    ProcessGroup.all_reduce = spoil_one_element
    sys.exit(main(["bench", "-b", "1M", "-e", "1M", *BRIEFLY]))


def test_one_slightly_wrong_element_on_one_rank_fails_the_run():
    job = run_function(2, bench_a_faulty_all_reduce)
    assert job.status != 0, job
    assert "# wrong elements: 1\n" in job.stdout, job


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("allreduce", "invalid choice"),
        ("-b lots", "-b"),
        ("-b 2M -e 1M", "more than -e"),
        ("-f 1", "at least 2"),
        ("-n 0", "at least 1"),
        ("-d int32 -o mean", "not defined"),
        ("reduce --algorithm two_shot", "must be one of ring"),
        ("-d bfloat16 --compare", "--compare"),
        ("--plot speed.gif", "must end in one of .pdf, .png, .svg"),
        ("--plot speed", "must end in one of"),
    ],
)
def test_bad_flags_get_a_usage_error(flags, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert complaint in capsys.readouterr().err.splitlines()[-1]


needs_matplotlib = pytest.mark.skipif(not find_spec("matplotlib"), reason="needs the extra plot")


def bench_with_plots(folder):
    world = hpccoll.init()

    def status_and_output(flags, name):
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(["bench", *flags.split(), *BRIEFLY, "--plot", f"{folder}/{name}"])
        return status, output.getvalue()

    def assert_refused(name, complaint):
        status, output = status_and_output("-e 8", name)
        assert status == 1
        assert "busbw" not in output
        assert (complaint in output) == (world.rank == 0), output

    with mock.patch.dict(sys.modules, {"matplotlib.figure": None}):
        assert_refused("none.png", "hpccoll[plot]")
    assert_refused("absent/speed.png", "No such file")
    assert_refused("folder.png", "Is a directory")
    assert status_and_output("-b 0 -e 1K -f 32 --compare", "speed.PNG")[0] == 0
    assert status_and_output("barrier --json", "speed.svg")[0] == 0


@needs_matplotlib
def test_a_plot_is_written_or_else_refused_before_any_timing(tmp_path):
    (tmp_path / "folder.png").mkdir()
    assert_finished(run_function(2, bench_with_plots, str(tmp_path)), 2)
    assert {path.name for path in tmp_path.iterdir()} == {"folder.png", "speed.PNG", "speed.svg"}
    assert (tmp_path / "speed.PNG").read_bytes().startswith(b"\x89PNG")
    assert "<svg" in (tmp_path / "speed.svg").read_text()


@needs_matplotlib
def test_trying_a_plots_path_changes_nothing(tmp_path):
    old, new = tmp_path / "old.png", tmp_path / "new.png"
    old.write_text("kept")
    assert (plot_obstacle(old), plot_obstacle(new)) == (None, None)
    assert (old.read_text(), new.exists()) == ("kept", False)


@needs_matplotlib
def test_a_plot_shows_both_times_and_the_speed_up():
    setting = {"collective": "scan", "ranks": 2, "nodes": 1, "arrays": "NumPy", "mpi": "An MPI"}
    rows = [
        {"size": 8, "type": "int8", "time_us": 1, "mpi_time_us": 3, "speedup": 3},
        {"size": 2**20, "type": "int8", "time_us": 10, "mpi_time_us": 5, "speedup": 0.5},
    ]
    times, speedups = draw_plot(setting, rows).axes
    lines = {line.get_label(): list(line.get_ydata()) for line in times.lines}
    assert lines == {"hpccoll": [1, 10], "An MPI": [3, 5]}
    assert list(speedups.lines[0].get_ydata()) == [3, 0.5]
    assert [label.get_text() for label in times.get_xticklabels()] == ["8 B", "1 MiB"]
