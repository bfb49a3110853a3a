"""The doctor's judgement of machines that the tests cannot have: large, with GPUs, with Yama."""

import os

import pytest

from hpccoll.cli.doctor.checks import Gpu, Sight, check_cores, check_gpus, check_nodes
from hpccoll.cli.doctor.examination import Restrictions, why_no_single_copy
from hpccoll.cli.doctor.report import Host, Level, Report, failure, ok, warning

HOSTS = [Host(f"n{node}", tuple(range(4 * node, 4 * node + 4))) for node in range(1000)]
RANKS = range(4000)


def printed(capsys, findings_by_rank):
    report = Report()
    report.hosts = HOSTS
    report.add("topic", findings_by_rank)
    status = report.finish()
    return status, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]


def test_like_nodes_fold_together(capsys):
    findings = [[warning("slow", "Mend it.") if rank // 4 == 7 else ok("fine")] for rank in RANKS]
    assert printed(capsys, findings) == (
        0,
        [
            *("ok topic fine", "Where: n0, n1, n2, n3 and 995 more"),
            *("warn topic slow", "Where: n7", "Remedy: Mend it."),
            "0 failures, 1 warning",
        ],
    )


def test_unlike_ranks_are_cut_short_but_hide_no_failure(capsys):
    findings = [[ok(f"value {rank}")] for rank in RANKS]
    findings[-1] = [failure("broken", "Mend it.")]
    status, lines = printed(capsys, findings)
    assert status == 1
    assert len(lines) < 20
    assert {"FAIL topic broken", "Where: rank 3999 on n999"} <= set(lines)


def test_uneven_and_dealt_nodes_are_described():
    [finding] = check_nodes([Host("a", (0, 2)), Host("b", (1,))])
    assert finding.text == "3 ranks on 2 nodes, 1 to 2 on each, numbered across the nodes: a, b"


@pytest.mark.parametrize(
    ("masks", "level", "words"),
    [
        ([{0}], Level.OK, "1 rank on 1 core"),
        ([{0, 1}, {2, 3}], Level.OK, "bound to 2 of its own"),
        ([{0, 1}, {0, 1}], Level.OK, "bound to 2 that others may use"),
        ([range(4)] * 4, Level.OK, "not bound"),
        ([{2}] * 3, Level.WARNING, "pinned to one of its 4 cores"),
        ([range(4)] * 5, Level.WARNING, "oversubscribed: 5 ranks on 4 cores"),
        ([{0}, {0}, {1, 2, 3}], Level.WARNING, "2 of the ranks are pinned to the same 1 core"),
    ],
)
def test_bindings(monkeypatch, masks, level, words):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    [finding] = check_cores([frozenset(mask) for mask in masks])
    assert finding.level == level
    assert words in finding.text


@pytest.mark.parametrize(
    ("own", "words"),
    [
        (Restrictions(yama_scope=1, has_seccomp_filter=True), "Yama"),
        (Restrictions(yama_scope=1, has_seccomp_filter=True, can_read_itself=False), "seccomp"),
        (Restrictions(can_read_itself=False), "kernel lacks"),
        (Restrictions(yama_scope=1, namespaces=("another",)), "namespaces"),
        (Restrictions(), "does not let"),
    ],
)
def test_the_cause_of_no_single_copy(own, words):
    assert words in why_no_single_copy(own, [own, Restrictions()]).cause


FIRST, SECOND = Gpu("H100", "0:1"), Gpu("H100", "0:2")


@pytest.mark.parametrize(
    ("node", "level", "words"),
    [
        ([Sight(obstacle="no CuPy")], Level.OK, "none"),
        ([Sight(obstacle="no CuPy", device_files=2)], Level.WARNING, "2 GPUs, but no CuPy"),
        ([Sight((FIRST, SECOND))] * 2, Level.OK, "2 x H100"),
        ([Sight((FIRST,)), Sight((SECOND,))], Level.OK, "1 x H100"),
        ([Sight((FIRST, SECOND))] * 3, Level.WARNING, "3 ranks would take turns on 2 GPUs"),
    ],
)
def test_gpus(node, level, words):
    *_, finding = check_gpus(node[0], node)
    assert finding.level == level
    assert words in finding.text
