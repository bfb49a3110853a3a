"""The settings of a mixture-of-experts layer, and the capacity and first weights that they imply.

As in CollectiveConfig, `validate` reports faults.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.arrays.libraries import check_floats, device_of, is_tensor, library_of
from hpccoll.config.values import find_name, to_builtin
from hpccoll.errors import ConfigError
from hpccoll.experts.activations import ACTIVATIONS


def normalise(settings: Any, choice_field: str, choices: Collection[str]) -> None:
    for field in fields(settings):
        value = to_builtin(getattr(settings, field.name))
        if field.name == choice_field and isinstance(value, str):
            value = find_name(value, choices) or value
        object.__setattr__(settings, field.name, value)


def check_whole(name: str, given: object, least: int) -> int:
    value = to_builtin(given)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise bad_setting(name, f"a whole number of at least {least}", given)
    return value


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise bad_setting(name, f"one of {', '.join(choices)}", value)


def bad_setting(name: str, expected: str, given: object) -> ConfigError:
    return ConfigError(f"{name} must be {expected}; got {given!r}")


def check_values(array: Any, name: str) -> None:
    """Autograd may hand on a lazily negated tensor, so all who read these arrays resolve that."""
    check_values_are_memory(array.resolve_neg() if is_tensor(array) else array, name)


def check_rows(rows: Any, name: str, input_dim: int) -> None:
    check_floats(rows, name)
    check_values(rows, name)
    if rows.ndim != 2:
        raise ValueError(f"{name} must have the shape (rows, {input_dim}), not {tuple(rows.shape)}")
    if rows.shape[1] != input_dim:
        raise ValueError(
            f"{name} has the hidden size {rows.shape[1]}, but input_dim is {input_dim}"
        )


def check_shape(array: Any, name: str, shape: tuple[int, ...]) -> None:
    check_floats(array, name)
    check_values(array, name)
    if tuple(array.shape) != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(array.shape)}")


def check_gradient(gradient: Any, name: str, shape: tuple[int, ...], tokens: Any) -> None:
    check_shape(gradient, name, shape)
    if _place_of(gradient) != _place_of(tokens):
        raise TypeError(
            f"{name} must be {_place_of(tokens)}, as the tokens are, not {_place_of(gradient)}"
        )


def _place_of(array: Any) -> str:
    return f"a {library_of(array).__name__} array on {device_of(array)}"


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
