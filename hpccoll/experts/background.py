"""Where the asynchronous calls of a group's managers run."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from hpccoll.engine.relay import Legs, Relay
from hpccoll.engine.work import Work
from hpccoll.experts.router import DROPPED, RoutingDecision
from hpccoll.experts.traffic.checks import check_routing
from hpccoll.experts.traffic.memory import on_host
from hpccoll.group.process_group import ProcessGroup


class Background(NamedTuple):
    """Such a call starts each collective when the one before is done, which differs by rank.

    On the program's group, ranks would then start collectives in different orders. So the calls
    get a group of their own, and take turns on it.
    """

    group: ProcessGroup
    relay: Relay


_by_group: weakref.WeakKeyDictionary[ProcessGroup, Background] = weakref.WeakKeyDictionary()


def background_of(group: ProcessGroup) -> Background:
    """Collective. All the layers of a model share one, which lives as long as `group`."""
    if group not in _by_group:
        twin = group.split(0)
        assert twin is not None
        _by_group[group] = Background(twin, Relay(group.config.progress_thread))
    return _by_group[group]


def check_in_advance(token_count: int, routing: RoutingDecision, num_experts: int) -> None:
    """A call may get its turn much later, when the other ranks already count on it."""
    check_routing(token_count, routing.expert_indices, routing.weights)
    indices = on_host(routing.expert_indices, np.int64)
    strays = np.argwhere((indices < DROPPED) | (indices >= num_experts))
    if len(strays):
        token, choice = strays[0]
        raise ValueError(
            f"expert_indices[{token}, {choice}] is {indices[token, choice]}, but expert ids run "
            f"from 0 to {num_experts - 1}, with {DROPPED} for a dropped choice"
        )


def with_result(work: Work, result: Any) -> Work:
    def legs() -> Legs:
        yield work
        return result

    return Relay().start(legs())
