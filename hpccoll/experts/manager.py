"""DistributedExpertManager: one rank's part of a mixture-of-experts layer."""

from __future__ import annotations

import weakref
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hpccoll.arrays.libraries import cast, detached, divide_in_place
from hpccoll.errors import ConfigError
from hpccoll.experts import sharding
from hpccoll.experts.config import (
    ExpertParallelismConfig,
    ExpertParameters,
    check_config,
    check_gradient,
    check_params,
    check_rows,
)
from hpccoll.experts.expert import Expert, ForwardState
from hpccoll.experts.router import RoutingDecision
from hpccoll.experts.sharding import ExpertShardInfo
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals

if TYPE_CHECKING:
    from hpccoll.runtime.chain import Chain, Legs
    from hpccoll.runtime.work import Work


class ExpertGradients(NamedTuple):
    tokens: Any
    weights: Any
    experts: dict[int, Any]


@dataclass(frozen=True, eq=False)
class Saved:
    """What `forward` keeps for `backward`. Its counts are those of a dispatch's handle."""

    _manager: DistributedExpertManager = field(repr=False)
    _handle: Any = field(repr=False)
    _activations: dict[int, ForwardState] = field(repr=False)
    _outputs: dict[int, Any] = field(repr=False)
    _y: Any = field(repr=False)  # only its shape and place matter

    @property
    def tokens_per_expert(self) -> Any:
        return self._handle.tokens_per_expert

    @property
    def tokens_dropped(self) -> Any:
        return self._handle.tokens_dropped


