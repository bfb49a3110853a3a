"""The collective steps that make a group: a communicator, one config, and the topology."""

from collections.abc import Sequence
from typing import NamedTuple

from mpi4py import MPI

import hpccoll
from hpccoll.config import CollectiveConfig
from hpccoll.config.environment import config_from_environment
from hpccoll.engine import neighbours, scheduler, shutdown, trace
from hpccoll.engine.layout import FIRST_USER_TAG
from hpccoll.engine.roster import Roster, identify
from hpccoll.errors import ConfigError, LaunchError
from hpccoll.group import assembly, topology, tuning
from hpccoll.group.topology import Topology
from hpccoll.group.tuning_file import Tuning

LARGEST_MPI_TAG = FIRST_USER_TAG + neighbours.TAG


class Origin(NamedTuple):
    """Where a group comes from, beyond its communicator."""

    is_world: bool = False  # only the world takes a layout from the environment
    parent: Topology | None = None
    parent_rank: int = 0
    tuning: Tuning | None = None  # as the parent read it


class Foundation(NamedTuple):
    """A duplicate of the user's communicator, and what all its ranks agree on."""

    comm: MPI.Intracomm
    config: CollectiveConfig
    topology: Topology
    tuning: Tuning | None
    roster: Roster
    trace_identity: int


def found(user_comm: object, config: object, origin: Origin) -> Foundation:
    checked_comm = _check_comm(user_comm)
    _check_tags()
    shutdown.advance_unfinished()
    # A bad config is reported after the ranks have met, so that all of them raise it.
    proposal = _resolve(config, origin.is_world)
    patience = proposal if isinstance(proposal, CollectiveConfig) else CollectiveConfig()
    comm = assembly.duplicate(checked_comm, patience)
    try:
        member = topology.introduce(comm, origin.parent, origin.parent_rank)
        identity = identify(MPI.COMM_WORLD.rank)
        introductions = comm.allgather(
            (hpccoll.__version__, proposal, member, identity, trace.draw_identity())
        )
        versions = {version for version, *_ in introductions}  # on which the rest depends
        if len(versions) > 1:
            raise LaunchError(f"the ranks run different hpccoll versions: {sorted(versions)}")
        _, proposals, members, identities, trace_identities = zip(*introductions, strict=True)
        agreed = _agree(proposals, comm.rank)
        arranged = topology.arrange(members, comm.rank, agreed, origin.parent)
        measured = origin.tuning
        if agreed.tuning_file is not None and origin.parent is None:
            measured = tuning.read_together(comm, agreed.tuning_file)
    except Exception:
        comm.Free()
        raise
    return Foundation(
        comm, agreed, arranged, measured, Roster(identities, comm.rank), trace_identities[0]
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
