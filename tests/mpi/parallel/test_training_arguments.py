"""Arrays whose values are not their memory, and signals during checks, in the training modules."""

import gc
import signal

import numpy as np
import pytest

from hpccoll import Mesh, pipeline
from hpccoll.experts import (
    DistributedExpertManager,
    ExpertParallelismConfig,
    ExpertParameters,
    Router,
    RoutingDecision,
)
from hpccoll.parallel import (
    CollectiveBarrier,
    ColumnParallelLinear,
    ShardedParameters,
    sync_gradients,
)
from hpccoll.pipeline import megatron
from support.calls import assert_usable

pytestmark = pytest.mark.mpi

CONFIG = ExpertParallelismConfig(2, 2, sharding_strategy="data_parallel")


def plain_and_unusual(kind):
    if kind == "masked":
        return np.ones((2, 2), np.float32), np.ma.masked_equal(np.eye(2, dtype=np.float32), 0)
    torch = pytest.importorskip("torch")
    from torch.testing._internal.two_tensor import TwoTensor

    plain = torch.ones(2, 2)
    unusual = {
        "sparse": plain.to_sparse(),
        "meta": plain.to("meta"),
        "TwoTensor": TwoTensor(plain, plain.clone()),
    }
    return plain, unusual[kind]


@pytest.mark.parametrize("kind", ["masked", "sparse", "meta", "TwoTensor"])
def test_every_call_refuses_them_by_name(world, kind):
    plain, x = plain_and_unusual(kind)
    indices = np.array([[0, 1], [1, 0]])
    routing = RoutingDecision(indices, plain)
    router = Router(CONFIG, 2)
    manager = DistributedExpertManager(CONFIG, world, ExpertParameters(2, 2, 2))
    bare = DistributedExpertManager(CONFIG, world)
    (_, saved), (batches, handle) = manager.forward(plain, routing), bare.dispatch(plain, routing)
    layer = ColumnParallelLinear.from_full(plain, None, world)
    sharded = ShardedParameters([plain], world)
    with Mesh(world, {"dp": -1}) as mesh:
        for call in [
            lambda: router.route(x),
            lambda: router.backward(plain, x),
            lambda: manager.get_local_experts()[0].forward(x),
            lambda: manager.execute_experts(x, routing),
            lambda: manager.execute_experts(plain, RoutingDecision(indices, x), async_op=True),
            lambda: manager.forward(plain, RoutingDecision(x, plain)),
            lambda: manager.backward(saved, x),
            lambda: bare.dispatch(x, routing),
            lambda: bare.combine(batches | {1: x}, handle),
            lambda: bare.aggregate_expert_gradients({0: plain, 1: x}),
            lambda: layer.forward(x),
            lambda: ColumnParallelLinear.from_full(x, None, world),
            lambda: ShardedParameters([x], world),
            lambda: sharded.reduce_gradients([x]),
            lambda: sync_gradients([x], mesh=mesh),
            lambda: CollectiveBarrier(1).reduce(x),
            lambda: CollectiveBarrier(1).reduce([x, x]),
        ]:
            with pytest.raises(TypeError, match=kind):
                call()
    assert_usable(world)


def test_a_broadcast_list_may_hide_no_mask(world):
    with world.split(world.rank) as alone, pytest.raises(TypeError, match="masked"):
        megatron._broadcast(alone, 0, 2, "float32", [1.0, np.ma.masked], is_list=True)


def test_lazily_negated_tokens_give_their_values(world):
    torch = pytest.importorskip("torch")
    tokens = torch.tensor([[1 + 2j, 3 + 4j]]).conj().imag
    manager = DistributedExpertManager(CONFIG, world)
    routing = RoutingDecision(torch.tensor([[0]]), tokens[:, :1])
    assert manager.combine(*manager.dispatch(tokens, routing)).tolist() == [[4, 8]]


def test_a_handlers_exception_is_not_taken_for_a_stages_lack_of_a_signature(world):
    torch = pytest.importorskip("torch")

    class Signalling:
        def __call__(self, x):
            return x

        @property
        def __signature__(self):
            signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise ValueError("from the handler")

    stage = torch.nn.Module()
    stage.forward = Signalling()
    gc.collect()  # a group's finalizer would put the signal off until after the call
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with world.split(world.rank) as alone, pytest.raises(ValueError, match="from the handler"):
            pipeline.Pipeline(stage, alone, microbatches=1)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