class DistributedExpertManager:
    """Sends tokens to the ranks that hold their experts, and brings the results back.

    Making one is collective, and so is every method but the getters. With `params=None` it builds
    no experts, and the program runs its own between `dispatch` and `combine`. `device="cuda"`
    keeps the experts' parameters on the GPU.
    """

    def __init__(
        self,
        config: ExpertParallelismConfig,
        process_group: ProcessGroup,
        params: ExpertParameters | None = None,
        *,
        device: Any = None,
    ) -> None:
        # This loads llvmlite, which importing this package must not.
        from hpccoll.experts.dispatcher import Dispatcher

        if not isinstance(process_group, ProcessGroup):
            kind = type(process_group).__name__
            raise TypeError(f"process_group must be a ProcessGroup, not {kind}")
        _agree_on_settings(process_group, config, params)
        self._config, self._params, self._group = config, params, process_group
        self._shards = self.get_expert_sharding_map()
        holders = [sharding.holders_of(shard) for shard in self._shards.values()]
        self._dispatcher = Dispatcher(process_group, holders, config.capacity_factor)
        self._experts: dict[int, Expert] = {}
        if params is not None:
            async_group, self._chain = _async_context_of(process_group)
            self._async_dispatcher = Dispatcher(async_group, holders, config.capacity_factor)
            self._experts = {
                expert_id: Expert(expert_id, params, config.seed, device=device)
                for expert_id, shard in self._shards.items()
                if shard.is_local
            }

    @staticmethod
    def create_expert_sharding_map(
        config: ExpertParallelismConfig, world_size: int, rank: int
    ) -> dict[int, ExpertShardInfo]:
        """Return where each expert lives, as `rank` of `world_size` ranks sees it."""
        return sharding.sharding_map(config, world_size, rank)

    def get_expert_sharding_map(self) -> dict[int, ExpertShardInfo]:
        return sharding.sharding_map(self._config, self._group.size, self._group.rank)

    def get_local_experts(self) -> list[Expert]:
        """Return this rank's experts in the order of their ids. Without `params` there are none."""
        return list(self._experts.values())

    def get_config(self) -> ExpertParallelismConfig:
        return self._config

    def get_num_experts(self) -> int:
        """Return how many experts the whole group has."""
        return self._config.num_experts

    def dispatch(self, tokens: Any, routing: RoutingDecision) -> tuple[dict[int, Any], Any]:
        """Return `{expert id: rows}` for every local expert, and a handle for `combine`."""
        with self._group._refusing_on_error():
            _check_routing(routing)
            if self._params is not None:
                check_rows(tokens, "tokens", self._params.input_dim)
        return self._dispatcher.dispatch(tokens, routing.expert_indices, routing.weights)

    def combine(self, outputs: dict[int, Any], handle: Any) -> Any:
        """Return each token's weighted sum, given the outputs for `dispatch`'s batches."""
        return self._dispatcher.combine(outputs, handle)

    def execute_experts(
        self, tokens: Any, routing: RoutingDecision, *, async_op: bool = False
    ) -> Any:
        """Return `(tokens, output_dim)` weighted sums of the chosen experts' outputs.

        On torch tensors autograd records it. With `async_op` it does not, and returns a `Work`.
        """
        self._check_inputs(tokens, routing)
        if async_op:
            return self._start_executing(tokens, routing)
        batches, handle = self._dispatcher.dispatch(tokens, routing.expert_indices, routing.weights)
        outputs = {id_: self._experts[id_].forward(rows) for id_, rows in batches.items()}
        return self._dispatcher.combine(outputs, handle)

    def forward(self, tokens: Any, routing: RoutingDecision) -> tuple[Any, Saved]:
        """Return what `execute_experts` does, and what `backward` needs. Autograd is not used."""
        self._check_inputs(tokens, routing)
        batches, handle = self._dispatcher.dispatch(*_without_history(tokens, routing))
        outputs, activations = {}, {}
        for id_, expert in self._experts.items():
            outputs[id_], activations[id_] = expert._forward(batches[id_], expert._snapshot())
        y = self._dispatcher.combine(outputs, handle)
        return y, Saved(self, handle, activations, outputs, y)

    def backward(self, saved: Saved, grad_y: Any) -> ExpertGradients:
        """Return the gradients `.tokens`, `.weights`, and `.experts` of the local experts by id.

        They are those of the values that `forward` saw, whatever has changed since.
        """
        with self._group._refusing_on_error():
            if not isinstance(saved, Saved) or saved._manager is not self:
                raise ValueError("saved must come from this manager's forward")
            check_gradient(grad_y, "grad_y", tuple(saved._y.shape), saved._y)
        grad_outputs, grad_weights = self._dispatcher.combine_backward(
            cast(detached(grad_y), saved._y.dtype), saved._outputs, saved._handle
        )
        grad_batches, grad_experts = {}, {}
        for id_, expert in self._experts.items():
            gradients = expert._backward(saved._activations[id_], grad_outputs[id_])
            grad_batches[id_], grad_experts[id_] = gradients
        grad_tokens = self._dispatcher.dispatch_backward(grad_batches, saved._handle)
        return ExpertGradients(grad_tokens, grad_weights, grad_experts)

    def aggregate_expert_gradients(
        self, gradients: dict[int, Any], *, average: bool = False, async_op: bool = False
    ) -> Any:
        """Sum `{expert id: array}` over each expert's replicas, in place, and return it.

        `average` then divides every entry by the group's size. For the program's own experts, an
        entry may also be a list of arrays.
        """
        from hpccoll.experts.dispatcher import Pass

        with self._group._refusing_on_error():
            shared, unshared = sharding.sort_gradients(gradients, self._shards, self._experts)
        self._dispatcher.sign(Pass.AGGREGATE)
        # An expert with replicas is on every rank, so one fused call over the group serves all.
        work = self._group.all_reduce_many(shared, "mean" if average else "sum", async_op=async_op)
        if average:
            for array in unshared:
                divide_in_place(array, self._group.size)
        return with_result(work, gradients) if async_op else gradients

    def _check_inputs(self, tokens: Any, routing: RoutingDecision) -> None:
        with self._group._refusing_on_error():
            if self._params is None:
                raise ValueError(
                    "this manager has no experts, since params is None; use dispatch and combine"
                )
            check_rows(tokens, "tokens", self._params.input_dim)
            _check_routing(routing)
            for expert in self._experts.values():
                expert._check_parameters()

    def _start_executing(self, tokens: Any, routing: RoutingDecision) -> Work:
        from hpccoll.experts.dispatcher import Pass
        from hpccoll.experts.memory import memory_of  # which loads llvmlite

        dispatcher = self._async_dispatcher
        with self._group._refusing_on_error():
            dispatching = dispatcher.dispatch_steps(*_without_history(tokens, routing))
        # The call takes its place on the program's group too, so that a mismatch there is noticed.
        self._dispatcher.sign(Pass.ASYNC_START)
        arrival = self._group.barrier(async_op=True)

        def legs() -> Legs:
            yield arrival
            batches, handle = yield from dispatching
            outputs = {}
            for id_, expert in self._experts.items():
                outputs[id_], _ = expert._forward(batches[id_], detached(expert.parameters))
            return (yield from dispatcher.combine_steps(outputs, handle))

        return self._chain.start(memory_of(tokens, "tokens").on_this_stream(legs()))


