"""Tries shared memory and single copy on one node, as a group would, and says what forbids them."""

from pathlib import Path

from mpi4py import MPI

from hpccoll.cli.doctor import restrictions
from hpccoll.cli.doctor.findings import Findings, ok, warning
from hpccoll.cli.doctor.restrictions import Restrictions
from hpccoll.config import CollectiveConfig
from hpccoll.native import linux
from hpccoll.transport.shm import node
from hpccoll.transport.shm.fifos import bytes_per_rank
from hpccoll.transport.shm.node import Diagnosis, Node, this_process

TURNED_OFF = "turned off by the config"


def check_sharing(node_comm: MPI.Intracomm, config: CollectiveConfig) -> Findings:
    if not config.shared_memory:
        yield ok(TURNED_OFF)
        return
    outcome = node.try_to_share(node_comm, _node_of(node_comm), bytes_per_rank(node_comm.size))
    if isinstance(outcome, Diagnosis):
        node.is_loss_reported = True  # or the group of the all-reduce would say it again
        cause, remedy = outcome
        yield warning(f"unavailable, so the whole job uses MPI's messages instead: {cause}", remedy)
    else:
        yield ok("works")


def check_single_copy(node_comm: MPI.Intracomm, config: CollectiveConfig) -> Findings:
    if not config.shared_memory:
        yield ok(TURNED_OFF)
        return
    everyones = node_comm.allgather(_own_restrictions())
    if not _node_of(node_comm).allows_single_copy():
        cause, remedy = restrictions.why_no_single_copy(everyones[node_comm.rank], everyones)
        yield warning(f"unavailable, so long async sends go through MPI: {cause}", remedy)
    elif node_comm.size == 1:
        yield ok("not tried between ranks, which takes two on a node")
    else:
        yield ok("works")


def _node_of(node_comm: MPI.Intracomm) -> Node:
    processes = tuple(node_comm.allgather(this_process()))
    return Node(tuple(range(node_comm.size)), processes, oversubscribed=False)


def _own_restrictions() -> Restrictions:
    alone = Node((0,), (this_process(),), oversubscribed=False)
    return Restrictions(
        can_read_itself=alone.allows_single_copy(),
        has_seccomp_filter="Seccomp:\t2" in _read("/proc/self/status"),
        yama_scope=int(_read("/proc/sys/kernel/yama/ptrace_scope") or 0),
        namespaces=linux.namespaces(),
    )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
