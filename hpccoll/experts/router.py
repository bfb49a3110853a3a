"""Top-k routing, with its two auxiliary losses and its backward pass."""

import weakref
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from hpccoll.arrays import libraries
from hpccoll.arrays.libraries import (
    cast,
    detached,
    have_same_values,
    library_of,
    matmul,
    spread_columns,
    take_columns,
)
from hpccoll.experts.config import (
    ExpertParallelismConfig,
    capacity_of,
    check_config,
    check_gradient,
    check_rows,
    check_shape,
    check_whole,
    first_weights,
)

DROPPED = -1
LOGIT_TOLERANCE = 1e-4  # of the largest logit; a BLAS need not round twice alike


@dataclass(eq=False)
class RoutingDecision:
    """Each token's experts, and their weights in its result. The router fills in the rest.

    Attributes:
        expert_indices, weights: Both `(tokens, k)`. The index -1 is a dropped choice.
        load_balance_loss, router_z_loss: Floats, or on torch tensors differentiable scalars.
        tokens_dropped: How many choices the router dropped for want of capacity.
    """

    expert_indices: Any
    weights: Any
    load_balance_loss: Any = 0.0
    router_z_loss: Any = 0.0
    tokens_dropped: int = 0


class RouterGradients(NamedTuple):
    tokens: Any
    parameters: Any


class _Scores(NamedTuple):
    """What both passes work out, in at least float32."""

    logits: Any  # (tokens, experts)
    indices: Any  # (tokens, k), best first, before any is dropped
    weights: Any  # (tokens, k)
    is_chosen: Any  # (tokens, experts)
    probabilities: Any  # (tokens, experts)
    log_sum_exp: Any  # (tokens, 1)


class Router:
    """Gives each token the k experts with the largest of `tokens @ parameters`. Not collective.

    Attributes:
        parameters: `(input_dim, num_experts)`: a NumPy array, or with `device="cuda"` a CuPy one.
            It may be changed or replaced.
        weight: The same, if a torch `dtype` has made the router a `torch.nn.Module`.
    """

    _matrix_name: ClassVar[str] = "parameters"

    def __new__(cls, *args: Any, dtype: Any = None, **kwargs: Any) -> Self:
        router_class: Any = cls
        if libraries.is_torch_dtype(dtype):
            from hpccoll.experts.torch import as_module

            router_class = as_module(router_class)
        router: Self = super().__new__(router_class)
        return router

    def __init__(
        self,
        config: ExpertParallelismConfig,
        input_dim: int,
        *,
        dtype: Any = np.float32,
        device: Any = None,
    ) -> None:
        super().__init__()
        check_config(config)
        if libraries.is_torch_dtype(dtype) and self._matrix_name != "weight":
            raise TypeError(f"a torch dtype must be given to {type(self).__name__}(...) itself")
        self._config = config
        self._shape = (check_whole("input_dim", input_dim, least=1), config.num_experts)
        [values] = first_weights(config.seed, None, self._shape)
        matrix = libraries.from_numpy(values, dtype, device)
        libraries.check_floats(matrix, "dtype")
        setattr(self, self._matrix_name, libraries.trainable(matrix))

    @property
    def _matrix(self) -> Any:
        return getattr(self, self._matrix_name)

    def route(self, tokens: Any) -> RoutingDecision:
        """Route `(tokens, input_dim)` values. On torch tensors, autograd records it."""
        self._check_operands(tokens)
        snapshot = libraries.copy_of(detached(self._matrix))
        # Autograd notices a later change to a tensor, but not to another library's array.
        parameters = self._matrix if libraries.is_tensor(self._matrix) else snapshot
        scores = self._score(*_operands(tokens, parameters))
        _history_of(self).record(tokens, snapshot, detached(scores.logits))
        balance_loss = (scores.probabilities.sum(0) * self._balance_factors(scores)).sum()
        z_loss = (scores.log_sum_exp**2).sum() * self._z_factor(scores)
        if not libraries.is_tensor(tokens):
            balance_loss, z_loss = float(balance_loss), float(z_loss)
        indices, dropped = self._within_capacity(scores)
        return RoutingDecision(indices, scores.weights, balance_loss, z_loss, dropped)

    def backward(
        self, tokens: Any, grad_weights: Any, *, grad_losses: float = 1.0
    ) -> RouterGradients:
        """Return the gradients `.tokens` and `.parameters`, given that of the routing's weights.

        They include both auxiliary losses, which the whole loss holds `grad_losses` times. The
        routing is worked out again, so tokens or `parameters` changed since `route` are refused.
        """
        self._check_operands(tokens)
        x, matrix = _operands(detached(tokens), detached(self._matrix))
        shape = (len(tokens), self._config.num_experts_per_token)
        check_gradient(grad_weights, "grad_weights", shape, tokens)
        scores = self._score(x, matrix)
        _history_of(self).check_unchanged(tokens, detached(self._matrix), scores.logits)

        grad_weights = cast(detached(grad_weights), x.dtype)
        experts = self._config.num_experts
        if self._config.num_experts_per_token == 1:
            grad_probabilities = spread_columns(grad_weights, scores.indices, experts)
            grad_logits = _through_softmax(scores.probabilities, grad_probabilities)
        else:
            grad_chosen = _through_softmax(scores.weights, grad_weights)
            grad_logits = spread_columns(grad_chosen, scores.indices, experts)
        grad_balance = _through_softmax(scores.probabilities, self._balance_factors(scores))
        grad_z = 2 * self._z_factor(scores) * scores.log_sum_exp * scores.probabilities
        grad_logits += float(grad_losses) * (grad_balance + grad_z)

        grad_matrix = libraries.moved_like(matmul(x.T, grad_logits), self._matrix)
        return RouterGradients(
            tokens=cast(matmul(grad_logits, matrix.T), tokens.dtype),
            parameters=cast(grad_matrix, self._matrix.dtype),
        )

    def _check_operands(self, tokens: Any) -> None:
        input_dim, _ = self._shape
        check_rows(tokens, "tokens", input_dim)
        check_shape(self._matrix, f"the router's {self._matrix_name}", self._shape)

    def _score(self, x: Any, matrix: Any) -> _Scores:
        library = library_of(x)
        logits = matmul(x, matrix)
        ranking = libraries.stable_argsort(-detached(logits))  # ties go to the lower id
        indices = libraries.copy_of(ranking[:, : self._config.num_experts_per_token])
        largest = take_columns(detached(logits), indices[:, :1])
        powers = library.exp(logits - largest)
        total = powers.sum(1)[:, None]
        chosen = take_columns(powers, indices)
        # A lone choice would always get the weight 1, which gives the router nothing to learn from.
        divisor = total if self._config.num_experts_per_token == 1 else chosen.sum(1)[:, None]
        return _Scores(
            logits=logits,
            indices=indices,
            weights=chosen / divisor,
            is_chosen=spread_columns(indices >= 0, indices, self._config.num_experts),
            probabilities=powers / total,
            log_sum_exp=largest + library.log(total),
        )

    def _balance_factors(self, scores: _Scores) -> Any:
        """Return, by expert, what the balance loss multiplies its probabilities by."""
        config, tokens = self._config, max(len(scores.indices), 1)
        scale = config.num_experts / (config.num_experts_per_token * tokens**2)
        counts = cast(scores.is_chosen.sum(0), scores.weights.dtype)
        return counts * (config.load_balance_loss_coeff * scale)

    def _z_factor(self, scores: _Scores) -> float:
        return self._config.router_z_loss_coeff / max(len(scores.indices), 1)

    def _within_capacity(self, scores: _Scores) -> tuple[Any, int]:
        factor = self._config.capacity_factor
        if factor is None:
            return scores.indices, 0
        tokens, k = scores.indices.shape
        capacity = capacity_of(factor, tokens, k, self._config.num_experts)
        position = take_columns(scores.is_chosen.cumsum(0), scores.indices)
        is_dropped = position > capacity
        indices = library_of(is_dropped).where(is_dropped, DROPPED, scores.indices)
        return indices, int(is_dropped.sum())


