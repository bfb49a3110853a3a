"""Predicts a surveyed schedule's time on a machine of two levels. docs/pricing.md has the model."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.cost.survey import Survey, Work
from hpccoll.schedules.steps import Cut


class Link(NamedTuple):
    """A rank's connection to the others, on which it can send and receive at once."""

    latency: float  # seconds
    bandwidth: float  # bytes per second, in each direction
    gap: float = 0.0  # seconds that each message keeps a rank busy


class Machine(NamedTuple):
    """The defaults are round figures for a current server and a 100 Gbit/s network."""

    local: Link = Link(latency=0.5e-6, bandwidth=10e9, gap=0.1e-6)
    """Between the ranks of a node. Each rank has this bandwidth to itself."""

    network: Link = Link(latency=2e-6, bandwidth=10e9, gap=0.5e-6)
    """Between nodes. A node's ranks share this bandwidth."""

    reduce_bandwidth: float = 15e9
    """The bytes per second that a rank can add to its own."""


def price(survey: Survey, nbytes: int, machine: Machine, segment_bytes: int, lanes: int) -> float:
    """Seconds until the last rank has finished, with up to `lanes` segments under way at once.

    The first segment takes the critical path. The others follow at the pace of the busiest link or
    the busiest rank, or as fast as lanes come free.
    """
    if survey.algorithm.cut is Cut.PIECES:  # a segment has a piece of every block
        segment_bytes *= survey.chunk_count
    segments = max(math.ceil(nbytes / segment_bytes), 1)
    rates = _Rates(machine, nbytes / segments / survey.chunk_count, survey)

    on_link = survey.link_chunks * rates.chunk_bytes / machine.network.bandwidth
    on_core = _dearest(survey.ranks, rates.busy_seconds)
    in_schedule = _dearest(survey.ranks, rates.elapsed_seconds)
    first = max(_dearest(survey.paths, rates.elapsed_seconds), in_schedule, on_link)
    # Where every result needs every rank, no lane starts a segment until its last is through.
    on_lane = first if COLLECTIVES[survey.algorithm.collective].synchronises else in_schedule
    return first + (segments - 1) * max(on_link, on_core, on_lane / lanes)


def _dearest(choices: list[Counter[Work]], seconds: Callable[[Work], float]) -> float:
    return max(sum(count * seconds(work) for work, count in rounds.items()) for rounds in choices)


class _Rates(NamedTuple):
    machine: Machine
    chunk_bytes: float
    survey: Survey

    def busy_seconds(self, work: Work) -> float:
        """What a round takes of its rank's core."""
        local, network, _ = self.machine
        gaps = work.local_messages * local.gap + work.network_messages * network.gap
        copying = work.local_chunks * self.chunk_bytes / local.bandwidth
        return gaps + copying + self._reducing_seconds(work)

    def elapsed_seconds(self, work: Work) -> float:
        """How long a round lasts once its peers are ready. The two levels overlap."""
        local_bytes = work.local_chunks * self.chunk_bytes
        with_neighbours = work.network_chunks * self.survey.link_sharers
        at_most = max(self.survey.link_chunks, work.network_chunks)
        link_bytes = min(with_neighbours, at_most) * self.chunk_bytes
        inside = _transfer_seconds(self.machine.local, work.local_messages, local_bytes)
        across = _transfer_seconds(self.machine.network, work.network_messages, link_bytes)
        return max(inside, across) + self._reducing_seconds(work)

    def _reducing_seconds(self, work: Work) -> float:
        return work.reduced_chunks * self.chunk_bytes / self.machine.reduce_bandwidth


def _transfer_seconds(link: Link, messages: int, nbytes: float) -> float:
    if messages == 0:
        return 0.0
    return link.latency + (messages - 1) * link.gap + nbytes / link.bandwidth
