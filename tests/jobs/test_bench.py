"""The `hpccoll bench` command."""

import json
import sys

import pytest

from hpccoll import ProcessGroup
from hpccoll.cli import main
from hpccoll.schedules.registry import COLLECTIVES
from support import launch
from support.jobs import run_function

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


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_json_holds_rates_and_speed_ups_that_follow_from_the_times(collective):
    report = json.loads(bench(3, f"{collective} -b 64K -e 1M -f 16 --compare --empty --json"))
    assert (report["collective"], report["ranks"], report["wrong"]) == (collective, 3, 0)
    small, large = report["results"]
    bus_factor = 4 / 3 if collective == "all_reduce" else 1
    for row in (small, large):
        assert row["algbw_gbps"] == pytest.approx(row["size"] / row["time_us"] / 1000)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * bus_factor)
        assert row["speedup"] == pytest.approx(row["mpi_time_us"] / row["time_us"])
    mean = (small["speedup"] * large["speedup"]) ** 0.5
    assert report["geometric_mean_speedup"] == pytest.approx(mean)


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
    ],
)
def test_bad_flags_get_a_usage_error(flags, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert complaint in capsys.readouterr().err.splitlines()[-1]
