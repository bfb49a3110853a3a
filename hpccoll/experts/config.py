"""The settings of a mixture-of-experts layer, and the capacity and first weights that they imply.

As in CollectiveConfig, `validate` reports faults.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpccoll.experts.activations import ACTIVATIONS
from hpccoll.experts.arguments import bad_setting, check_choice, check_whole, normalise

STRATEGIES = ("model_parallel", "data_parallel", "hybrid")
_ROUTER, _EXPERTS = range(2)  # the seed's independent streams


@dataclass(frozen=True)
class ExpertParallelismConfig:
    """How tokens are routed, and where experts live.

    Attributes:
        num_experts: Experts in the whole group.
        num_experts_per_token: How many of them the router chooses for each token, or k.
        capacity_factor: An expert takes at most ceil(factor * tokens * k / num_experts) of a
            rank's tokens. None is no limit.
        load_balance_loss_coeff, router_z_loss_coeff: The scales of the router's two losses.
        sharding_strategy: "model_parallel", "data_parallel" or "hybrid".
        seed: Decides the first weights of the router and the experts.
    """

    num_experts: int = 8
    num_experts_per_token: int = 2
    capacity_factor: float | None = None
    load_balance_loss_coeff: float = 0.01
    router_z_loss_coeff: float = 0.001
    sharding_strategy: str = "model_parallel"
    seed: int = 0

    def __post_init__(self) -> None:
        normalise(self, "sharding_strategy", STRATEGIES)

    def validate(self) -> None:
        """Raise ConfigError, naming the field, if a value is bad."""
        check_whole("num_experts", self.num_experts, least=1)
        check_whole("num_experts_per_token", self.num_experts_per_token, least=1)
        if self.num_experts_per_token > self.num_experts:
            expected = f"at most num_experts, which is {self.num_experts}"
            raise bad_setting("num_experts_per_token", expected, self.num_experts_per_token)
        factor = self.capacity_factor
        if factor is not None and not (_is_finite(factor) and factor > 0):
            raise bad_setting("capacity_factor", "a finite number above 0, or None", factor)
        for name in ("load_balance_loss_coeff", "router_z_loss_coeff"):
            coefficient = getattr(self, name)
            if not (_is_finite(coefficient) and coefficient >= 0):
                raise bad_setting(name, "a finite number of at least 0", coefficient)
        check_choice("sharding_strategy", self.sharding_strategy, STRATEGIES)
        check_whole("seed", self.seed, least=0)


def check_config(config: object) -> None:
    if not isinstance(config, ExpertParallelismConfig):
        raise TypeError(f"config must be an ExpertParallelismConfig, not {type(config).__name__}")
    config.validate()


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def capacity_of(factor: float | None, token_count: int, k: int, expert_count: int) -> int:
    """Return how many of a rank's choices one expert may take."""
    choice_count = token_count * k
    if factor is None:
        return choice_count
    return math.ceil(min(factor * token_count * k / expert_count, choice_count))


def first_weights(
    seed: int, expert_id: int | None, *shapes: tuple[int, int]
) -> list[NDArray[np.float32]]:
    """Return an expert's matrices, or for None the router's, distributed as `nn.Linear`'s."""
    owner = (_ROUTER,) if expert_id is None else (_EXPERTS, expert_id)
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=owner))
    matrices = []
    for inputs, outputs in shapes:
        bound = 1 / math.sqrt(inputs)
        matrices.append(generator.uniform(-bound, bound, (inputs, outputs)).astype(np.float32))
    return matrices


@dataclass(frozen=True)
class ExpertParameters:
    """The sizes of an `Expert`, and its activation: "relu", "gelu", "silu" or "tanh"."""

    input_dim: int = 512
    hidden_dim: int = 2048
    output_dim: int = 512
    activation: str = "relu"

    def __post_init__(self) -> None:
        normalise(self, "activation", ACTIVATIONS)

    def validate(self) -> None:
        """Raise ConfigError, naming the field, if a value is bad."""
        for name in ("input_dim", "hidden_dim", "output_dim"):
            check_whole(name, getattr(self, name), least=1)
        check_choice("activation", self.activation, ACTIVATIONS)


def check_params(params: object) -> None:
    if not isinstance(params, ExpertParameters):
        raise TypeError(f"params must be an ExpertParameters, not {type(params).__name__}")
    params.validate()
