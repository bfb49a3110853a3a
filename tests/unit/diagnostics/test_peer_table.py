import subprocess
import sys

from hpccoll.diagnostics.out_of_band import Identity, PeerTable, identify


def test_ranks_are_listed_by_host_with_their_world_ranks():
    peer_table = PeerTable([Identity(0, "a"), Identity(4, "b"), Identity(6, "b")], rank=0)
    assert peer_table.locate([2, 0, 1]) == "rank 0 on a; ranks 1, 2 (world ranks 4, 6) on b"


def test_a_hundred_thousand_ranks_fit_a_short_message():
    peer_table = PeerTable(
        [Identity(rank, f"node{rank // 100}") for rank in range(100_000)], rank=0
    )
    message = peer_table.locate(range(100_000))
    assert len(message) < 1500
    assert message.endswith("and 84 more on node7; others on 992 more host(s)")


def test_only_a_process_of_this_machine_is_seen_to_have_died():
    own = identify(0)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        local = own._replace(world_rank=1, pid=child.pid)
        peer_table = PeerTable([own, local, local._replace(pid_scope="a container")], rank=0)
        assert not peer_table.has_died(1)
        child.communicate(b"\n", timeout=60)
    assert peer_table.has_died(1)
    assert not peer_table.has_died(2)
