"""What benchmarks/all.py makes of raw results, which are made up here."""

import json
import sys

from support import launch

ALL = launch.TESTS.parent / "benchmarks" / "all.py"


def remake(folder, *flags):
    return launch.run([sys.executable, ALL, "--results", folder, *flags])


def test_the_best_peer_counts_and_a_missing_size_leaves_no_mean(tmp_path):
    def record(cores, seconds):
        series = {"case": "open_mpi_best", "library": "An MPI", "ranks": 2, "cores": cores}
        return json.dumps({"series": series, "seconds": seconds}) + "\n"

    near = record("near", {"8 B": [[1, 9, 4]] * 4, "1 KiB": [[4, 1, 8]] * 4})
    far = record("far", {"8 B": [[1, 2, 3]] * 8, "1 KiB": []})
    (tmp_path / "open_mpi_best-openmpi.jsonl").write_text(near + far + near)
    job = remake(tmp_path, "--no-run", "--only", "open_mpi_best")
    assert "| 1.5 / - | **1.00** / 0.25 | - |" in job.stdout, job


def test_printed_tables_are_merged_with_their_misses_in_bold(tmp_path):
    for mpi, worst in (("mpich", "1.20"), ("impi", "0.90")):
        table = f"| edges | mean | worst |\n| periodic | 2.00 | {worst} |\n"
        (tmp_path / f"halo-{mpi}.txt").write_text(table)
    job = remake(tmp_path, "--no-run", "--only", "halo")
    assert job.stdout.strip().splitlines()[-2:] == [
        "| MPICH | periodic | 2.00 | 1.20 | worst ≥ 1 |",
        "| Intel MPI | periodic | 2.00 | **0.90** | worst ≥ 1 |",
    ], job


def test_it_goes_on_after_a_failure_and_says_so(tmp_path):
    job = remake(tmp_path, "--mpich", tmp_path / "absent", "--only", "startup", "planning")
    assert job.status == 1, job
    assert job.stdout.count("No results") == job.stderr.count("FAILED") == 2, job
