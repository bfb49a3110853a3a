"""Predicts how long a schedule takes on a machine of two levels. docs/pricing.md has the model.

`survey` counts what a schedule asks of a machine, from the steps of a few of its ranks. That
depends on neither the message's size nor the machine's speeds, which `price` adds.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.hierarchical.levels import Nodes
from hpccoll.schedules.registry import Algorithm
from hpccoll.schedules.steps import Cut, Hop, Position, Receive, Round, Send, sources

# A schedule with more steps is a ring or talks to everyone, so all nodes are much alike.
LONG_SCHEDULE_STEPS = 256
LENGTH_BYTES = 8  # that each block takes in a bundle, besides its content


class Work(NamedTuple):
    """One round of one rank. Each level counts its busier direction, and data is in chunks."""

    local_messages: int
    local_chunks: int
    network_messages: int
    network_chunks: int
    reduced_chunks: int


class Load(NamedTuple):
    """All of one rank's rounds, and the chunks that they put on its node's link."""

    rounds: Counter[Work]
    chunks_out: int
    chunks_in: int


class Survey(NamedTuple):
    algorithm: Algorithm
    chunk_count: int

    paths: list[Counter[Work]]
    """Chains of rounds in which each waits for the one before. The dearest is the critical path."""

    ranks: list[Counter[Work]]
    """The rounds of each kind of rank that was seen."""

    link_chunks: int
    """What the busiest node's link carries in its busier direction."""

    link_sharers: float
    """How many ranks' worth of traffic that is."""

    @property
    def reach(self) -> int:
        """The longest chain of rounds, or the most messages that one rank has in a round."""
        chain = max(rounds.total() for rounds in self.paths)
        works = [work for rounds in self.ranks for work in rounds]
        return max([chain, *(work.local_messages + work.network_messages for work in works)])


def survey(algorithm: Algorithm, nodes: Nodes, root: int = 0, arity: int = 2) -> Survey:
    """Look at the nodes next to the root's, half way round and furthest from it."""
    return _Surveyor(algorithm, nodes, root, arity).survey()


