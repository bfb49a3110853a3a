"""The settings of a mixture-of-experts layer. As in CollectiveConfig, `validate` reports faults."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

from hpccoll.config.names import find_name
from hpccoll.config.values import to_builtin
from hpccoll.errors import ConfigError
from hpccoll.experts.activations import ACTIVATIONS

STRATEGIES = ("model_parallel", "data_parallel", "hybrid")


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
        _normalise(self, "sharding_strategy", STRATEGIES)

    def validate(self) -> None:
        """Raise ConfigError, naming the field, if a value is bad."""
        check_whole("num_experts", self.num_experts, least=1)
        check_whole("num_experts_per_token", self.num_experts_per_token, least=1)
        if self.num_experts_per_token > self.num_experts:
            expected = f"at most num_experts, which is {self.num_experts}"
            raise _refusal("num_experts_per_token", expected, self.num_experts_per_token)
        factor = self.capacity_factor
        if factor is not None and not (_is_finite(factor) and factor > 0):
            raise _refusal("capacity_factor", "a finite number above 0, or None", factor)
        for name in ("load_balance_loss_coeff", "router_z_loss_coeff"):
            coefficient = getattr(self, name)
            if not (_is_finite(coefficient) and coefficient >= 0):
                raise _refusal(name, "a finite number of at least 0", coefficient)
        _check_choice("sharding_strategy", self.sharding_strategy, STRATEGIES)
        check_whole("seed", self.seed, least=0)


@dataclass(frozen=True)
class ExpertParameters:
    """The sizes of an `Expert`, and its activation: "relu", "gelu", "silu" or "tanh"."""

    input_dim: int = 512
    hidden_dim: int = 2048
    output_dim: int = 512
    activation: str = "relu"

    def __post_init__(self) -> None:
        _normalise(self, "activation", ACTIVATIONS)

    def validate(self) -> None:
        """Raise ConfigError, naming the field, if a value is bad."""
        for name in ("input_dim", "hidden_dim", "output_dim"):
            check_whole(name, getattr(self, name), least=1)
        _check_choice("activation", self.activation, ACTIVATIONS)


def check_config(config: object) -> None:
    if not isinstance(config, ExpertParallelismConfig):
        raise TypeError(f"config must be an ExpertParallelismConfig, not {type(config).__name__}")
    config.validate()


def check_params(params: object) -> None:
    if not isinstance(params, ExpertParameters):
        raise TypeError(f"params must be an ExpertParameters, not {type(params).__name__}")
    params.validate()


def check_whole(name: str, given: object, least: int) -> int:
    value = to_builtin(given)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise _refusal(name, f"a whole number of at least {least}", given)
    return value


def _normalise(settings: Any, choice_field: str, choices: Collection[str]) -> None:
    for field in fields(settings):
        value = to_builtin(getattr(settings, field.name))
        if field.name == choice_field and isinstance(value, str):
            value = find_name(value, choices) or value
        object.__setattr__(settings, field.name, value)


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise _refusal(name, f"one of {', '.join(choices)}", value)


def _refusal(name: str, expected: str, given: object) -> ConfigError:
    return ConfigError(f"{name} must be {expected}; got {given!r}")
