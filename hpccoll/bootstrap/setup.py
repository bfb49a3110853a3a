"""The collective steps that make a group: a communicator, one config, and the topology.

Duplicating the communicator is the one step at which a rank can be absent, so that wait is watched.
"""

import math
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.ending import shutdown
from hpccoll.bootstrap.launchers import library_name
from hpccoll.config import CollectiveConfig
from hpccoll.config.collective import config_from_environment
from hpccoll.diagnostics import out_of_band, trace, watchdog
from hpccoll.diagnostics.out_of_band import (
    CREATING,
    EXITING,
    OutOfBandChannel,
    PeerTable,
    Wait,
    identify,
    locate_in_world,
    name_ranks,
)
from hpccoll.diagnostics.watchdog import FIRST_QUESTION_SECONDS, LOOK_EVERY_SECONDS
from hpccoll.errors import CollectiveTimeout, ConfigError, LaunchError
from hpccoll.native import signals
from hpccoll.native.layout import FIRST_USER_TAG
from hpccoll.native.mpi import poll, world_ranks_of
from hpccoll.planning import tuning_file
from hpccoll.planning.selection import AUTO
from hpccoll.planning.tuning_file import Setting, Table, Tuning
from hpccoll.runtime import messages, scheduler
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES
from hpccoll.transport.links import Links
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


# With no group yet, ranks cannot agree on who speaks. These do, and the powers of two.
FIRST_SPEAKERS = 8

LARGEST_MPI_TAG = FIRST_USER_TAG + messages.TAG


def duplicate(comm: MPI.Intracomm, config: CollectiveConfig) -> MPI.Intracomm:
    duplicated, request = comm.Idup()

    def is_done() -> bool:
        scheduler.run_until(request.Test, None, block=False)  # peers may be waiting for other work
        return request.Test()

    try:
        if not poll(is_done, FIRST_QUESTION_SECONDS):
            arrivals = _Arrivals(comm, config)
            while not poll(is_done, LOOK_EVERY_SECONDS):
                arrivals.look()
                if signals.are_due():
                    signals.run_handlers()
    except BaseException:
        shutdown.keep_broken((duplicated, request))
        raise
    duplicated.Set_errhandler(MPI.ERRORS_RETURN)
    return duplicated


class _Arrivals:
    """A slow one. An open group that holds all its ranks can find out where they are."""

    def __init__(self, comm: MPI.Intracomm, config: CollectiveConfig) -> None:
        self._rank = rank = comm.rank
        self._speaks = rank < FIRST_SPEAKERS or rank.bit_count() == 1
        self._timeout = watchdog.limit_of(config.timeout)
        self._warn_after = watchdog.limit_of(config.warn_after)
        self._started = time.monotonic() - FIRST_QUESTION_SECONDS
        self._next_question = 0.0
        self._witness, self._witness_ranks = _find_witness(comm)

    def look(self) -> None:
        waited = time.monotonic() - self._started
        out_of_band.publish(Wait(CREATING), None)
        watchdog.attend_to_other_groups()
        if self._witness is not None and self._speaks:
            self._enquire(self._witness, waited)
        if waited >= self._timeout:
            raise CollectiveTimeout(self._describe(waited), self._absent())
        if waited >= self._warn_after:
            self._warn_after = math.inf
            if self._speaks and not any(map(self._has_come, range(self._rank))):
                watchdog.warn(self._describe(waited))

    def _enquire(self, witness: OutOfBandChannel, waited: float) -> None:
        if waited >= self._next_question:
            self._next_question = waited + out_of_band.ANSWER_SECONDS
            witness.ask_if_open(set(self._witness_ranks) - {witness.peer_table.rank})
        for rank, peer in enumerate(self._witness_ranks):
            if (wait := witness.wait_of(peer)) and wait.label == EXITING:
                raise watchdog.departure(
                    f"rank {self._rank} waits to create a group with rank {rank}, which is exiting"
                )

    def _has_come(self, rank: int) -> bool:
        wait = self._witness.wait_of(self._witness_ranks[rank]) if self._witness else None
        return rank == self._rank or (wait is not None and wait.label == CREATING)

    def _absent(self) -> list[int]:
        ranks = range(len(self._witness_ranks) if self._speaks else 0)
        return [rank for rank in ranks if not self._has_come(rank)]

    def _describe(self, waited: float) -> str:
        absent = self._absent()
        whom = name_ranks(absent) if absent else "all ranks"
        heading = f"rank {self._rank} has waited {waited:.1f} s for {whom} to create the group"
        if self._witness is None or not absent:
            return heading
        identities = self._witness.peer_table.identities_of(self._witness_ranks[r] for r in absent)
        return f"{heading}\n  absent: {locate_in_world(identities)}"


