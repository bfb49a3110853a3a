import pytest
from mpi4py import rc

from hpccoll import CollectiveConfig, ConfigError


@pytest.fixture
def arrange(monkeypatch):
    monkeypatch.setattr(rc, "initialize", False)  # this process goes on to launch jobs
    from hpccoll.bootstrap import setup

    def arrange(node_keys, rank=0, cores=64, **layout):
        members = [setup.Member(key, None, frozenset(range(cores))) for key in node_keys]
        return setup.arrange(members, rank, CollectiveConfig(**layout), None)

    return arrange


def test_uneven_and_interleaved_nodes_are_numbered_by_their_first_ranks(arrange):
    topology = arrange([7, 3, 7, 7, 3], rank=4)
    assert (topology.node_of, topology.num_nodes) == ((0, 1, 0, 0, 1), 2)
    assert topology.local.ranks == (1, 4)


@pytest.mark.parametrize("layout", [{"num_devices": 2}, {"num_nodes": 4}])
def test_a_declared_layout_divides_each_real_node(arrange, layout):
    assert arrange([0, 1] * 4, **layout).node_of == (0, 1, 0, 1, 2, 3, 2, 3)


@pytest.mark.parametrize(
    "layout",
    [{"num_devices": 3}, {"num_devices": 8}, {"num_nodes": 1}, {"num_devices": 2, "num_nodes": 2}],
)
def test_a_layout_that_does_not_fit_is_refused(arrange, layout):
    with pytest.raises(ConfigError, match=r"8 ranks on 2 node\(s\) of 4"):
        arrange([0, 1] * 4, **layout)


@pytest.mark.parametrize(("cores", "expected"), [(3, True), (4, False)])
def test_oversubscription_is_a_matter_of_the_real_node(arrange, cores, expected):
    assert arrange([0] * 4, cores=cores, num_devices=1).local.oversubscribed is expected
