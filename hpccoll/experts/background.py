"""Where the asynchronous calls of a group's managers run."""

import weakref
from typing import Any, NamedTuple

from hpccoll.group.process_group import ProcessGroup
from hpccoll.runtime.relay import Legs, Relay
from hpccoll.runtime.work import Work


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
        twin._state.endpoint.is_relayed_on = True
        _by_group[group] = Background(twin, Relay(group.config.progress_thread))
    return _by_group[group]


def with_result(work: Work, result: Any) -> Work:
    def legs() -> Legs:
        yield work
        return result

    return Relay().start(legs())
