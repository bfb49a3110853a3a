"""CollectiveConfig: the settings that all ranks of a group share."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

from hpccoll.config.auto import fastest_all_reduce, tree_or_ring
from hpccoll.config.document import FORMAT_VERSION, VERSION_KEY, naming_source, settings_in
from hpccoll.config.fields import FIELD_NAMES, convert_field
from hpccoll.config.files import read_document, write_document
from hpccoll.config.integers import check_at_least
from hpccoll.config.strategies import AllReduceStrategy, BroadcastStrategy, ReduceStrategy, Strategy
from hpccoll.errors import ConfigError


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
        size = check_at_least("buffer_size", buffer_size, least=0)
        ranks = check_at_least("world_size", world_size, least=1)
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
        config = cls(**settings_in(d))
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
