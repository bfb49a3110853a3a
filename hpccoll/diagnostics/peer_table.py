"""Who a group's ranks are, so that a message can say where to look."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MOST_RANKS_NAMED = 16
MOST_HOSTS_NAMED = 8


class Identity(NamedTuple):
    """Names a process in the same way in all of its groups."""

    world_rank: int
    host: str
    pid: int = 0
    pid_scope: object = None  # equal where a pid means the same process; None if unknown


def identify(world_rank: int) -> Identity:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            scope = (boot.read(), os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        scope = None
    return Identity(world_rank, socket.gethostname(), os.getpid(), scope)


class PeerTable:
    def __init__(self, members: Sequence[Identity], rank: int) -> None:
        self.members = members
        self.rank = rank
        self.peers = frozenset(range(len(members))) - {rank}
        self._rank_of = {member: index for index, member in enumerate(members)}

    def ranks_of(self, identities: Iterable[Identity]) -> set[int]:
        """Leave out those that are not members."""
        return {self._rank_of[each] for each in identities if each in self._rank_of}

    def identities_of(self, ranks: Iterable[int]) -> frozenset[Identity]:
        return frozenset(self.members[rank] for rank in ranks)

    def locate(self, ranks: Iterable[int]) -> str:
        """Return, for example, "ranks 2, 3 (world ranks 6, 7) on n2"."""
        phrases = []
        for host, neighbours in _by_host((self.members[rank], rank) for rank in ranks).items():
            world_ranks = [self.members[rank].world_rank for rank in neighbours]
            alias = "" if world_ranks == neighbours else f" (world {name_ranks(world_ranks)})"
            phrases.append(f"{name_ranks(neighbours)}{alias} on {host}")
        return _join_hosts(phrases)

    def has_died(self, rank: int) -> bool:
        """Only a death on this machine can be seen."""
        own, peer = self.members[self.rank], self.members[rank]
        if own.pid_scope is None or (own.pid_scope, own.host) != (peer.pid_scope, peer.host):
            return False
        return not os.path.exists(f"/proc/{peer.pid}") and os.path.exists(f"/proc/{own.pid}")


def locate_in_world(identities: Iterable[Identity]) -> str:
    hosts = _by_host((each, each.world_rank) for each in identities)
    return _join_hosts([f"world {name_ranks(ranks)} on {host}" for host, ranks in hosts.items()])


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    named = ", ".join(map(str, ordered[:MOST_RANKS_NAMED]))
    if len(ordered) > MOST_RANKS_NAMED:
        named += f" and {len(ordered) - MOST_RANKS_NAMED} more"
    return f"rank {named}" if len(ordered) == 1 else f"ranks {named}"


def _by_host(numbered: Iterable[tuple[Identity, int]]) -> dict[str, list[int]]:
    hosts = defaultdict(list)
    for identity, number in sorted(numbered, key=lambda pair: pair[1]):
        hosts[identity.host].append(number)
    return hosts


def _join_hosts(phrases: Sequence[str]) -> str:
    unnamed = len(phrases) - MOST_HOSTS_NAMED
    rest = [f"others on {unnamed} more host(s)"] if unnamed > 0 else []
    return "; ".join([*phrases[:MOST_HOSTS_NAMED], *rest])
