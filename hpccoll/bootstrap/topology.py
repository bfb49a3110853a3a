"""Which ranks share a node: as MPI sees it, as the config declares it, or as a parent had it."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.errors import ConfigError
from hpccoll.transport.shm.node import Node, Process, this_process


class Member(NamedTuple):
    """What each rank tells the others about where it runs."""

    node_key: int  # equal on the ranks of one node
    process: Process
    cores: frozenset[int]


class Topology(NamedTuple):
    node_of: tuple[int, ...]  # by rank; nodes are numbered in the order of their first ranks
    nodes: tuple[tuple[int, ...], ...]
    local: Node

    @property
    def num_nodes(self) -> int:
        return len(self.nodes)


def introduce(comm: MPI.Intracomm, inherited: Topology | None, parent_rank: int) -> Member:
    """Describe this rank. Collective, unless the node is inherited."""
    node_key = _first_rank_on_node(comm) if inherited is None else inherited.node_of[parent_rank]
    return Member(node_key, this_process(), frozenset(os.sched_getaffinity(0)))


def _first_rank_on_node(comm: MPI.Intracomm) -> int:
    node_comm = comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank)
    node_group, group = node_comm.Get_group(), comm.Get_group()
    [first] = node_group.Translate_ranks([0], group)
    for handle in (node_group, group, node_comm):
        handle.Free()
    return first


def arrange(
    members: Sequence[Member], rank: int, config: CollectiveConfig, inherited: Topology | None
) -> Topology:
    real_nodes = _ranks_by_key([member.node_key for member in members])
    nodes = sorted(_divide(real_nodes, config))
    node_of = [0] * len(members)
    for index, ranks in enumerate(nodes):
        for member in ranks:
            node_of[member] = index

    neighbours = next(ranks for ranks in real_nodes if rank in ranks)
    cores = frozenset().union(*(members[neighbour].cores for neighbour in neighbours))
    oversubscribed = inherited.local.oversubscribed if inherited else len(neighbours) > len(cores)
    local_ranks = nodes[node_of[rank]]
    processes = tuple(members[member].process for member in local_ranks)
    local = Node(tuple(local_ranks), processes, oversubscribed)
    return Topology(tuple(node_of), tuple(map(tuple, nodes)), local)


def _ranks_by_key(keys: Sequence[Hashable]) -> list[list[int]]:
    ranks = defaultdict(list)
    for rank, key in enumerate(keys):
        ranks[key].append(rank)
    return list(ranks.values())


def _divide(real_nodes: list[list[int]], config: CollectiveConfig) -> list[list[int]]:
    """Cut the real nodes into the declared ones."""
    if config.num_devices is None and config.num_nodes in (None, len(real_nodes)):
        return real_nodes
    size = sum(map(len, real_nodes))
    per_node = config.num_devices or max(size // (config.num_nodes or 1), 1)
    divides_evenly = all(len(ranks) % per_node == 0 for ranks in real_nodes)
    if not divides_evenly or config.num_nodes not in (None, size // per_node):
        sizes = sorted({len(ranks) for ranks in real_nodes})
        raise ConfigError(
            f"num_devices={config.num_devices} and num_nodes={config.num_nodes} do not fit this "
            f"group: it has {size} ranks on {len(real_nodes)} node(s) of "
            f"{' or '.join(map(str, sizes))}, and a declared node must evenly divide a real one"
        )
    return [
        ranks[start : start + per_node]
        for ranks in real_nodes
        for start in range(0, len(ranks), per_node)
    ]
