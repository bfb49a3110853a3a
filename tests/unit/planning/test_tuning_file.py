import json
from pathlib import Path

import numpy as np
import pytest

from hpccoll import ConfigError
from hpccoll.cli.tune import clearly_wins
from hpccoll.planning.assembler import Adjustments
from hpccoll.planning.tuning_file import Rule, Setting, Tuning, load, save

SAMPLE = Path(__file__).parents[2] / "data" / "tuning-format-1.json"
STORED = Tuning(
    Setting("MPICH 4.3.0", (2,), True),
    {
        "all_reduce": [
            Rule("one_shot", Adjustments(), 2048, 8192),
            Rule(None, Adjustments(segment_bytes=131072), 524288, 2097152),
        ],
        "broadcast": [],
        "all_to_all": [Rule(None, Adjustments(single_copy=False, streaming_stores=True))],
    },
)


def test_a_file_of_version_1_opens():
    assert load(str(SAMPLE)) == STORED


def test_what_is_saved_loads(tmp_path):
    save(str(tmp_path / "t.json"), STORED)
    assert load(str(tmp_path / "t.json")) == STORED


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2, "novelty": 1}, "2 is newer than 1"),
        ({"mpi": None}, "mpi is missing"),
        ({"node_sizes": [0]}, "node_sizes must be"),
        ({"rules": []}, "rules: must be an object"),
        ({"rules": {"all_sum": []}}, "unknown key 'all_sum'"),
        ({"rules": {"reduce": {}}}, "must be a list"),
        ({"rules": {"reduce": [{"algorithm": "two_shot"}]}}, "rule 1 of reduce: algorithm must"),
        ({"rules": {"reduce": [{"segment_bytes": 8}]}}, "segment_bytes must be from 4096"),
        ({"rules": {"reduce": [{"segment_bytes": 2**40}]}}, "segment_bytes must be from 4096"),
        ({"rules": {"reduce": [{"single_copy": [1]}]}}, "true or false"),
        ({"rules": {"reduce": [{"from_bytes": 8, "below_bytes": 8}]}}, "must be more than"),
        ({"rules": {"reduce": [{"from_bytes": 8}, {"below_bytes": 9}]}}, "cover 8 bytes"),
        ({"rules": {"all_to_all": [{"from_bytes": 8}]}}, "must cover all sizes"),
    ],
)
def test_a_bad_value_is_named(tmp_path, change, cause):
    path = tmp_path / "t.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(ConfigError, match=rf"t\.json: .*{cause}"):
        load(str(path))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"format_version": 1, "mp', "not valid JSON"),
        ("[" * 10**5, "nested too deeply"),
        ("9" * 10**4, "too many digits"),
        (json.dumps({"rules": {"reduce": [{}] * 10**5}}), "too large"),
    ],
    ids=len,
)
def test_a_damaged_file_is_named(tmp_path, text, cause):
    (tmp_path / "t.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"t\.json: .*{cause}"):
        load(str(tmp_path / "t.json"))


def test_the_file_of_the_largest_machine_opens(tmp_path):
    adjustments = Adjustments(4096, True, True)
    rules = [Rule("ring", adjustments, 2**power, 2 ** (power + 1)) for power in range(62)]
    setting = Setting("MPICH 4.3.0", (256,) * 200_000, True)
    tuning = Tuning(setting, dict.fromkeys(["all_reduce", "reduce", "all_gather"], rules))
    save(str(tmp_path / "t.json"), tuning)
    assert load(str(tmp_path / "t.json")) == tuning


def test_only_a_clear_and_steady_gain_wins():
    default = np.ones((10, 2))
    assert clearly_wins(default, default * 0.8)
    assert not clearly_wins(default, default * 0.95)
    assert not clearly_wins(default[:3], default[:3] * 0.5)
    assert not clearly_wins(default, default * [0.3, 1.2])
    assert not clearly_wins(default, default * np.array([[0.5] * 6 + [2] * 4]).T)
