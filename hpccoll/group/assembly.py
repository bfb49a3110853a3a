"""Waits for all ranks to come and make a group. That is the one step at which any can be absent."""

import math
import time

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.engine import scheduler, shutdown, side_channel, signals, watch
from hpccoll.engine.polling import poll
from hpccoll.engine.reports import CREATING, EXITING, Wait
from hpccoll.engine.roster import locate_in_world, name_ranks
from hpccoll.engine.side_channel import SideChannel
from hpccoll.engine.vigil import FIRST_QUESTION_SECONDS, LOOK_EVERY_SECONDS
from hpccoll.engine.world_ranks import world_ranks_of
from hpccoll.errors import CollectiveTimeout

# With no group yet, ranks cannot agree on who speaks. These do, and the powers of two.
FIRST_SPEAKERS = 8


def duplicate(comm: MPI.Intracomm, config: CollectiveConfig) -> MPI.Intracomm:
    duplicated, request = comm.Idup()

    def is_done() -> bool:
        scheduler.run_until(request.Test, None, block=False)  # peers may be waiting for other work
        return request.Test()

    try:
        if not poll(is_done, FIRST_QUESTION_SECONDS):
            assembly = _Assembly(comm, config)
            while not poll(is_done, LOOK_EVERY_SECONDS):
                assembly.look()
                if signals.are_due():
                    signals.run_handlers()
    except BaseException:
        shutdown.keep_broken((duplicated, request))
        raise
    duplicated.Set_errhandler(MPI.ERRORS_RETURN)
    return duplicated


class _Assembly:
    """A slow one. An open group that holds all its ranks can find out where they are."""

    def __init__(self, comm: MPI.Intracomm, config: CollectiveConfig) -> None:
        self._rank = rank = comm.rank
        self._speaks = rank < FIRST_SPEAKERS or rank.bit_count() == 1
        self._timeout = watch.limit_of(config.timeout)
        self._warn_after = watch.limit_of(config.warn_after)
        self._started = time.monotonic() - FIRST_QUESTION_SECONDS
        self._next_question = 0.0
        self._witness, self._witness_ranks = _find_witness(comm)

    def look(self) -> None:
        waited = time.monotonic() - self._started
        side_channel.publish(Wait(CREATING), None)
        watch.attend_to_other_groups()
        if self._witness is not None and self._speaks:
            self._enquire(self._witness, waited)
        if waited >= self._timeout:
            raise CollectiveTimeout(self._describe(waited), self._absent())
        if waited >= self._warn_after:
            self._warn_after = math.inf
            if self._speaks and not any(map(self._has_come, range(self._rank))):
                watch.warn(self._describe(waited))

    def _enquire(self, witness: SideChannel, waited: float) -> None:
        if waited >= self._next_question:
            self._next_question = waited + side_channel.ANSWER_SECONDS
            witness.ask_if_open(set(self._witness_ranks) - {witness.roster.rank})
        for rank, peer in enumerate(self._witness_ranks):
            if (wait := witness.wait_of(peer)) and wait.label == EXITING:
                raise watch.departure(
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
        identities = self._witness.roster.identities_of(self._witness_ranks[r] for r in absent)
        return f"{heading}\n  absent: {locate_in_world(identities)}"


def _find_witness(comm: MPI.Intracomm) -> tuple[SideChannel | None, list[int]]:
    """Return the channel of the oldest group that has all of `comm`'s ranks, and theirs in it."""
    world_ranks = world_ranks_of(comm)
    for channel in side_channel.open_channels():
        rank_of = {member.world_rank: rank for rank, member in enumerate(channel.roster.members)}
        if rank_of.keys() >= set(world_ranks):
            return channel, [rank_of[world_rank] for world_rank in world_ranks]
    return None, []
