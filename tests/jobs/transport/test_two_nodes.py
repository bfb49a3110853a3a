"""Groups that span two real nodes, and the rig that makes those nodes."""

import ast
import contextlib
import functools
import re
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import hpccoll
from hpccoll import CollectiveConfig, GroupBrokenError, MismatchError, ProcessGroup
from support import launch, limits, memory
from support.calls import Call, assert_equal, check, contribution, reduction
from support.jobs import assert_finished, run_function
from support.node_keeper import POLL_SECONDS, network_namespace, processes_in
from support.two_nodes import (
    BLOCK,
    COMMAND_SECONDS,
    ROUND_ROBIN,
    UNEVEN,
    RigUnavailableError,
    bytes_on_link,
    two_nodes,
)

DTYPE = "float32"
LARGE_COUNT = limits.MANY_SEGMENTS_BYTES // np.dtype(DTYPE).itemsize
COUNTS = (5, LARGE_COUNT)
WIRE_MESSAGE_BYTES = 8 * 2**20
MOST_WIRE_BYTES_PER_BYTE = 1.03
DISCARD_PORT = 9


def placements(*chosen):
    return pytest.mark.parametrize("placement", chosen, ids=[each.name for each in chosen])


def run_on(rig, placement, function, *arguments):
    with rig.placing(placement):
        return run_function(placement.ranks, function, *arguments)


def check_topology(world, node_of, host_names):
    own_node = node_of[world.rank]
    assert socket.gethostname() == host_names[own_node]
    assert (world.node, world.num_nodes) == (own_node, 2)
    assert world.local_rank == node_of[: world.rank].count(own_node)
    assert world.local_size == node_of.count(own_node)


def check_reductions_and_broadcasts(world):
    def shared(values):
        array = world.empty(values.shape, values.dtype)
        assert memory.is_shared(array) or world.local_size == 1
        array[...] = values
        return array

    last = world.size - 1
    for count in COUNTS:
        for collective, root in [("all_reduce", 0), ("reduce", last), ("broadcast", 1)]:
            check(world, Call(collective, count, root=root))
            check(world, Call(collective, count, root=root, x_layout=shared))


def check_row_collectives(world, rows_per_share):
    counts = [rank * rows_per_share for rank in range(world.size)]  # uneven, and one is empty
    total, last = sum(counts), world.size - 1

    def whole(rank):
        return contribution(rank, total, DTYPE).copy()

    def part(array, rank):
        return array[sum(counts[:rank]) :][: counts[rank]]

    own_part = part(whole(world.rank), world.rank)
    joined = np.concatenate([part(whole(rank), rank) for rank in range(world.size)])
    assert_equal(world.all_gather(own_part, counts=counts), joined)

    gathered = world.gather(own_part, root=last, counts="auto")
    if world.rank == last:
        assert_equal(gathered, joined)
    else:
        assert gathered is None

    scattered = world.scatter(joined if world.rank == last else None, root=last, counts=counts)
    assert_equal(scattered, own_part)

    summed = reduction("sum", world.size, total, DTYPE)
    assert_equal(world.reduce_scatter(whole(world.rank), counts=counts), part(summed, world.rank))

    sent_here = np.concatenate([part(whole(rank), world.rank) for rank in range(world.size)])
    assert_equal(world.all_to_all(whole(world.rank), send_counts=counts), sent_here)

    assert_equal(world.scan(whole(world.rank)), reduction("sum", world.rank + 1, total, DTYPE))


def check_fused_and_object_calls(world):
    arrays = [contribution(world.rank, count, DTYPE).copy() for count in COUNTS]
    world.all_reduce_many(arrays)
    for array in arrays:
        assert_equal(array, reduction("sum", world.size, array.size, DTYPE))

    names = [f"rank {rank}" for rank in range(world.size)]
    own_name = names[world.rank]
    assert world.all_gather_object(own_name) == names
    assert world.gather_object(own_name) == (names if world.rank == 0 else None)
    assert world.broadcast_object(own_name, root=world.size - 1) == names[-1]


