"""`hpccoll trace` on stored files: a real trace of format 1, and made-up ones."""

import json
import os
import random
import shutil
import struct
import sys
import warnings
from pathlib import Path

import pytest

from hpccoll.cli import main
from hpccoll.config.collective import config_from_environment
from support import launch
from support.traces import merge

SAMPLE = Path(__file__).parents[2] / "data" / "trace-format-1"
SECOND = 10**9
GROUP, BEGIN, END = 1, 2, 3
RECEIVE_BEGIN, RECEIVE_END = 6, 7
BARRIER, BROADCAST = 0, 1


@pytest.fixture
def sample(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "sample")


def write_trace(directory, rank, groups, calls, *, size=3, clock="shared", epoch=0):
    """Follow docs/tracing.md. Each call is (group, number, signature, begin, end)."""
    legend = {"bits": [["call", 1]], "names": {"call": ["barrier", "broadcast"]}, "with_arrays": []}
    header = {"rank": rank, "size": size, "host": clock, "pid": 1, "clock": clock, "epoch": epoch}
    header |= {"byte_order": "big", "signature": legend}
    record = struct.Struct(">8q").pack
    content = [f"hpccoll trace 1\n{json.dumps(header)}\n".encode()]
    for group, members in groups.items():
        text = json.dumps({"rank": members.index(rank), "members": members}).encode()
        content += [record(GROUP, calls[0][3], group, len(text), 0, 0, 0, 0), text.ljust(64)]
    for group, number, signature, begin, end in calls:
        for kind, time in ((BEGIN, begin), (END, end)):
            content.append(record(kind, time, group, 0, number, signature, 0, 0))
    (directory / f"{rank}-{epoch}.hpctrace").write_bytes(b"".join(content))


def test_format_1_opens(sample):
    merged = merge(sample)
    assert merged.stderr == ""
    assert "waited longest for rank 1 on node1" in merged.stdout
    assert "call 5: rank 0 stopped in barrier; rank 1 never began it" in merged.stdout
    expected = {
        "all_reduce": {"bytes": 16, "dtype": "float32", "op": "max", "algorithm": "ring"},
        "broadcast": {"bytes": 6, "dtype": "int16", "root": 1},
        "recv": {"bytes": 40, "peer": 0, "tag": 9},
    }
    for name, details in expected.items():
        [call] = merged.of(1, name)
        assert call["args"].items() >= details.items()
    assert merged.of(1, "close")[0]["track"].endswith("(rank 1)")


def test_the_command_starts_no_mpi(sample):
    program = (
        f"import sys, hpccoll.cli; hpccoll.cli.main(['trace', {str(sample)!r}]); "
        "assert 'mpi4py.MPI' not in sys.modules"
    )
    job = launch.run([sys.executable, "-c", program])
    assert job.status == 0, job
    assert json.loads((sample / "timeline.json").read_text())["traceEvents"]


def test_a_truncated_file_is_read_as_far_as_it_goes(sample):
    [path] = sample.glob("*rank1*")
    content = path.read_bytes()
    whole = [call["name"] for call in merge(sample).of(1)]
    counts = []
    for length in range(0, len(content), 23):
        path.write_bytes(content[:length])
        names = [call["name"].removesuffix(" (never ended)") for call in merge(sample).of(1)]
        assert set(names) <= set(whole)
        counts.append(len(names))
    assert counts == sorted(counts)
    assert set(counts) == set(range(len(whole) + 1))

    path.write_bytes(content + bytes(4096))
    merged = merge(sample)
    assert "cut short or damaged" in merged.stderr
    assert len(merged.of(1)) == len(whole)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"hpccoll trace 2\n", [], "has trace format 2, but this hpccoll reads formats up to 1"),
        (b"\x89PNG\r\n", [], "is not an hpccoll trace"),
        (b"hpccoll trace 1\n{}\n", [], "has a damaged header"),
        (b"", ["--run", "2"], "--run must be from 1 to 1, not 2"),
        (b"", ["-o", "other.hpctrace"], ".hpctrace files are the traces"),
        (b"", ["-o", "absent/timeline.json"], "cannot write the timeline"),
    ],
)
def test_bad_input_is_named(sample, monkeypatch, capsys, content, flags, message):
    monkeypatch.chdir(sample)
    Path("other.hpctrace").write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        main(["trace", ".", *flags])
    assert message in capsys.readouterr().err


def change_header(sample, **changes):
    [path] = sample.glob("*rank1*")
    magic, header, records = path.read_bytes().split(b"\n", 2)
    changed = json.dumps(json.loads(header) | changes).encode()
    path.write_bytes(b"\n".join([magic, changed, records]))


def refusal(sample, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["trace", str(sample)])
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"size": 10**12}, "size must be"),
        ({"rank": 2}, "rank must be"),
        ({"epoch": 10**400}, "epoch must be"),
        ({"pid": float("inf")}, "pid must be"),
        ({"host": "x" * 10**6}, "it is over 65,536 bytes"),
        ({"signature": {"bits": [["call", 10**12]], "names": {}}}, "a width must be"),
        ({"signature": {"bits": [["call", 0]] * 1000, "names": {}}}, "only 64 bits"),
        ({"signature": {"bits": [], "names": {"call": [[]]}}}, "names must be text"),
        ({"clock": "another", "epoch": -(2**63)}, "centuries apart"),
    ],
)
def test_an_absurd_header_is_refused(sample, capsys, changes, cause):
    change_header(sample, **changes)
    assert cause in refusal(sample, capsys)


