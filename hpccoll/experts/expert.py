"""The built-in expert: a two-layer perceptron with one flat array of parameters."""

import itertools
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.libraries import (
    Snapshots,
    cast,
    from_numpy,
    is_tensor,
    library_of,
    matmul,
    moved_like,
)
from hpccoll.experts.activations import ACTIVATIONS
from hpccoll.experts.config import (
    ExpertParameters,
    check_params,
    check_rows,
    check_shape,
    check_whole,
    first_weights,
)


class Layers(NamedTuple):
    """The parts of `parameters`, in their order."""

    w1: Any
    b1: Any
    w2: Any
    b2: Any


class ForwardState(NamedTuple):
    """What the backward pass needs of the forward one."""

    x: Any
    hidden: Any  # before the activation function
    parameters: Any


class Expert:
    """Computes `activation(x @ w1 + b1) @ w2 + b2` in float32.

    Attributes:
        expert_id: With `seed`, it decides the first weights. Biases start at zero.
        parameters: w1, b1, w2 and b2, flattened and joined: a NumPy array, or with
            `device="cuda"` a CuPy one. It may be changed in place, or replaced.
    """

    def __init__(
        self, expert_id: int, params: ExpertParameters, seed: int = 0, *, device: Any = None
    ) -> None:
        check_params(params)
        self.expert_id = check_whole("expert_id", expert_id, least=0)
        self._params = params
        self._shapes = Layers(
            w1=(params.input_dim, params.hidden_dim),
            b1=(params.hidden_dim,),
            w2=(params.hidden_dim, params.output_dim),
            b2=(params.output_dim,),
        )
        self._bounds = list(itertools.accumulate(map(math.prod, self._shapes), initial=0))

        values = np.zeros(self._bounds[-1], np.float32)
        layers = self._split(values)
        seed = check_whole("seed", seed, least=0)
        w1, w2 = first_weights(seed, self.expert_id, self._shapes.w1, self._shapes.w2)
        layers.w1[...], layers.w2[...] = w1, w2
        self.parameters = from_numpy(values, np.float32, device)

    def forward(self, x: Any) -> Any:
        """Return `(rows, output_dim)` values with the library, dtype and device of `x`."""
        check_rows(x, "x", self._params.input_dim)
        self._check_parameters()
        # Autograd notices a later change to a tensor, but not to another library's array.
        needs_snapshot = is_tensor(x) and x.requires_grad and not is_tensor(self.parameters)
        y, _ = self._forward(x, self._snapshot() if needs_snapshot else self.parameters)
        return y

    __call__ = forward

    def __repr__(self) -> str:
        return f"Expert({self.expert_id}, {self._params})"

    def _check_parameters(self) -> None:
        name = f"the parameters of expert {self.expert_id}"
        check_shape(self.parameters, name, (self._bounds[-1],))

    @cached_property
    def _snapshots(self) -> Snapshots:
        return Snapshots()

    def _snapshot(self) -> Any:
        return self._snapshots.take(self.parameters)

    def _split(self, flat: Any) -> Layers:
        spans = zip(itertools.pairwise(self._bounds), self._shapes, strict=True)
        return Layers(*(flat[start:stop].reshape(shape) for (start, stop), shape in spans))

    def _layers_for(self, x: Any, parameters: Any) -> Layers:
        return self._split(cast(moved_like(parameters, x), library_of(x).float32))

    def _forward(self, x: Any, parameters: Any) -> tuple[Any, ForwardState]:
        layers = self._layers_for(x, parameters)
        hidden = matmul(cast(x, layers.w1.dtype), layers.w1) + layers.b1
        y = matmul(ACTIVATIONS[self._params.activation].value(hidden), layers.w2) + layers.b2
        return cast(y, x.dtype), ForwardState(x, hidden, parameters)

    def _backward(self, saved: ForwardState, grad_y: Any) -> tuple[Any, Any]:
        """Return the gradients of `x` and of `parameters`."""
        activation = ACTIVATIONS[self._params.activation]
        layers = self._layers_for(saved.x, saved.parameters)
        x, grad_y = cast(saved.x, layers.w1.dtype), cast(grad_y, layers.w1.dtype)
        grad_hidden = matmul(grad_y, layers.w2.T) * activation.slope(saved.hidden)
        gradients = Layers(
            w1=matmul(x.T, grad_hidden),
            b1=grad_hidden.sum(0),
            w2=matmul(activation.value(saved.hidden).T, grad_y),
            b2=grad_y.sum(0),
        )
        flat = library_of(x).concatenate([gradient.reshape(-1) for gradient in gradients])
        grad_x = matmul(grad_hidden, layers.w1.T)
        return cast(grad_x, saved.x.dtype), moved_like(flat, saved.parameters)
