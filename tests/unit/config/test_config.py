"""CollectiveConfig as made in code."""

import ast
import dataclasses
import inspect
import math
import pickle
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from hpccoll.config import AllReduceStrategy, BroadcastStrategy, CollectiveConfig, ReduceStrategy
from hpccoll.errors import ConfigError

DEFAULTS = {
    "num_devices": None,
    "num_nodes": None,
    "local_all_reduce": "auto",
    "local_reduce": "auto",
    "local_broadcast": "auto",
    "global_all_reduce": None,
    "global_reduce": None,
    "global_broadcast": None,
    "tree_threshold_bytes": None,
    "tree_arity": 2,
    "timeout": 1800.0,
    "warn_after": 60.0,
    "shared_memory": True,
    "cuda_aware": None,
    "progress_thread": False,
    "tuning_file": None,
}


def test_to_dict_gives_every_default_as_a_plain_value():
    settings = CollectiveConfig().to_dict()
    assert settings == DEFAULTS
    assert settings == dataclasses.asdict(CollectiveConfig())
    assert type(settings["local_reduce"]) is str


def test_the_signature_for_type_checkers_lists_the_fields_in_order():
    nodes = ast.walk(ast.parse(inspect.getsource(CollectiveConfig)))
    declared = next(node for node in nodes if getattr(node, "name", None) == "__init__")
    fields = [field.name for field in dataclasses.fields(CollectiveConfig)]
    assert [argument.arg for argument in declared.args.args] == ["self", *fields]


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("num_devices", np.int32(4), 4),
        ("num_devices", "Auto", None),
        ("num_nodes", " 2 ", 2),
        ("local_all_reduce", "Recursive-Doubling", AllReduceStrategy.RECURSIVE_DOUBLING),
        ("local_all_reduce", "double tree", AllReduceStrategy.DOUBLE_TREE),
        ("local_all_reduce", "OneShot", AllReduceStrategy.ONE_SHOT),
        ("local_reduce", AllReduceStrategy.RING, ReduceStrategy.RING),
        ("local_broadcast", "DIRECT", BroadcastStrategy.DIRECT),
        ("global_all_reduce", "auto", AllReduceStrategy.AUTO),
        ("global_reduce", "None", None),
        ("global_broadcast", "tree", BroadcastStrategy.TREE),
        ("tree_threshold_bytes", "1 MiB", 2**20),
        ("tree_threshold_bytes", 1e6, 10**6),
        ("tree_threshold_bytes", 0, 0),
        ("tree_arity", 1, 1),
        ("timeout", 30, 30.0),
        ("timeout", "5min", 300.0),
        ("timeout", timedelta(milliseconds=100), 0.1),
        ("timeout", np.float32(0.5), 0.5),
        ("timeout", np.timedelta64(2, "m"), 120.0),
        ("timeout", np.timedelta64(10**9, "ns"), 1.0),
        ("timeout", math.inf, None),
        ("warn_after", "never", None),
        ("warn_after", 0, 0.0),
        ("shared_memory", "Off", False),
        ("shared_memory", np.False_, False),
        ("cuda_aware", 1, True),
        ("cuda_aware", "null", None),
        ("progress_thread", "YES", True),
        ("tuning_file", Path("tuned.json"), "tuned.json"),
    ],
)
def test_values_are_stored_in_one_form(name, given, stored):
    config = CollectiveConfig(**{name: given})
    config.validate()
    assert getattr(config, name) == stored
    assert type(getattr(config, name)) is type(stored)
    assert hash(config) == hash(CollectiveConfig(**{name: stored}))
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("num_devices", 0),
        ("num_devices", True),
        ("num_devices", np.True_),
        ("num_nodes", 1.5),
        ("num_nodes", "2K"),
        ("local_all_reduce", "direct"),
        ("local_all_reduce", None),
        ("local_reduce", AllReduceStrategy.ONE_SHOT),
        ("global_broadcast", 3),
        ("tree_threshold_bytes", -1),
        ("tree_threshold_bytes", 2**63),
        ("tree_threshold_bytes", "inf"),
        ("tree_threshold_bytes", "30s"),
        ("tree_arity", 0),
        ("tree_arity", None),
        ("tree_arity", np.array([2, 3])),
        ("timeout", 0),
        ("timeout", math.nan),
        ("timeout", -math.inf),
        ("timeout", True),
        ("timeout", "1e999"),
        ("timeout", timedelta(seconds=-1)),
        ("warn_after", -1.0),
        ("warn_after", [60]),
        ("shared_memory", None),
        ("shared_memory", 2),
        ("cuda_aware", "maybe"),
        ("tuning_file", 7),
    ],
)
def test_a_bad_value_is_kept_for_validate_to_name(name, bad):
    config = CollectiveConfig(**{name: bad})
    assert getattr(config, name) is bad
    with pytest.raises(ConfigError, match=f"^{name} must be"):
        config.validate()
    with pytest.raises(ConfigError, match=f"^{name} must be"):
        CollectiveConfig.from_dict({name: bad})


