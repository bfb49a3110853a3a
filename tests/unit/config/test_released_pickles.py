"""Pickles name the modules of their classes, so those must stay where a release had them."""

import pickle

import numpy as np

from hpccoll import CollectiveConfig
from hpccoll.experts import Expert, ExpertParallelismConfig, ExpertParameters, Router
from support.launch import TESTS


def test_a_config_an_expert_and_a_router_open_whole():
    config, expert, router = pickle.loads((TESTS / "data" / "released.pickle").read_bytes())
    assert config == CollectiveConfig(
        local_all_reduce="ring", local_reduce="tree", local_broadcast="direct", timeout=5
    )
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert np.array_equal(expert(x), Expert(1, ExpertParameters(2, 3, 2, "tanh"), seed=4)(x))
    fresh = Router(ExpertParallelismConfig(num_experts=2), 2)
    assert np.array_equal(router.route(x).weights, fresh.route(x).weights)