def test_endless_and_deep_files_are_refused(sample, capsys):
    path = sample / "other.hpctrace"
    path.write_bytes(b"hpccoll trace 1\n" + b"[" * 50_000 + b"\n")
    assert "damaged header" in refusal(sample, capsys)
    path.write_bytes(b"hpccoll trace 1\n")
    os.truncate(path, 2**32)
    assert "it is over 65,536 bytes" in refusal(sample, capsys)
    for make in (os.mkfifo, lambda path: path.symlink_to("/dev/zero")):
        path.unlink()
        make(path)
        assert "not a regular file" in refusal(sample, capsys)


@pytest.mark.parametrize(
    ("nbytes", "text"), [(2**39, b""), (10**5, b"[" * 10**5)], ids=["long", "deep"]
)
def test_an_absurd_group_ends_the_reading(sample, nbytes, text):
    whole = len(merge(sample).of(1))
    [path] = sample.glob("*rank1*")
    with path.open("ab") as file:
        file.write(struct.pack("<8q", GROUP, 0, 1, nbytes, 0, 0, 0, 0) + text)
        file.truncate(2**40)
    merged = merge(sample)
    path.unlink()  # it is sparse, but would alarm whatever copies the folder
    assert "cut short or damaged" in merged.stderr
    assert len(merged.of(1)) == whole


def test_one_rank_of_millions_opens(tmp_path):
    write_trace(tmp_path, 5, {1: [5]}, [(1, 1, BARRIER, 0, SECOND)], size=2**24)
    merged = merge(tmp_path)
    assert "ranks 0-4, 6-16777215 left no trace" in merged.stderr
    assert merged.totals("barrier") == (1, 0)


def test_thousands_of_messages_under_way_get_a_track_each(tmp_path):
    write_trace(tmp_path, 0, {1: [0]}, [(1, 1, BARRIER, 0, 1)], size=1)
    tags = range(10_000)
    with next(tmp_path.iterdir()).open("ab") as file:
        for kind, time in ((RECEIVE_BEGIN, 2), (RECEIVE_END, 3), (RECEIVE_BEGIN, 3)):
            file.writelines(struct.pack(">8q", kind, time, 1, 0, 0, 0, 0, tag) for tag in tags)
    tracks = [call["track"] for call in merge(tmp_path).calls if call["cat"] == "message"]
    assert (len(tracks), len(set(tracks))) == (2 * len(tags), len(tags))


def test_a_directory_without_traces_is_an_error(tmp_path, capsys):
    for directory, message in ((tmp_path, "holds no traces"), (tmp_path / "x", "not a directory")):
        with pytest.raises(SystemExit, match="1"):
            main(["trace", str(directory)])
        assert message in capsys.readouterr().err


def test_clocks_that_differ_and_drift_are_aligned(tmp_path):
    """Rank 2 meets only rank 1, which is always 10 ms late. One end in five is noticed late."""
    generator = random.Random(0)
    groups = {10: [0, 1], 11: [1, 2]}
    numbers = range(1, 201)
    for rank, (offset, rate) in enumerate([(0, 1), (9000 * SECOND, 1.00005), (-SECOND, 0.99998)]):
        own = {group: members for group, members in groups.items() if rank in members}
        calls = []
        for number in numbers:
            for group in own:
                last_arrival = (2 * number + group) * SECOND
                begin = last_arrival - (rank != 1) * SECOND // 100
                end = last_arrival + generator.randrange(1000, 5000)
                end += (number % 5 == 3 and rank != 1) * SECOND // 2
                times = (round(offset + rate * time) for time in (begin, end))
                calls.append((group, number, BARRIER, *times))
        write_trace(tmp_path, rank, own, calls, clock=f"node{rank}", epoch=rank * 77 * SECOND)

    merged = merge(tmp_path)
    assert merged.stderr == ""
    assert merged.waited_for(1)[0] == pytest.approx(2 * len(numbers) / 100, rel=1e-3)
    for number, call in zip(numbers, merged.of(2), strict=True):
        assert call["ts"] == pytest.approx((2 * number - 1) * 1e6, abs=100)


def test_a_rank_does_not_wait_for_one_that_comes_after_it_has_left(tmp_path):
    for rank, (begin, end) in enumerate([(2, 3), (0, 3), (9, 10)]):
        write_trace(
            tmp_path, rank, {1: [0, 1, 2]}, [(1, 1, BROADCAST, begin * SECOND, end * SECOND)]
        )
    merged = merge(tmp_path)
    assert [merged.waited_for(rank)[0] for rank in range(3)] == [2, 0, 0]


def test_ranks_that_share_no_group_are_one_run_if_they_overlap_in_time(tmp_path):
    for rank, epoch in enumerate([0, SECOND, 60 * SECOND]):
        calls = [(rank, 1, BARRIER, 0, 5 * SECOND)]
        write_trace(tmp_path, rank, {rank: [rank]}, calls, clock=f"node{rank}", epoch=epoch)
    merged = merge(tmp_path, "--run", "1")
    assert "holds 2 runs" in merged.stdout
    assert "the time of day aligns them" in merged.stderr
    assert [(call["pid"], call["ts"]) for call in merged.calls] == [(0, 0), (1, 1e6)]


def test_the_variable_is_known_and_its_misspellings_are_pointed_out(monkeypatch):
    monkeypatch.setenv("HPCCOLL_TRACE", "somewhere")
    with warnings.catch_warnings(action="error"):
        config_from_environment(with_layout=True)
    monkeypatch.setenv("HPCCOLL_TRACE_DIR", "somewhere")
    with pytest.warns(UserWarning, match=r"did you mean HPCCOLL_TRACE\?"):
        config_from_environment(with_layout=True)
