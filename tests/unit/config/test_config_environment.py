"""Configuration from HPCCOLL_* variables."""

import os
import warnings
from unittest import mock

import pytest

from hpccoll.config import CollectiveConfig
from hpccoll.config.collective import config_from_environment
from hpccoll.errors import ConfigError


def read(*, with_layout=True, **variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        return config_from_environment(with_layout=with_layout)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "job.toml"
    path.write_text("num_devices = 4\ntree_arity = 3\ntimeout = 10\n")
    return str(path)


def test_variables_override_the_file(file):
    config = read(HPCCOLL_CONFIG=file, HPCCOLL_TIMEOUT="none", HPCCOLL_NUM_NODES="2")
    assert config == CollectiveConfig(num_devices=4, num_nodes=2, tree_arity=3, timeout=None)


def test_the_layout_can_be_dropped(file):
    config = read(with_layout=False, HPCCOLL_CONFIG=file, HPCCOLL_NUM_NODES="2")
    assert config == CollectiveConfig(tree_arity=3, timeout=10)


def test_the_file_may_be_quoted_and_under_home(file):
    assert read(HOME=os.path.dirname(file), HPCCOLL_CONFIG='"~/job.toml"\r').tree_arity == 3


@pytest.mark.parametrize("text", ["30", " 30s\r", '"30 S"', "' 0.5min ' "])
def test_stray_quotes_and_whitespace(text):
    assert read(HPCCOLL_TIMEOUT=text).timeout == 30.0


@pytest.mark.parametrize("text", ["", " ", '""'])
def test_an_empty_variable_is_unset(text):
    assert read(HPCCOLL_TIMEOUT=text, HPCCOLL_CONFIG=text) == CollectiveConfig()


def test_names_take_any_letter_case_but_only_once():
    assert read(hpccoll_shared_memory="No").shared_memory is False
    with pytest.raises(ConfigError, match="by HPCCOLL_TIMEOUT and by hpccoll_timeout"):
        read(HPCCOLL_TIMEOUT="1", hpccoll_timeout="2")


def test_a_bad_value_names_its_variable():
    with pytest.raises(ConfigError, match=r"^HPCCOLL_TREE_ARITY: tree_arity must be.*'two'"):
        read(HPCCOLL_TREE_ARITY="two")


def test_a_missing_file_names_the_variable_and_the_path(tmp_path):
    with pytest.raises(ConfigError, match=r"^HPCCOLL_CONFIG: .*absent\.toml: cannot read"):
        read(HPCCOLL_CONFIG=str(tmp_path / "absent.toml"))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("HPCCOLL_TIMOUT", "HPCCOLL_TIMEOUT"),
        ("HPCCOLL_TREE_THRESHOLD", "HPCCOLL_TREE_THRESHOLD_BYTES"),
        ("HPCCOLL_CONFIG_FILE", "HPCCOLL_CONFIG"),
    ],
)
def test_a_misspelt_variable_is_ignored_with_a_warning(typed, meant):
    with pytest.warns(UserWarning, match=rf"{typed} is ignored; did you mean {meant}\?"):
        assert read(**{typed: "5"}) == CollectiveConfig()


def test_other_variables_are_passed_over_in_silence():
    with warnings.catch_warnings(action="error"):
        config = read(HPCCOLL_CACHE_DIR="cache", HPCCOLL_TRACE="1", HPCCOLL_ROOT="opt", TIMEOUT="1")
    assert config == CollectiveConfig()
