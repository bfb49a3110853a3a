"""Activation functions and their derivatives, for arrays of any library."""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hpccoll.arrays.libraries import cast, is_tensor, library_of


class Activation(NamedTuple):
    value: Callable[[Any], Any]
    slope: Callable[[Any], Any]


def _relu(x: Any) -> Any:
    return x.relu() if is_tensor(x) else library_of(x).maximum(x, 0)


def _relu_slope(x: Any) -> Any:
    return cast(x > 0, x.dtype)


def _tanh(x: Any) -> Any:
    return library_of(x).tanh(x)


def _tanh_slope(x: Any) -> Any:
    return 1 - _tanh(x) ** 2


def _sigmoid(x: Any) -> Any:
    return (1 + _tanh(x / 2)) / 2  # unlike exp(-x), this cannot overflow


def _silu(x: Any) -> Any:
    return x * _sigmoid(x)


def _silu_slope(x: Any) -> Any:
    gate = _sigmoid(x)
    return gate * (1 + x * (1 - gate))


@cache
def _host_erf() -> Any:
    """NumPy has no erf."""
    import numba

    return numba.vectorize(["float32(float32)"])(lambda x: math.erf(x))


def _erf(x: Any) -> Any:
    if is_tensor(x):
        return x.erf()
    if isinstance(x, np.ndarray):
        return _host_erf()(x)
    return importlib.import_module("cupyx.scipy.special").erf(x)


def _normal_cdf(x: Any) -> Any:
    return (1 + _erf(x / math.sqrt(2))) / 2


def _gelu(x: Any) -> Any:
    return x * _normal_cdf(x)


def _gelu_slope(x: Any) -> Any:
    density = library_of(x).exp(-x * x / 2) / math.sqrt(math.tau)
    return _normal_cdf(x) + x * density


ACTIVATIONS = {
    "relu": Activation(_relu, _relu_slope),
    "gelu": Activation(_gelu, _gelu_slope),
    "silu": Activation(_silu, _silu_slope),
    "tanh": Activation(_tanh, _tanh_slope),
}
