import json
import warnings

import numpy as np
import pytest
from mpi4py import MPI

from hpccoll import ConfigError
from hpccoll.bootstrap.launchers import library_name
from hpccoll.cli.bench.trial import Trial, Workload
from hpccoll.cli.tune import TUNABLE, Budget, Search
from hpccoll.planning.tuning_file import Rule
from hpccoll.schedules import registry

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
pytestmark = pytest.mark.skipif(SIZE == 1, reason="one rank has nothing to tune")
NARROW = {"all_reduce": [{"from_bytes": 5001, "below_bytes": 6000, "algorithm": "centralized"}]}


@pytest.fixture
def write(tmp_path):
    """Only rank 0 can read the file that it returns, since only that rank should."""

    def write_file(rules, **fields):
        setting = {"mpi": library_name(), "node_sizes": [SIZE], "shared_memory": True}
        document = {"format_version": 1, **setting, "rules": rules, **fields}
        if RANK == 0:
            (tmp_path / "tuned.json").write_text(json.dumps(document))
        return "tuned.json"

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        yield write_file


def test_a_rule_holds_for_exactly_its_sizes(new_group, write):
    with new_group(tuning_file=write(NARROW)) as group:
        # All are of one size class, and each would be filed for the next if bounds were ignored.
        for count in (1100, 1250, 1251, 1499, 1500, 2000, 1300, 1250):
            x = np.ones(count, np.float32)
            explanation = group.explain("all_reduce", x)
            is_tuned = 1251 <= count < 1500
            assert (explanation.algorithm == "centralized") == is_tuned
            assert ("tuned.json" in str(explanation)) == is_tuned
            # Rank 0 takes the general path, so a stale cached program elsewhere is a mismatch.
            group.all_reduce(x, algorithm=None if RANK else explanation.algorithm)
            assert (x == SIZE).all()


def test_what_the_user_asks_for_wins(new_group, write):
    x = np.ones(1300, np.float32)
    with new_group(tuning_file=write(NARROW)) as group:
        assert group.explain("all_reduce", x, algorithm="ring").algorithm == "ring"
        assert group.explain("all_reduce", x, reproducible=True).algorithm == "reproducible"
    for setting in ({"local_all_reduce": "tree"}, {"tree_threshold_bytes": "1M"}):
        with new_group(tuning_file=write(NARROW), **setting) as group:
            assert group.explain("all_reduce", x).algorithm == "tree"


@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize("segment_bytes", ["4K", "2M"])
def test_extreme_rules_give_right_results(new_group, write, segment_bytes, switch):
    protocol = {"segment_bytes": segment_bytes, "single_copy": switch, "streaming_stores": switch}
    count = 50_001 if segment_bytes == "4K" else 600_001
    for index in range(len(registry.names("all_reduce"))):
        chosen = {c: registry.names(c)[index] for c in TUNABLE if index < len(registry.names(c))}
        rules = {name: [{"algorithm": chosen[name], **protocol}] for name in chosen}
        with new_group(tuning_file=write(rules)) as group:
            for collective, algorithm in chosen.items():
                trial = Trial(group, Workload(collective), count)
                assert (trial.algorithm(), trial.count_wrong(trial.ours)) == (algorithm, 0), (
                    collective
                )


@pytest.mark.parametrize("other", [{"mpi": "Other 1.0"}, {"node_sizes": [SIZE, SIZE]}])
def test_a_file_from_elsewhere_is_passed_over_with_one_warning(new_group, write, other):
    x = np.ones(1300, np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with new_group(tuning_file=write(NARROW, **other)) as group, group.split(RANK % 2):
            assert group.explain("all_reduce", x).algorithm != "centralized"
    assert sum("is passed over" in str(each.message) for each in caught) == (RANK == 0)


@pytest.mark.parametrize("odd_rank", [0, 1])
def test_no_rank_follows_a_file_that_one_rank_does_not_fit(new_group, write, monkeypatch, odd_rank):
    if odd_rank == RANK:
        monkeypatch.setattr("hpccoll.bootstrap.setup.library_name", lambda: "Other 1.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with new_group(tuning_file=write(NARROW)) as group:
            chosen = group.explain("all_reduce", np.ones(1300, np.float32)).algorithm
            assert "centralized" not in group.all_gather_object(chosen)
    assert sum("is passed over" in str(each.message) for each in caught) == (RANK == 0)


def test_a_group_split_off_follows_a_file_that_fits_it(new_group, write):
    with new_group(tuning_file=write(NARROW)) as group, group.split(0) as child:
        assert child.explain("all_reduce", np.ones(1300, np.float32)).algorithm == "centralized"


def test_all_ranks_get_the_error(new_group, write):
    with pytest.raises(ConfigError, match=r"tuned\.json: format_version 9 is newer"):
        new_group(tuning_file=write({}, format_version=9))
    with pytest.raises(ConfigError, match=r"absent\.json: cannot read the file: No such file"):
        new_group(tuning_file="absent.json")


def test_the_tuner_times_the_rule_that_it_means_to(new_group):
    """No cached program that was filed for one candidate may serve the next."""
    with new_group() as group:
        for collective in TUNABLE:
            search = Search(group, collective, [2**16], Budget(group.comm, 600))
            for name in registry.names(collective)[:2]:
                search._sample(Rule(name), root=0)
                last_call = group._state.endpoint.host.recent_calls()[-1]
                assert f"algorithm={name})" in str(last_call)
