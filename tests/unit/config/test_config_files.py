"""Saving and loading configurations."""

import errno
import json
import os
import stat
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpccoll.config import AllReduceStrategy, CollectiveConfig, ReduceStrategy
from hpccoll.errors import ConfigError

SAMPLES = {
    "job.json": '{\n  "Timeout": "5min",\n  "tuning_file": "données.json"\n}\n',
    "JOB.TOML": '# A comment\nTimeout = "5min"\ntuning_file = "données.json"\n',
}

configs = st.builds(
    CollectiveConfig,
    num_devices=st.none() | st.integers(1, 64),
    local_all_reduce=st.sampled_from(AllReduceStrategy),
    global_reduce=st.none() | st.sampled_from(ReduceStrategy),
    tree_threshold_bytes=st.none() | st.integers(0, 2**63 - 1),
    timeout=st.none() | st.floats(min_value=0, exclude_min=True),
    cuda_aware=st.none() | st.booleans(),
    tuning_file=st.none() | st.text() | st.just('C:\\a"b\x7f\N{ROCKET}.json'),
)


@pytest.mark.parametrize("name", SAMPLES)
@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(config=configs)
def test_a_saved_config_loads_equal(tmp_path_factory, name, config):
    path = tmp_path_factory.mktemp("saved") / name
    config.save(path)
    assert CollectiveConfig.load(path) == config


def test_a_saved_file_states_its_version_and_serves_from_dict(tmp_path):
    path = tmp_path / "job.json"
    config = CollectiveConfig(timeout=None)
    config.save(str(path))
    document = json.loads(path.read_text())
    assert document["format_version"] == 1
    assert CollectiveConfig.from_dict(document) == config


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_marks_and_line_ends(tmp_path, name, newline):
    path = tmp_path / name
    path.write_text("\N{BOM}" + SAMPLES[name], encoding="utf-8", newline=newline)
    assert CollectiveConfig.load(path) == CollectiveConfig(timeout=300, tuning_file="données.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"timeout": 1,\n}', "not valid JSON.*trailing commas"),
        ("a.json", b"", "not valid JSON"),
        ("a.json", b"[1]", "one object"),
        ("a.json", b'{"timeout": 1, "timeout": 2}', "'timeout' is given twice"),
        ("a.json", b'{"timeout": NaN}', "timeout must be"),
        ("a.json", "{}".encode("utf-16-le"), "UTF-8"),
        ("a.json", "{}".encode("utf-16"), "save it as UTF-8"),
        ("a.toml", "timeout = 1".encode("utf-16"), "save it as UTF-8"),
        ("a.toml", "timeout = 1".encode("utf-16-be"), "must be UTF-8"),
        ("a.toml", b"\ntimeout = 30s", "not valid TOML.*line 2.*'timeout = 30s'"),
        ("a.toml", "timeout =\N{NO-BREAK SPACE}1".encode(), r"timeout =\\xa01"),
        ("a.toml", b"timeout = 1\ntimeout = 2\n", "line 2"),
        ("a.toml", b"timeout = 1\nTIMEOUT = 2", "timeout is given twice"),
        ("a.toml", b"tree_arty = 3", "'tree_arity'"),
        ("a.toml", b"[hpccoll]\ntimeout = 1", "top level"),
        ("a.toml", b"tuning_file = 'caf\xe9'", "UTF-8"),
        ("a.toml", b"new_key = 1\nformat_version = 2", "upgrade hpccoll"),
        ("a.toml", b"format_version = 'one'", "format_version must be"),
        ("a.yaml", b"timeout: 1", r"\.json or \.toml"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, message):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(ConfigError, match=message) as raised:
        CollectiveConfig.load(path)
    assert str(raised.value).startswith(f"{path}: ")


ABSURD = {
    "deep.json": ("[" * 10**6, "nested too deeply"),
    "barely-parsed.json": ('{"local_reduce": ' + "[" * 800 + "]" * 800 + "}", "nested too deeply"),
    "long.json": (" " * 2**23 + "{}", "too large"),
    "many-keys.json": (json.dumps(dict.fromkeys(range(10**5))), "too large"),
    "long-key.json": (json.dumps({"tree" * 10**6: 1}), "unknown key"),
    "long-line.json": ('{"timeout": "' + "x" * 10**6, "not valid JSON"),
    "digits.json": ('{"timeout": ' + "9" * 10**6 + "}", "too many digits"),
    "quoted-digits.json": (json.dumps({"timeout": "9" * 10**6 + "!"}), "timeout must be"),
    "deep.toml": ("a = " + "[" * 10**5, "nested too deeply"),
    "dotted.toml": ("a." * 10**5 + "a = 1", "nested too deeply"),
    "quoted-dotted.toml": ("[" + '"#".' * 50_000 + "a]", "nested too deeply"),
    "inline.toml": ("a = {" + "a." * 10**5 + "a = 1}", "nested too deeply"),
    "long.toml": ("#\n" * 2**20, "too large"),
    "hexadecimal.toml": ("timeout = 0x" + "f" * 10**5, "too many digits"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_file_gets_a_quick_and_short_refusal(tmp_path, name):
    text, cause = ABSURD[name]
    (tmp_path / name).write_text(text)
    started = time.process_time()
    with pytest.raises(ConfigError, match=cause) as raised:
        CollectiveConfig.load(tmp_path / name)
    assert time.process_time() - started < 5
    assert len(str(raised.value)) < 1200


def test_an_endless_file_is_refused(tmp_path):
    (tmp_path / "zero.json").symlink_to("/dev/zero")
    os.mkfifo(tmp_path / "pipe.toml")
    for name in ("zero.json", "pipe.toml"):
        with pytest.raises(ConfigError, match="not a regular file"):
            CollectiveConfig.load(tmp_path / name)
    (tmp_path / "sparse.json").touch()
    os.truncate(tmp_path / "sparse.json", 2**32)
    with pytest.raises(ConfigError, match="too large"):
        CollectiveConfig.load(tmp_path / "sparse.json")


@pytest.mark.parametrize("name", SAMPLES)
def test_the_longest_path_is_within_the_limits(tmp_path, name):
    config = CollectiveConfig(tuning_file='../"#' * 819)
    config.save(tmp_path / name)
    assert CollectiveConfig.load(tmp_path / name) == config


def test_a_missing_file_or_folder_is_named(tmp_path):
    path = tmp_path / "absent" / "job.toml"
    with pytest.raises(ConfigError, match=r"job\.toml: cannot read"):
        CollectiveConfig.load(path)
    with pytest.raises(ConfigError, match=r"job\.toml: cannot write"):
        CollectiveConfig().save(path)


def test_an_invalid_config_is_not_saved(tmp_path):
    with pytest.raises(ConfigError, match="tree_arity"):
        CollectiveConfig(tree_arity=0).save(tmp_path / "job.json")
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_only_the_old_file(tmp_path, monkeypatch):
    def fail_as_if_full(descriptor):
        raise OSError(errno.ENOSPC, "disk full")

    path = tmp_path / "job.toml"
    CollectiveConfig(tree_arity=3).save(path)
    monkeypatch.setattr(os, "fsync", fail_as_if_full)
    with pytest.raises(ConfigError, match="disk full"):
        CollectiveConfig(tree_arity=4).save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert CollectiveConfig.load(path).tree_arity == 3


def test_saving_keeps_links_and_permissions(tmp_path):
    target = tmp_path / "site.toml"
    target.touch(mode=0o600)
    link = tmp_path / "job.toml"
    link.symlink_to(target)
    CollectiveConfig(tree_arity=3).save(link)
    assert CollectiveConfig.load(target).tree_arity == 3
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