def _find_witness(comm: MPI.Intracomm) -> tuple[OutOfBandChannel | None, list[int]]:
    """Return the channel of the oldest group that has all of `comm`'s ranks, and theirs in it."""
    world_ranks = world_ranks_of(comm)
    for channel in out_of_band.open_channels():
        rank_of = {
            member.world_rank: rank for rank, member in enumerate(channel.peer_table.members)
        }
        if rank_of.keys() >= set(world_ranks):
            return channel, [rank_of[world_rank] for world_rank in world_ranks]
    return None, []


class Origin(NamedTuple):
    """Where a group comes from, beyond its communicator."""

    is_world: bool = False  # only the world takes a layout from the environment
    parent: Topology | None = None
    parent_rank: int = 0
    tuning: Tuning | None = None  # as the parent read it


class Setup(NamedTuple):
    """A duplicate of the user's communicator, and what all its ranks agree on."""

    comm: MPI.Intracomm
    config: CollectiveConfig
    topology: Topology
    tuning: Tuning | None
    peer_table: PeerTable
    trace_identity: int


def set_up(user_comm: object, config: object, origin: Origin) -> Setup:
    checked_comm = _check_comm(user_comm)
    _check_tags()
    shutdown.advance_unfinished()
    # A bad config is reported after the ranks have met, so that all of them raise it.
    proposal = _resolve(config, origin.is_world)
    time_slice = proposal if isinstance(proposal, CollectiveConfig) else CollectiveConfig()
    comm = duplicate(checked_comm, time_slice)
    try:
        member = introduce(comm, origin.parent, origin.parent_rank)
        identity = identify(MPI.COMM_WORLD.rank)
        introductions = comm.allgather(
            (hpccoll.__version__, proposal, member, identity, trace.draw_identity())
        )
        versions = {version for version, *_ in introductions}  # on which the rest depends
        if len(versions) > 1:
            raise LaunchError(f"the ranks run different hpccoll versions: {sorted(versions)}")
        _, proposals, members, identities, trace_identities = zip(*introductions, strict=True)
        agreed = _agree(proposals, comm.rank)
        arranged = arrange(members, comm.rank, agreed, origin.parent)
        measured = origin.tuning
        if agreed.tuning_file is not None and origin.parent is None:
            measured = read_together(comm, agreed.tuning_file)
    except Exception:
        comm.Free()
        raise
    return Setup(
        comm, agreed, arranged, measured, PeerTable(identities, comm.rank), trace_identities[0]
    )


def _check_comm(comm: object) -> MPI.Intracomm:
    if not isinstance(comm, MPI.Comm):
        raise TypeError(f"comm must be an mpi4py intracommunicator, not {type(comm).__name__}")
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise LaunchError("MPI is not running: it has not been initialised, or was finalised")
    if comm == MPI.COMM_NULL:
        raise ValueError("comm is MPI.COMM_NULL")
    if comm.Is_inter():
        raise TypeError("comm must be an intracommunicator, not an intercommunicator")
    return MPI.Intracomm(comm)