def _operands(tokens: Any, parameters: Any) -> tuple[Any, Any]:
    library = library_of(tokens)
    dtype = library.float64 if tokens.dtype == library.float64 else library.float32
    return cast(tokens, dtype), cast(libraries.moved_like(parameters, tokens), dtype)


def _through_softmax(probabilities: Any, gradient: Any) -> Any:
    """Return the gradient of a softmax's input, given that of its output."""
    mean = (probabilities * gradient).sum(1)[:, None]
    return probabilities * (gradient - mean)


class _History:
    """Lets the backward pass, which routes again, notice that it would route other values."""

    def __init__(self) -> None:
        self._parameters: Any = None  # as the latest `route` saw them
        self._logits: dict[int, Any] = {}  # by the id of tokens that are still alive

    def record(self, tokens: Any, parameters: Any, logits: Any) -> None:
        self._parameters = parameters
        if id(tokens) not in self._logits:
            weakref.finalize(tokens, self._logits.pop, id(tokens), None).atexit = False
        self._logits[id(tokens)] = logits

    def check_unchanged(self, tokens: Any, parameters: Any, logits: Any) -> None:
        if self._parameters is not None and not have_same_values(self._parameters, parameters):
            raise ValueError("the router's parameters have changed since route; run backward first")
        earlier = self._logits.get(id(tokens))
        if earlier is not None and _differ(earlier, logits):
            raise ValueError(
                "tokens, or the router's parameters, have changed since these tokens were routed; "
                "run backward first"
            )


def _differ(earlier: Any, logits: Any) -> bool:
    if earlier.shape != logits.shape:
        return True
    if len(logits) == 0:
        return False
    return bool(abs(earlier - logits).max() > LOGIT_TOLERANCE * abs(earlier).max())


# Not an attribute, so that a router's copies and pickles start without one.
_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


def _history_of(router: object) -> _History:
    return _histories.setdefault(router, _History())
