import os
import time

import numpy as np
import pytest

import hpccoll
from hpccoll.cli import main
from support import jobs

ONE_CASE = ["--collectives", "all_reduce", "-b", "64K", "-e", "64K"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--budget 0", "--budget must be a time above 0"),
        ("-b 1M -e 1K", "more than -e"),
        ("-o tuning.toml", "must name a .json file"),
        ("--collectives barrier", "'barrier' is not one of"),
    ],
)
def test_bad_flags_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments.split()])
    assert cause in capsys.readouterr().err


def tune_a_slow_default(path):
    os.environ["HPCCOLL_TUNING_FILE"] = path  # which does not exist yet
    from hpccoll.cli.bench.trial import Trial

    real_sample = Trial.sample

    def sample(trial, *arguments):
        real_sample(trial, *arguments)
        return 1.0 if trial.algorithm() in ("tree", "pairwise") else 2.0

    Trial.sample = sample
    arguments = [*ONE_CASE, "--collectives", "all_reduce,all_to_all", "--budget", "20s"]
    assert main(["tune", "-o", path, *arguments]) == 0
    with hpccoll.ProcessGroup(hpccoll.init().comm) as group:
        assert group.explain("all_reduce", np.ones(2**13)).algorithm == "tree"
        assert group.explain("all_reduce", np.ones(2**14)).algorithm != "tree"
        assert group.explain("all_to_all", np.ones(2)).algorithm == "pairwise"


def test_the_winner_is_written_and_used(tmp_path):
    job = jobs.run_function(2, tune_a_slow_default, str(tmp_path / "t.json"))
    jobs.assert_finished(job, 2)
    assert "algorithm=tree (2.00 times as fast)" in job.stdout


def fail_in_each_way(path):
    assert main(["tune", "-o", f"{path}.absent/t.json"]) == 1
    from hpccoll.cli.bench.trial import Trial

    Trial.sample = lambda *_: time.sleep(0.2) or 1.0
    assert main(["tune", "-o", path, "--budget", "0.3s", *ONE_CASE]) == 1
    Trial.count_wrong = lambda *_: 3
    assert main(["tune", "-o", path, *ONE_CASE]) == 1


def test_a_failed_run_leaves_the_old_file(tmp_path):
    path = tmp_path / "t.json"
    path.write_text("old")
    job = jobs.run_function(2, fail_in_each_way, str(path))
    jobs.assert_finished(job, 2)
    for cause in ("cannot write the file", "--budget ran out", "3 wrong elements"):
        assert job.stderr.count(cause) == 1, job
    assert job.stdout.count("Tuning for") == 2
    assert ([*tmp_path.iterdir()], path.read_text()) == ([path], "old")