class _Surveyor:
    def __init__(self, algorithm: Algorithm, nodes: Nodes, root: int, arity: int) -> None:
        self._algorithm = algorithm
        self._nodes = nodes
        self._node_of = {rank: index for index, node in enumerate(nodes) for rank in node}
        self._size = len(self._node_of)
        self._root = root
        self._arity = arity
        self._rounds: dict[int, list[Round]] = {}
        self._works: dict[int, list[Work]] = {}
        self._loads: dict[int, Load] = {}

    def survey(self) -> Survey:
        count, home = len(self._nodes), self._node_of[self._root]
        if self._is_long(self._root):
            sample = [self._nodes[home]]
            ends = {self._root, sample[0][-1]}
        else:
            distances = {0, 1, 2, count // 2, count - 2, count - 1}
            sample = [self._nodes[index] for index in {(home + far) % count for far in distances}]
            ends = {(self._root + far) % self._size for far in (0, 1, self._size // 2, -1)}
        link_chunks, link_sharers = max(map(self._link_use, sample))
        ranks: list[Counter[Work]] = []
        for load in self._loads.values():
            if load.rounds not in ranks:
                ranks.append(load.rounds)
        paths = [Counter(self._path_to(rank)) for rank in ends]
        chunk_count = self._algorithm.chunk_count(self._size) if self._size > 1 else 1
        return Survey(self._algorithm, chunk_count, paths, ranks, link_chunks, link_sharers)

    def _link_use(self, node: Sequence[int]) -> tuple[int, float]:
        # The ranks at the ends are special in rings and chains.
        loads = [*self._loads_of(node[1:-1]), *map(self._load, {node[0], node[-1]})]
        outwards = [load.chunks_out for load in loads]
        inwards = [load.chunks_in for load in loads]
        busier = max(outwards, inwards, key=sum)
        return sum(busier), sum(busier) / max(busier) if any(busier) else 1.0

    def _loads_of(self, ranks: Sequence[int]) -> list[Load]:
        """Ranks that lie between two with the same load are taken to have it too."""
        if not ranks:
            return []
        first = self._load(ranks[0])
        if first == self._load(ranks[-1]):
            return [first] * len(ranks)
        middle = len(ranks) // 2
        return self._loads_of(ranks[:middle]) + self._loads_of(ranks[middle:])

    def _path_to(self, rank: int) -> Iterator[Work]:
        """Walk back from the end of `rank`'s schedule, by way of each round's first sender."""
        index = len(self._rounds_of(rank)) - 1
        is_long = self._is_long(rank)
        while index >= 0:
            steps, work = self._rounds_of(rank)[index], self._works_of(rank)[index]
            # In a long schedule's exchanges, the sender has come no further than this rank.
            in_step = is_long and isinstance(steps[0], Send) and not isinstance(steps[-1], Send)
            sender = None if in_step else next(_senders(steps, rank), None)
            if sender is not None:
                index = self._sending_round(sender, rank, index)
                rank, is_long = sender, self._is_long(sender)
                sending = self._works_of(rank)[index]._replace(reduced_chunks=0)
                work = Work(*map(max, work, sending))
            yield work
            index -= 1

    def _sending_round(self, sender: int, receiver: int, receiving_round: int) -> int:
        earlier = self._rounds_of(receiver)[:receiving_round]
        taken = sum(peer == sender for steps in earlier for peer in _senders(steps, receiver))
        sending_rounds = [
            index
            for index, steps in enumerate(self._rounds_of(sender))
            for step in steps
            if isinstance(step, Send) and step.peer == receiver
        ]
        return sending_rounds[taken]

    def _is_long(self, rank: int) -> bool:
        return sum(map(len, self._rounds_of(rank))) > LONG_SCHEDULE_STEPS

    def _rounds_of(self, rank: int) -> list[Round]:
        if rank not in self._rounds:
            position = Position(rank, self._size, self._root, self._arity)
            self._rounds[rank] = self._algorithm.schedule(position).rounds
        return self._rounds[rank]

    def _works_of(self, rank: int) -> list[Work]:
        if rank not in self._works:
            self._count(rank)
        return self._works[rank]

    def _load(self, rank: int) -> Load:
        if rank not in self._loads:
            self._loads[rank] = self._count(rank)
        return self._loads[rank]

    def _count(self, rank: int) -> Load:
        node_of, home = self._node_of, self._node_of[rank]
        works = self._works[rank] = []
        chunks_out = chunks_in = 0
        for steps in self._rounds_of(rank):
            local_out: set[range] = set()  # shared memory takes a payload once for all readers
            local_in: list[int] = []
            network_out: list[int] = []
            network_in: list[int] = []
            reduced = 0
            for step in steps:
                chunks = len(step.chunks)
                if isinstance(step, Send):
                    if node_of[step.peer] == home:
                        local_out.add(step.chunks)
                    else:
                        network_out.append(chunks)
                    continue
                for peer in sources(step, rank):
                    (local_in if node_of[peer] == home else network_in).append(chunks)
                if not isinstance(step, Receive):  # a copy costs as much as one addition
                    reduced += chunks * max(len(step.ranks) - 1, 1)
            sent, received = sum(network_out), sum(network_in)
            chunks_out += sent
            chunks_in += received
            work = Work(
                max(len(local_out), len(local_in)),
                max(sum(map(len, local_out)), sum(local_in)),
                max(len(network_out), len(network_in)),
                max(sent, received),
                reduced,
            )
            works.append(work)
        return Load(Counter(works), chunks_out, chunks_in)


def _senders(steps: Round, rank: int) -> Iterator[int]:
    for step in steps:
        if not isinstance(step, Send):
            yield from sources(step, rank)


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


def price(
    survey: Survey, nbytes: int, machine: Machine, segment_bytes: int, channels: int
) -> float:
    """Seconds until the last rank has finished, with up to `channels` segments under way."""
    algorithm = survey.algorithm
    if algorithm.hops is None:
        return _price_rounds(survey, nbytes, machine, segment_bytes, channels)
    block_bytes = nbytes / survey.chunk_count
    if block_bytes <= algorithm.short_bytes:
        return _price_hops(algorithm.hops, LENGTH_BYTES + block_bytes, machine)
    rounds = _price_rounds(survey, nbytes, machine, segment_bytes, channels)
    return _price_hops(algorithm.hops, LENGTH_BYTES, machine) + rounds


def _price_hops(hops_of: Callable[[int], list[Hop]], block_bytes: float, machine: Machine) -> float:
    """Go by a relay of the first rank's node. All of that node's relays share its link."""
    relays = hops_of(0)[0].sent
    shared = machine.network._replace(bandwidth=machine.network.bandwidth / len(relays))
    links, seconds = (machine.local, shared, machine.local), 0.0
    for hop, link in zip(hops_of(min(relays)), links, strict=True):
        pairs = [each for bundle in hop.sent.values() for each in bundle]
        blocks = sum(len(sources) * len(targets) for sources, targets in pairs)
        seconds += _transfer_seconds(link, max(map(len, hop)), blocks * block_bytes)
    return seconds


def _price_rounds(
    survey: Survey, nbytes: int, machine: Machine, segment_bytes: int, channels: int
) -> float:
    """The first segment takes the critical path.

    The others follow at the pace of the busiest link or rank, or as fast as channels come free.
    """
    if survey.algorithm.cut is Cut.PIECES:  # a segment has a piece of every block
        segment_bytes *= survey.chunk_count
    segments = max(math.ceil(nbytes / segment_bytes), 1)
    rates = _Rates(machine, nbytes / segments / survey.chunk_count, survey)

    on_link = survey.link_chunks * rates.chunk_bytes / machine.network.bandwidth
    on_core = _dearest(survey.ranks, rates.busy_seconds)
    in_schedule = _dearest(survey.ranks, rates.elapsed_seconds)
    first = max(_dearest(survey.paths, rates.elapsed_seconds), in_schedule, on_link)
    # Where every result needs every rank, no channel starts a segment until its last is through.
    on_channel = first if COLLECTIVES[survey.algorithm.collective].synchronises else in_schedule
    return first + (segments - 1) * max(on_link, on_core, on_channel / channels)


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