def _check_tags() -> None:
    """The standard promises only 32767. All ranks have the same bound, so all raise."""
    bound = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
    if bound is not None and bound < LARGEST_MPI_TAG:
        raise LaunchError(
            f"this MPI's tags end at {bound} (MPI_TAG_UB), and hpccoll needs {LARGEST_MPI_TAG}. "
            "Give tags more bits in the MPI's settings, or use another transport or another MPI"
        )


def _resolve(config: object, is_world: bool) -> CollectiveConfig | Exception:
    if config is not None and not isinstance(config, CollectiveConfig):
        return TypeError(f"config must be a CollectiveConfig, not {type(config).__name__}")
    try:
        resolved = config or config_from_environment(with_layout=is_world)
        resolved.validate()
        if resolved.progress_thread and not scheduler.allows_threads():
            raise ConfigError("progress_thread needs MPI to be started with MPI_THREAD_MULTIPLE")
    except ConfigError as error:
        return error
    return resolved


def _agree(proposals: Sequence[CollectiveConfig | Exception], rank: int) -> CollectiveConfig:
    own = proposals[rank]
    if isinstance(own, Exception):
        raise own
    for peer, theirs in enumerate(proposals):
        if isinstance(theirs, Exception):
            raise ConfigError(f"rank {peer} has a bad config: {theirs}")
        if theirs != own:
            ours, other = own.to_dict(), theirs.to_dict()
            differences = [
                f"{field} is {ours[field]!r} on rank {rank} and {other[field]!r} on rank {peer}"
                for field in ours
                if ours[field] != other[field]
            ]
            raise ConfigError(f"all ranks need the same config, but {'; '.join(differences)}")
    return own


def read_together(comm: MPI.Intracomm, path: str) -> Tuning:
    """Collective. One rank reads, so that nodes with different copies cannot choose differently."""
    outcome: Tuning | ConfigError | None = None
    if comm.rank == 0:
        try:
            outcome = tuning_file.load(path)
        except ConfigError as error:
            outcome = error
        except Exception as error:  # the other ranks are waiting to hear
            outcome = ConfigError(f"tuning_file {path}: cannot read the file: {error!r}")
    shared: Tuning | ConfigError = comm.bcast(outcome)
    if isinstance(shared, ConfigError):
        raise shared
    # If only some ranks followed the file, they would cut their messages unlike the others.
    fitting = comm.allreduce(int(library_name() == shared.setting.mpi))
    if fitting in (0, comm.size):
        return shared
    if comm.rank == 0 and library_name() == shared.setting.mpi:  # otherwise it warns of a misfit
        warnings.warn(
            f"tuning_file {path} is passed over: it was made for {shared.setting.mpi}, "
            f"which only {fitting} of the {comm.size} ranks have loaded",
            stacklevel=1,
        )
    return shared._replace(rules={})


def setting_of(topology: Topology, links: Links) -> Setting:
    return Setting(library_name(), tuple(sorted(map(len, topology.nodes))), links.shared_memory)


def table_for(tuning: Tuning, config: CollectiveConfig) -> Table:
    """Leave out the collectives whose algorithms the config decides."""
    scopes = ["local"] if len(tuning.setting.node_sizes) == 1 else ["local", "global"]

    def is_configured(collective: str) -> bool:
        if collective not in TWO_LEVEL_COLLECTIVES:
            return False
        strategies = (getattr(config, f"{scope}_{collective}") for scope in scopes)
        is_named = any(strategy not in (None, AUTO) for strategy in strategies)
        return is_named or config.tree_threshold_bytes is not None

    return Table({name: rules for name, rules in tuning.rules.items() if not is_configured(name)})


def warn_of_misfit(config: CollectiveConfig, measured: Setting, actual: Setting) -> None:
    # A file for the whole job is not expected to fit the groups over parts of it.
    if sum(actual.node_sizes) < sum(measured.node_sizes) == MPI.COMM_WORLD.size:
        return
    warnings.warn(
        f"tuning_file {config.tuning_file} is passed over: it was made for {measured}, "
        f"and this group has {actual}; run `hpccoll tune` again",
        stacklevel=1,  # one place, so that Python shows it once however many groups are made
    )