def test_a_bad_strategy_is_answered_with_the_choices():
    choices = "auto, ring, tree, direct, scatter_gather, bruck"
    with pytest.raises(ConfigError, match=f"one of {choices}; got 'rnig'"):
        CollectiveConfig(local_reduce="rnig").validate()


def test_a_config_is_frozen_and_replace_converts():
    config = CollectiveConfig()
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.timeout = 1.0
    assert dataclasses.replace(config, timeout="1h").timeout == 3600.0


def test_declared_layouts():
    assert CollectiveConfig.single_node(4) == CollectiveConfig(num_devices=4, num_nodes=1)
    assert CollectiveConfig.multi_node(4, 3) == CollectiveConfig(num_devices=4, num_nodes=3)


def test_from_dict_takes_keys_in_any_spelling():
    config = CollectiveConfig.from_dict({"Tree-Arity": 3, "warnAfter": 5})
    assert config == CollectiveConfig(tree_arity=3, warn_after=5)


@pytest.mark.parametrize(
    ("key", "nearest"), [("timout", "timeout"), ("TREE_THRESHOLD", "tree_threshold_bytes")]
)
def test_an_unknown_key_names_the_nearest_known_one(key, nearest):
    with pytest.raises(ConfigError, match=f"'{key}'.*'{nearest}'"):
        CollectiveConfig.from_dict({key: 1})


def test_from_dict_needs_a_mapping():
    with pytest.raises(TypeError, match="mapping"):
        CollectiveConfig.from_dict([("timeout", 1)])


def test_a_named_strategy_wins_over_the_threshold():
    config = CollectiveConfig(local_all_reduce="centralized", tree_threshold_bytes=1024)
    assert config.select_all_reduce(8, 4) is AllReduceStrategy.CENTRALIZED


@pytest.mark.parametrize(("size", "expected"), [(0, "tree"), (1023, "tree"), (1024, "ring")])
def test_the_threshold_divides_tree_from_ring(size, expected):
    config = CollectiveConfig(tree_threshold_bytes="1K")
    assert config.select_all_reduce(np.int64(size), 4) is AllReduceStrategy(expected)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_auto_without_a_threshold_asks_for_the_fastest(monkeypatch, shared_memory):
    fastest = mock.Mock(return_value="double_tree")
    monkeypatch.setattr("hpccoll.config.collective.fastest_all_reduce", fastest)
    config = CollectiveConfig(shared_memory=shared_memory)
    assert config.select_all_reduce(4096, 3) is AllReduceStrategy.DOUBLE_TREE
    fastest.assert_called_once_with(4096, 3, shared_memory)


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ((-1, 2), ValueError, "buffer_size"),
        ((8.0, 2), TypeError, "buffer_size"),
        ((8, 0), ValueError, "world_size"),
        ((8, True), TypeError, "world_size"),
    ],
)
def test_select_all_reduce_checks_its_arguments(arguments, error, name):
    with pytest.raises(error, match=name):
        CollectiveConfig(local_all_reduce="ring").select_all_reduce(*arguments)


def test_select_all_reduce_never_returns_a_bad_strategy():
    with pytest.raises(ConfigError, match="local_all_reduce"):
        CollectiveConfig(local_all_reduce="fast").select_all_reduce(8, 2)
