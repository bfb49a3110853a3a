"""Tries shared memory and single copy on one node, as a group would, and says what forbids them."""

import os
import resource
from pathlib import Path

from mpi4py import MPI

from hpccoll.cli.doctor import restrictions
from hpccoll.cli.doctor.findings import Findings, ok, warning
from hpccoll.cli.doctor.restrictions import Restrictions
from hpccoll.config import CollectiveConfig
from hpccoll.engine.mailboxes import bytes_per_rank
from hpccoll.engine.node import Node, share, this_process

TURNED_OFF = "turned off by the config"


def check_sharing(node_comm: MPI.Intracomm, config: CollectiveConfig) -> Findings:
    if not config.shared_memory:
        yield ok(TURNED_OFF)
        return
    nbytes = bytes_per_rank(node_comm.size)
    if share(node_comm, _node_of(node_comm), nbytes) is not None:
        yield ok("works")
        return
    everyones = node_comm.allgather(_own_restrictions())
    cause, remedy = restrictions.why_no_sharing(everyones, nbytes * node_comm.size)
    yield warning(f"unavailable, so the whole job uses MPI's messages instead: {cause}", remedy)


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
    file_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return Restrictions(
        can_read_itself=alone.allows_single_copy(),
        has_seccomp_filter="Seccomp:\t2" in _read("/proc/self/status"),
        yama_scope=int(_read("/proc/sys/kernel/yama/ptrace_scope") or 0),
        namespaces=(_namespace("pid"), _namespace("user")),
        file_limit=None if file_limit == resource.RLIM_INFINITY else file_limit,
        has_memfd=hasattr(os, "memfd_create"),
    )


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def _namespace(kind: str) -> str:
    try:
        return os.readlink(f"/proc/self/ns/{kind}")
    except OSError:
        return ""