def _check_routing(routing: object) -> None:
    if not isinstance(routing, RoutingDecision):
        raise TypeError(f"routing must be a RoutingDecision, not {type(routing).__name__}")


def _without_history(tokens: Any, routing: RoutingDecision) -> tuple[Any, Any, Any]:
    return detached(tokens), routing.expert_indices, detached(routing.weights)


@signals.deferred
def _agree_on_settings(group: ProcessGroup, config: Any, params: Any) -> None:
    """Collective. All ranks raise if the settings are bad or differ, so the group stays usable."""
    own = _settings_or_refusal(config, params)
    by_rank = group.all_gather_object(own)
    if isinstance(own, Exception):
        raise own
    for peer, theirs in enumerate(by_rank):
        if isinstance(theirs, Exception):
            raise ConfigError(f"rank {peer} has bad settings for its experts: {theirs}")
        differences = [
            f"{name} is {own[name]!r} on rank {group.rank} and {theirs[name]!r} on rank {peer}"
            for name in own
            if name in theirs and own[name] != theirs[name]
        ]
        if differences:
            raise ConfigError(
                f"all ranks need the same settings for their experts, but {'; '.join(differences)}"
            )


def _settings_or_refusal(config: Any, params: Any) -> dict[str, Any] | Exception:
    try:
        check_config(config)
        if params is not None:
            check_params(params)
    except (TypeError, ValueError) as error:
        return error
    if params is None:
        return {**asdict(config), "params": None}
    return {**asdict(config), "params": "given", **asdict(params)}


class _AsyncContext(NamedTuple):
    """Where the asynchronous calls of a group's managers run.

    Such a call starts each collective when the one before is done, which differs by rank. On the
    program's group, ranks would then start collectives in different orders. So the calls get a
    group of their own, and take turns on it.
    """

    group: ProcessGroup
    chain: Chain


_async_contexts: weakref.WeakKeyDictionary[ProcessGroup, _AsyncContext] = (
    weakref.WeakKeyDictionary()
)


def _async_context_of(group: ProcessGroup) -> _AsyncContext:
    """Collective. All the layers of a model share one, which lives as long as `group`."""
    from hpccoll.runtime.chain import Chain  # which starts MPI

    if group not in _async_contexts:
        duplicate = group.split(0)
        assert duplicate is not None
        duplicate._state.endpoint.is_chained_on = True
        _async_contexts[group] = _AsyncContext(duplicate, Chain(group.config.progress_thread))
    return _async_contexts[group]


def with_result(work: Work, result: Any) -> Work:
    from hpccoll.runtime.chain import Chain  # which starts MPI

    def legs() -> Legs:
        yield work
        return result

    return Chain().start(legs())
