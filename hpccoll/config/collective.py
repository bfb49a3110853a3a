"""CollectiveConfig: the settings that all ranks of a group share, and where they come from."""

import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from hpccoll.config import values
from hpccoll.config.files import (
    VERSION_KEY,
    check_version,
    naming_source,
    read_document,
    write_document,
)
from hpccoll.config.strategies import (
    AllReduceStrategy,
    BroadcastStrategy,
    ReduceStrategy,
    Strategy,
    fastest_all_reduce,
    tree_or_ring,
)
from hpccoll.config.values import find_name, is_misspelling, nearest_name
from hpccoll.errors import ConfigError

FORMAT_VERSION = 1


@dataclass(frozen=True)
class CollectiveConfig:
    """The settings of a process group.

    Values are stored in one form however they were written: "30s" and `timedelta(seconds=30)`
    both become 30.0. A bad value is kept as it is, for `validate` to report.

    Attributes:
        num_devices: Ranks on each node. None discovers it.
        num_nodes: Nodes in the group. None discovers it.
        local_all_reduce, local_reduce, local_broadcast: The strategy inside a node.
        global_all_reduce, global_reduce, global_broadcast: The strategy between nodes.
            None is auto.
        tree_threshold_bytes: If set, auto means tree below this size and ring from it up.
        tree_arity: Children of each tree node.
        timeout: Seconds that a rank waits without progress before failing. None is for ever.
        warn_after: Seconds before a waiting rank says whom it waits for. None is never.
        shared_memory: False sends everything through MPI.
        cuda_aware: Whether MPI takes device memory. None detects it.
        progress_thread: Whether to advance unfinished work in the background.
        tuning_file: The path of a file of measured choices, from `hpccoll tune`.
    """

    num_devices: int | None = None
    num_nodes: int | None = None
    local_all_reduce: AllReduceStrategy = AllReduceStrategy.AUTO
    local_reduce: ReduceStrategy = ReduceStrategy.AUTO
    local_broadcast: BroadcastStrategy = BroadcastStrategy.AUTO
    global_all_reduce: AllReduceStrategy | None = None
    global_reduce: ReduceStrategy | None = None
    global_broadcast: BroadcastStrategy | None = None
    tree_threshold_bytes: int | None = None
    tree_arity: int = 2
    timeout: float | None = 1800.0
    warn_after: float | None = 60.0
    shared_memory: bool = True
    cuda_aware: bool | None = None
    progress_thread: bool = False
    tuning_file: str | None = None

    if TYPE_CHECKING:
        # The constructor takes more types than the fields hold, which a dataclass cannot say.
        def __init__(
            self,
            num_devices: SupportsIndex | str | None = ...,
            num_nodes: SupportsIndex | str | None = ...,
            local_all_reduce: str = ...,
            local_reduce: str = ...,
            local_broadcast: str = ...,
            global_all_reduce: str | None = ...,
            global_reduce: str | None = ...,
            global_broadcast: str | None = ...,
            tree_threshold_bytes: SupportsIndex | str | None = ...,
            tree_arity: SupportsIndex | str = ...,
            timeout: float | timedelta | str | None = ...,
            warn_after: float | timedelta | str | None = ...,
            shared_memory: bool | str = ...,
            cuda_aware: bool | str | None = ...,
            progress_thread: bool | str = ...,
            tuning_file: str | os.PathLike[str] | None = ...,
        ) -> None: ...

    def __post_init__(self) -> None:
        for name in FIELD_NAMES:
            with suppress(ConfigError):
                object.__setattr__(self, name, convert_field(name, getattr(self, name)))

    @classmethod
    def single_node(cls, num_devices: SupportsIndex) -> Self:
        """Declare one node of `num_devices` ranks."""
        return cls.multi_node(num_devices, num_nodes=1)

    @classmethod
    def multi_node(cls, num_devices: SupportsIndex, num_nodes: SupportsIndex) -> Self:
        """Declare `num_nodes` nodes of `num_devices` ranks each."""
        return cls(num_devices=num_devices, num_nodes=num_nodes)

    def validate(self) -> None:
        """Raise ConfigError, naming the field, if a value is bad."""
        for name in FIELD_NAMES:
            convert_field(name, getattr(self, name))

    def select_all_reduce(
        self, buffer_size: SupportsIndex, world_size: SupportsIndex
    ) -> AllReduceStrategy:
        """Return what a one-node group of `world_size` ranks runs on `buffer_size` bytes."""
        size = values.check_at_least("buffer_size", buffer_size, least=0)
        ranks = values.check_at_least("world_size", world_size, least=1)
        self.validate()
        if self.local_all_reduce is not AllReduceStrategy.AUTO:
            return self.local_all_reduce
        if self.tree_threshold_bytes is None:
            return AllReduceStrategy(fastest_all_reduce(size, ranks, self.shared_memory))
        return AllReduceStrategy(tree_or_ring(size, self.tree_threshold_bytes))

    def to_dict(self) -> dict[str, Any]:
        """Return every field, as plain numbers, strings, booleans and None."""
        settings = {}
        for name in FIELD_NAMES:
            value = getattr(self, name)
            settings[name] = value.value if isinstance(value, Strategy) else value
        return settings

    @classmethod
    def from_dict(cls, d: Mapping[str, object]) -> Self:
        """Return the validated configuration in a mapping. Missing keys take their defaults."""
        if not isinstance(d, Mapping):
            raise TypeError(f"from_dict takes a mapping, not {type(d).__name__}")
        config = cls(**_settings_in(d))
        config.validate()
        return config

    def save(self, path: str | os.PathLike[str]) -> None:
        """Validate, then write a .json or .toml file atomically."""
        self.validate()
        with naming_source(path):
            write_document(path, {VERSION_KEY: FORMAT_VERSION, **self.to_dict()})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the validated configuration in a .json or .toml file."""
        with naming_source(path):
            return cls.from_dict(read_document(path))


@dataclass(frozen=True)
class _Rule:
    """What a field accepts."""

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
_KEYS = (*FIELD_NAMES, VERSION_KEY)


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


def _settings_in(document: Mapping[str, object]) -> dict[str, Any]:
    """Return the document's values under their fields' names, having checked its keys."""
    # The version comes first, as it explains the unknown keys of a newer file.
    for key, value in document.items():
        if find_name(str(key), _KEYS) == VERSION_KEY:
            check_version(value, FORMAT_VERSION)

    key_of: dict[str, str] = {}
    for key, value in document.items():
        name = find_name(str(key), _KEYS)
        if name is None:
            raise ConfigError(_describe_unknown(key, value))
        if name in key_of:
            raise ConfigError(f"{name} is given twice, as {key_of[name]!r} and as {key!r}")
        key_of[name] = key
    return {name: document[key] for name, key in key_of.items() if name != VERSION_KEY}


def _describe_unknown(key: str, value: object) -> str:
    if isinstance(value, Mapping):
        return f"unknown section {key!r}; settings go at the top level"
    return f"unknown key {key!r}; the nearest known key is {nearest_name(str(key), _KEYS)!r}"


TRACE_VARIABLE = "HPCCOLL_TRACE"
_PREFIX = "HPCCOLL_"
_FILE_NAME = "config"
_NAMES = (_FILE_NAME, *FIELD_NAMES)
_QUOTES = ("'", '"')


def config_from_environment(*, with_layout: bool) -> CollectiveConfig:
    """Read the file in HPCCOLL_CONFIG, then the HPCCOLL_<FIELD> variables on top of it.

    A layout describes the whole job, so a group over other ranks passes `with_layout=False`.
    """
    variables = _find_variables()

    config = CollectiveConfig()
    file_variable = variables.pop(_FILE_NAME, None)
    if file_variable is not None:
        with naming_source(file_variable):
            config = CollectiveConfig.load(_value_of(file_variable))

    overrides: dict[str, Any] = {}
    for name, variable in variables.items():
        with naming_source(variable):
            overrides[name] = convert_field(name, _value_of(variable))
    if not with_layout:
        overrides.update(num_devices=None, num_nodes=None)
    return replace(config, **overrides)


def trace_directory() -> str:
    """Return where to record calls, or "". It is no field, since ranks need not agree on it."""
    return _value_of(TRACE_VARIABLE) if TRACE_VARIABLE in os.environ else ""


def _find_variables() -> dict[str, str]:
    """Return the variable that sets each name, for the names that are set."""
    variables: dict[str, str] = {}
    for variable in sorted(os.environ):
        if not variable.upper().startswith(_PREFIX) or not _value_of(variable):
            continue
        typed = variable[len(_PREFIX) :]
        name = find_name(typed, _NAMES)
        if name is None:
            _warn_if_misspelt(variable, typed)
        elif name in variables:
            raise ConfigError(f"{name} is set twice, by {variables[name]} and by {variable}")
        else:
            variables[name] = variable
    return variables


def _value_of(variable: str) -> str:
    # Env files and job scripts pass on quotes, spaces and carriage returns that a shell drops.
    text = os.environ[variable].strip()
    if text.startswith(_QUOTES) and text.endswith(text[0]):
        return text[1:-1].strip()
    return text


def _warn_if_misspelt(variable: str, typed: str) -> None:
    # Other variables share the prefix: HPCCOLL_CACHE_DIR, say, or a site's HPCCOLL_ROOT.
    nearest = nearest_name(typed, (*_NAMES, TRACE_VARIABLE.removeprefix(_PREFIX)))
    if variable != TRACE_VARIABLE and is_misspelling(typed, nearest):
        message = f"{variable} is ignored; did you mean {_PREFIX}{nearest.upper()}?"
        warnings.warn(message, stacklevel=1)
