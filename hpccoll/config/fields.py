"""What each field of a configuration accepts."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from hpccoll.config import values
from hpccoll.config.strategies import AllReduceStrategy, BroadcastStrategy, ReduceStrategy, Strategy
from hpccoll.errors import ConfigError


@dataclass(frozen=True)
class _Rule:
    convert: Callable[[object], object]
    expected: str
    means_none: Callable[[object], bool] | None = None

    def or_none(self, means_none: Callable[[object], bool]) -> "_Rule":
        return replace(self, expected=f"{self.expected}, or None", means_none=means_none)


def _one_of(strategies: type[Strategy]) -> _Rule:
    return _Rule(lambda value: strategies(str(value)), f"one of {', '.join(strategies)}")


_COUNT = _Rule(values.to_positive_count, "a whole number of at least 1")
_SIZE = _Rule(values.to_size, "a whole number of bytes, at least 0, such as 4096 or '1 MiB'")
_DELAY = _Rule(values.to_seconds, "a time of at least 0, such as 90, '30s' or '5min'")
_DEADLINE = _Rule(values.to_positive_seconds, "a time above 0, such as 90, '30s' or '5min'")
_FLAG = _Rule(values.to_flag, "true or false")
_PATH = _Rule(values.to_path, "a path")

_RULES = {
    "num_devices": _COUNT.or_none(values.means_auto),
    "num_nodes": _COUNT.or_none(values.means_auto),
    "local_all_reduce": _one_of(AllReduceStrategy),
    "local_reduce": _one_of(ReduceStrategy),
    "local_broadcast": _one_of(BroadcastStrategy),
    "global_all_reduce": _one_of(AllReduceStrategy).or_none(values.means_none),
    "global_reduce": _one_of(ReduceStrategy).or_none(values.means_none),
    "global_broadcast": _one_of(BroadcastStrategy).or_none(values.means_none),
    "tree_threshold_bytes": _SIZE.or_none(values.means_auto),
    "tree_arity": _COUNT,
    "timeout": _DEADLINE.or_none(values.means_forever),
    "warn_after": _DELAY.or_none(values.means_forever),
    "shared_memory": _FLAG,
    "cuda_aware": _FLAG.or_none(values.means_auto),
    "progress_thread": _FLAG,
    "tuning_file": _PATH.or_none(values.means_none),
}

FIELD_NAMES = tuple(_RULES)


def convert_field(name: str, given: object) -> object:
    """Return the stored form of a field's value, or raise ConfigError naming the field."""
    rule = _RULES[name]
    try:
        value = values.to_builtin(given)
        if rule.means_none is not None and rule.means_none(value):
            return None
        return rule.convert(value)
    except ValueError:
        raise ConfigError(f"{name} must be {rule.expected}; got {given!r}") from None