def check_point_to_point(world, count):
    following, preceding = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    own = contribution(world.rank, count, DTYPE).copy()
    expected = contribution(preceding, count, DTYPE)

    sending = world.send(own, following, tag=1, async_op=True)
    assert_equal(world.recv(None, preceding, tag=1), expected)
    sending.wait()

    received = np.zeros_like(own)
    world.sendrecv(own, following, received, preceding)
    assert_equal(received, expected)


def check_the_other_calls(world):
    for count in COUNTS:
        check_row_collectives(world, rows_per_share=count // world.size)
        check_point_to_point(world, count)
    check_fused_and_object_calls(world)


def wire_bytes_per_byte(world):
    """Counted from inside the job, which leaves out the traffic of its start."""
    x = np.zeros(WIRE_MESSAGE_BYTES, np.uint8).view(DTYPE)
    world.all_reduce(x)  # opens the connections
    world.barrier()
    before = bytes_on_link()
    world.barrier()  # nobody sends until all have read the counters
    world.all_reduce(x)
    world.barrier()
    return [(now - then) / x.nbytes for now, then in zip(bytes_on_link(), before, strict=True)]


def run_every_stage(node_of, host_names):
    """Launches are slow, so one job serves several tests. It reports each stage that passes."""
    world = hpccoll.init()

    def report(stage, finding=None):
        world.barrier()
        if world.rank == 0:
            sys.stdout.write(f"<{stage}: {finding!r}>\n")  # one write, which stays in one piece
            sys.stdout.flush()
        world.barrier()  # or a failure in the next stage could overtake the report

    check_topology(world, node_of, host_names)
    report("topology")
    check_reductions_and_broadcasts(world)
    report("reductions")
    report("wire", wire_bytes_per_byte(world))
    check_the_other_calls(world)
    report("other calls")


@pytest.fixture(scope="module")
def job_in(rig):
    host_names = [node.name for node in rig.nodes]

    @functools.cache
    def run(placement):
        return run_on(rig, placement, run_every_stage, placement.node_of, host_names)

    return run


def assert_reported(job, stage):
    """Return the stage's finding."""
    report = re.search(f"<{stage}: (.*?)>", job.stdout)
    assert report, job
    return ast.literal_eval(report[1])


@placements(BLOCK, ROUND_ROBIN, UNEVEN)
@pytest.mark.parametrize("stage", ["topology", "reductions", "other calls"])
def test_a_group_works_across_nodes(job_in, placement, stage):
    assert_reported(job_in(placement), stage)


@placements(BLOCK, ROUND_ROBIN, UNEVEN)
def test_the_job_ends_cleanly(job_in, placement):
    job = job_in(placement)
    assert (job.status, job.stderr) == (0, ""), job


@placements(BLOCK, ROUND_ROBIN)
def test_an_all_reduce_crosses_the_wire_once_each_way(job_in, placement):
    ratios = assert_reported(job_in(placement), "wire")
    assert min(ratios) >= 1, "MPI has bypassed the link"
    assert max(ratios) <= MOST_WIRE_BYTES_PER_BYTE


def disagree_between_nodes():
    group = ProcessGroup(hpccoll.init().comm, CollectiveConfig(timeout=COMMAND_SECONDS))
    with pytest.raises((MismatchError, GroupBrokenError)) as caught:
        group.all_reduce(np.ones(4, DTYPE), ("sum", "max")[group.node])
    errors = group.comm.allgather(caught.value)
    message = next(str(error) for error in errors if isinstance(error, MismatchError))
    assert "op=sum" in message
    assert "op=max" in message


def test_a_mismatch_between_nodes_is_caught(rig):
    assert_finished(run_on(rig, BLOCK, disagree_between_nodes), BLOCK.ranks)


def disagree_about_a_bundled_block():
    comm = hpccoll.init().comm
    for sent, expected in [(1, 2), (1, 1000), (1000, 1)]:
        group = ProcessGroup(comm, CollectiveConfig(timeout=COMMAND_SECONDS))
        counts = np.ones((2, group.size), int)
        if group.rank == 0:
            counts[0, 3] = sent
        if group.rank == 3:
            counts[1, 0] = expected
        x, message = np.ones(counts[0].sum()), ""
        try:
            group.all_to_all(x, send_counts=counts[0], recv_counts=counts[1])
            group.barrier()
        except (MismatchError, GroupBrokenError) as error:
            message = str(error)
        assert message
        if group.rank == 3:
            assert re.search(rf"(?s)rank 0.* {8 * sent} bytes.* {8 * expected}", message), message


def test_a_bundled_block_of_another_length_is_a_mismatch(rig):
    assert_finished(run_on(rig, UNEVEN, disagree_about_a_bundled_block), UNEVEN.ranks)


def test_the_counters_tell_the_directions_apart(rig):
    first, second = rig.nodes
    datagram_bytes = 50_000
    program = (
        "import socket; sender = socket.socket(type=socket.SOCK_DGRAM); "
        f"sender.sendto(bytes({datagram_bytes}), ({first.address!r}, {DISCARD_PORT}))"
    )
    before = rig.bytes_sent()
    assert second.run(sys.executable, "-c", program).status == 0
    from_first, from_second = np.subtract(rig.bytes_sent(), before)
    assert from_first < datagram_bytes <= from_second


def machine_state():
    files = [Path(name).read_text() for name in ("/etc/hosts", "/proc/self/mounts")]
    return socket.gethostname(), socket.if_nameindex(), files


def start_daemons(rig):
    """Leave a process on each node that has no tie to its parent. Return all the nodes' pids."""
    pids = []
    for node in rig.nodes:
        node.run("sh", "-c", f"setsid sleep {launch.DEFAULT_SECONDS} >/dev/null 2>&1 &")
        residents = processes_in(network_namespace(node.keeper_pid))
        assert residents > {node.keeper_pid}
        pids += residents
    return pids


def survivors(pids):
    """An unnamed namespace, with its interfaces and mounts, lasts only as long as these."""
    return [pid for pid in pids if network_namespace(pid) is not None]


def test_a_second_rig_is_separate_and_leaves_nothing_after_a_failure(rig):
    before = machine_state()
    with contextlib.suppress(InterruptedError), two_nodes(shaped=True) as second:
        pids = start_daemons(second)
        marked, *others = *second.nodes, *rig.nodes
        marker = Path("/dev/shm", marked.name)
        assert marked.run("touch", marker).status == 0
        assert all(node.run("test", "-e", marker).status == 1 for node in others)
        assert not marker.exists()
        assert "rate 1Gbit" in marked.run("tc", "qdisc").stdout
        raise InterruptedError
    assert not survivors(pids)
    assert machine_state() == before
    assert "there is no node" in marked.run("true").stderr
    assert [node.run("hostname").stdout.strip() for node in rig.nodes] == [
        node.name for node in rig.nodes
    ]


def own_a_rig_until(signal_number):
    with two_nodes() as rig:
        print(*start_daemons(rig), flush=True)
        signal.raise_signal(signal_number)


@pytest.mark.usefixtures("rig")  # for its skip
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_rig_ends_with_its_owner(ending):
    program = "from jobs.transport.test_two_nodes import own_a_rig_until; "
    program += f"own_a_rig_until({ending.value})"
    owner = launch.run([sys.executable, "-c", program], timeout=COMMAND_SECONDS)
    pids = owner.stdout.split()
    assert owner.status == -ending, owner
    assert pids
    deadline = time.monotonic() + launch.GRACE_SECONDS
    while survivors(pids):
        assert time.monotonic() < deadline, "the nodes have outlived their owner"
        time.sleep(POLL_SECONDS)


def test_a_missing_tool_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RigUnavailableError, match="from the package"), two_nodes():
        pass
