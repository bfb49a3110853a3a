"""Linear layers whose weight is divided among ranks, as in Megatron's tensor parallelism."""

import contextlib
import copy
import functools
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.arrays.buffer import split_evenly
from hpccoll.arrays.dtypes import FLOATS
from hpccoll.arrays.libraries import Snapshots
from hpccoll.config.values import check_at_least
from hpccoll.group.process_group import ProcessGroup
from hpccoll.parallel.replicas import (
    group_or_default,
    mark_part,
    register_layer,
    require_whole,
    signed,
    tensor_group,
)

OUT_AXIS, IN_AXIS = 0, 1  # of a weight, as in `torch.nn.Linear`
SEED_LIMIT = 2**62

_layers_made: weakref.WeakKeyDictionary[ProcessGroup, Counter[str]] = weakref.WeakKeyDictionary()


class Exchange(NamedTuple):
    """A collective that is a linear map, and its transpose. Neither writes to its argument."""

    forward: Callable[[Any], Any]
    backward: Callable[[Any], Any]

    def transposed(self) -> "Exchange":
        return Exchange(self.backward, self.forward)

    def signed(self, group: ProcessGroup, call: str) -> "Exchange":
        if self == NO_EXCHANGE:
            return self

        def run(exchange: Callable[[Any], Any], direction: str, x: Any) -> Any:
            with signed(group, f"the {direction} pass of {call}"):
                return exchange(x)

        forward = functools.partial(run, self.forward, "forward")
        return Exchange(forward, functools.partial(run, self.backward, "backward"))

    def recorded(self, x: Any) -> Any:
        """Return `forward(x)` of a tensor, differentiably. If one rank runs backward, all must."""
        from hpccoll.parallel.autograd import Exchanged

        return x if self == NO_EXCHANGE else Exchanged.apply(x, self.forward, self.backward)


def _identity(x: Any) -> Any:
    return x


NO_EXCHANGE = Exchange(_identity, _identity)


class Partition:
    """An axis of `length` elements, divided among a group's ranks as `array_split` divides it.

    In its exchanges, a value that every rank holds is one value, and every rank has its gradient.
    """

    def __init__(self, group: ProcessGroup, length: int) -> None:
        self.group = group
        self.counts = split_evenly(length, group.size)
        self.count = self.counts[group.rank]
        self.start = sum(self.counts[: group.rank])

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a copy of a model uses the same group

    def own_part(self, whole: Any, axis: int = -1) -> Any:
        library = libraries.library_of(whole)
        rows = library.moveaxis(whole, axis, 0)[self.start : self.start + self.count]
        return libraries.copy_of(library.moveaxis(rows, 0, axis))

    def join(self, part: Any, axis: int = -1) -> Any:
        library = libraries.library_of(part)
        rows = self.group.all_gather(library.moveaxis(part, axis, 0), counts=self.counts)
        return libraries.copy_of(library.moveaxis(rows, 0, axis))

    def add_up(self, term: Any) -> Any:
        return self.group.all_reduce(term, out=libraries.new_empty(term, term.shape))

    def share(self, whole: Any) -> Any:
        require_whole(self.group, whole)
        return whole

    def scatter(self, whole: Any) -> Any:
        return self.own_part(self.share(whole))

    def gathering(self) -> Exchange:
        """From parts of the last axis to the whole on every rank. Its transpose scatters."""
        return Exchange(self.join, self.scatter)

    def summing(self) -> Exchange:
        """From a term on each rank to the sum on every rank. Its transpose hands out copies."""
        return Exchange(self.add_up, self.share)


class Identity:
    """Names a layer and its calls alike on all ranks, without communicating.

    Only layers that are otherwise alike are told apart by the order in which they were made, so a
    rank may make others for itself.
    """

    def __init__(self, group: ProcessGroup, description: str) -> None:
        made = _layers_made.setdefault(group, Counter())
        made[description] += 1
        self.name = f"{description} number {made[description]}"
        self._calls = self._copies = 0

    def __deepcopy__(self, memo: object) -> Self:
        self._copies += 1
        other = copy.copy(self)
        other.name, other._calls, other._copies = f"{self.name}, copy {self._copies}", 0, 0
        return other

    def next_call(self) -> str:
        self._calls += 1
        return f"call {self._calls} of {self.name}"


class Saved(NamedTuple):
    """What `forward` keeps for `backward`: copies, which the program cannot change in between."""

    x: Any
    weight: Any
    call: str


class _ParallelLinear:
    """`x @ weight.T + bias`, between two exchanges that a subclass chooses."""

    _divided_axis: ClassVar[int]
    _before: Exchange
    _after: Exchange
    _input_width: int
    _output_width: int

    def __new__(cls, *args: Any, dtype: Any = None, **kwargs: Any) -> Self:
        layer_class: Any = cls
        if libraries.is_torch_dtype(dtype):
            layer_class = _as_module(layer_class)
        layer: Self = super().__new__(layer_class)
        return layer

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: ProcessGroup | None,
        bias: bool,
        dtype: Any,
        device: Any,
        seed: int | None,
    ) -> None:
        super().__init__()
        group = group_or_default(group, tensor_group)
        is_collective = seed is None
        with group._refusing_on_error() if is_collective else contextlib.nullcontext():
            self.in_features = check_at_least("in_features", in_features, least=1)
            self.out_features = check_at_least("out_features", out_features, least=1)
            self._check_dtype(dtype)
            if not isinstance(bias, bool | np.bool_):
                raise TypeError("bias must be True or False; from_full() takes an array")
        seed = _draw_seed(group, dtype) if seed is None else check_at_least("seed", seed, least=0)

        shape = (self.out_features, self.in_features)
        self._partition = Partition(group, shape[self._divided_axis])
        description = f"{type(self).__name__}({self.in_features}, {self.out_features}, seed={seed})"
        self._identity = Identity(group, description)
        values = _draw_weight(seed, shape, self._divided_axis, self._partition)
        weight = libraries.from_numpy(values, dtype, device)
        self.weight = libraries.trainable(weight)
        self.bias = None
        if bias:
            self.bias = libraries.trainable(libraries.new_zeros(weight, (len(weight),)))
        if not libraries.is_tensor(weight):
            self.weight_grad = libraries.new_zeros(weight, weight.shape)
            self.bias_grad = libraries.new_zeros(weight, (len(weight),)) if bias else None
            self._snapshots = Snapshots()
        self._register()

    @classmethod
    def from_full(
        cls, weight: Any, bias: Any = None, group: ProcessGroup | None = None, **options: Any
    ) -> Self:
        """Copy this rank's part of an `(out_features, in_features)` weight, and of its bias.

        The layer takes the weight's library, dtype and device. `options` are `gather_output` or
        `input_is_parallel`.
        """
        _check_full(weight, bias)
        out_features, in_features = weight.shape
        options = dict(
            **options,
            bias=bias is not None,
            dtype=weight.dtype,
            device=libraries.device_of(weight),
            seed=0,
        )
        layer = cls(in_features, out_features, group, **options)
        own_part, detached = layer._partition.own_part, libraries.detached
        detached(layer.weight)[...] = own_part(detached(weight), cls._divided_axis)
        if bias is not None:
            bias = detached(bias)
            detached(layer.bias)[...] = own_part(bias) if layer._divides_bias else bias
        return layer

    def to_full(self) -> tuple[Any, Any]:
        """Return copies of the whole weight and bias, as `from_full` takes them. Collective."""
        with signed(self.group, f"to_full of {self._identity.name}"):
            weight = self._partition.join(libraries.detached(self.weight), self._divided_axis)
        if self.bias is None:
            return weight, None
        bias = libraries.detached(self.bias)
        return weight, self._partition.join(bias) if self._divides_bias else libraries.copy_of(bias)

    @property
    def group(self) -> ProcessGroup:
        return self._partition.group

    @property
    def _divides_bias(self) -> bool:
        """A whole bias is added after the ranks' terms are summed, or it would count many times."""
        return self._divided_axis == OUT_AXIS

    def _register(self) -> None:
        """Tell `sync_gradients` and `clip_grad_norm_` what this layer's arrays are."""
        if not libraries.is_tensor(self.weight):
            register_layer(self)
        names = ("weight", "bias") if self._divides_bias else ("weight",)
        for name in names:
            for array in getattr(self, name), getattr(self, f"{name}_grad", None):
                if array is not None:
                    mark_part(array, "layer", self.group.rank)

    def _exchanges(self, call: str) -> tuple[Exchange, Exchange]:
        return self._before.signed(self.group, call), self._after.signed(self.group, call)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has arrays of its own."""
        self.__dict__.update(state)
        self._register()

    def forward(self, x: Any) -> Any:
        """Return `y` with torch, and otherwise `(y, saved)`. Collective."""
        with self.group._refusing_on_error():
            self._check_activation(x, "x", self._input_width)
        call = self._identity.next_call()
        before, after = self._exchanges(call)
        if libraries.is_tensor(x):
            return self._output(before.recorded(x), after.recorded)
        own = before.forward(x)
        kept = libraries.copy_of(x) if own is x else own
        saved = Saved(kept, self._snapshots.take(self.weight), call)
        return self._output(kept, after.forward), saved

    def _output(self, x: Any, exchange: Any) -> Any:
        # In a graph, a transpose that Python made would keep a released weight's memory.
        linear = sys.modules["torch"].nn.functional.linear if libraries.is_tensor(x) else None
        y = linear(x, self.weight) if linear else _product(x, self.weight.T)
        if self.bias is None:
            return exchange(y)
        bias = libraries.cast(self.bias, y.dtype)  # they differ under autocast
        return exchange(y + bias) if self._divides_bias else exchange(y) + bias

    def backward(self, saved: Saved, grad_y: Any) -> Any:
        """Add to `weight_grad` and `bias_grad`, and return the input's gradient. Collective."""
        with self.group._refusing_on_error():
            self._check_backward(saved, grad_y)
        before, after = self._exchanges(saved.call)
        gradient = after.backward(grad_y)
        grad_x = before.backward(_product(gradient, saved.weight))
        rows = _as_rows(gradient)
        self.weight_grad += _product(rows.T, _as_rows(saved.x))
        if self.bias_grad is not None:
            self.bias_grad += rows.sum(axis=0, dtype=np.promote_types(rows.dtype, np.float32))
        return grad_x

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients added so far. `set_to_none` applies only to torch."""
        if libraries.is_tensor(self.weight):
            sys.modules["torch"].nn.Module.zero_grad(self, set_to_none)
            return
        self.weight_grad[...] = 0
        if self.bias_grad is not None:
            self.bias_grad[...] = 0

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.in_features}, {self.out_features}, "
            f"bias={self.bias is not None}, rank {self.group.rank} of {self.group.size})"
        )

    def _check_dtype(self, dtype: Any) -> None:
        if dtype is None or libraries.dtype_name(dtype) not in FLOATS.names:
            raise TypeError(f"dtype must be one of {', '.join(FLOATS.names)}, not {dtype}")
        if libraries.is_torch_dtype(dtype) and not isinstance(self, sys.modules["torch"].nn.Module):
            raise TypeError(
                f"to hold tensors, {type(self).__name__} must derive from nn.Module too"
            )

    def _check_backward(self, saved: object, grad_y: Any) -> None:
        if libraries.is_tensor(self.weight):
            raise TypeError("a torch layer gets its gradients from autograd: call loss.backward()")
        if not isinstance(saved, Saved) or saved.weight.shape != self.weight.shape:
            raise TypeError("saved must come from this layer's forward")
        self._check_activation(grad_y, "grad_y", self._output_width)
        if grad_y.shape[:-1] != saved.x.shape[:-1]:
            output_shape = (*saved.x.shape[:-1], self._output_width)
            raise ValueError(f"grad_y has shape {grad_y.shape}, but y had {output_shape}")

    def _check_activation(self, array: Any, name: str, width: int) -> None:
        libraries.check_floats(array, name)
        check_values_are_memory(array, name)
        kind, own_kind = libraries.kind_of(array), libraries.kind_of(self.weight)
        if kind != own_kind and not (_is_autocast(array) and _is_autocast(self.weight)):
            raise TypeError(f"{name} is {kind}, but the layer's dtype makes it {own_kind}")
        if tuple(array.shape[-1:]) != (width,):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but {self!r} needs a last axis of {width}"
            )


class ColumnParallelLinear(_ParallelLinear):
    """A linear layer of which each rank computes some of the output features.

    All ranks give the same input. Each gets its own features, or with `gather_output` all of them.
    A torch `dtype` makes a `torch.nn.Module`. A NumPy one makes a stage with `forward` and
    `backward`, on CuPy arrays if `device` is "cuda". Making one without a `seed` is collective.
    """

    _divided_axis = OUT_AXIS

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: ProcessGroup | None = None,
        *,
        dtype: Any,
        bias: bool = True,
        gather_output: bool = False,
        device: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(in_features, out_features, group, bias, dtype, device, seed)
        self._before = self._partition.summing().transposed()
        self._after = self._partition.gathering() if gather_output else NO_EXCHANGE
        self._input_width = self.in_features
        self._output_width = self.out_features if gather_output else self._partition.count


class RowParallelLinear(_ParallelLinear):
    """A linear layer of which each rank multiplies some of the input features.

    Each rank gives its own features, or all of them if `input_is_parallel` is False. All get the
    whole output. The other arguments are `ColumnParallelLinear`'s.
    """

    _divided_axis = IN_AXIS

    def __init__(
        self,
        in_features: int,
        out_features: int,
        group: ProcessGroup | None = None,
        *,
        dtype: Any,
        bias: bool = True,
        input_is_parallel: bool = True,
        device: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(in_features, out_features, group, bias, dtype, device, seed)
        scattering = self._partition.gathering().transposed()
        self._before = NO_EXCHANGE if input_is_parallel else scattering
        self._after = self._partition.summing()
        self._input_width = self._partition.count if input_is_parallel else self.in_features
        self._output_width = self.out_features


@functools.cache
def _as_module(layer_class: type) -> Any:
    """The classes cannot derive from `nn.Module` as they are defined, since torch is optional."""
    module_class = sys.modules["torch"].nn.Module
    if issubclass(layer_class, module_class):
        return layer_class
    attributes = {"__module__": layer_class.__module__, "__doc__": layer_class.__doc__}
    return type(layer_class.__name__, (layer_class, module_class), attributes)


def _is_autocast(array: Any) -> bool:
    if not libraries.is_tensor(array):
        return False
    torch = sys.modules["torch"]
    return array.dtype != torch.float64 and bool(torch.is_autocast_enabled(array.device.type))


def _as_rows(array: Any) -> Any:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])  # -1 fails if it is empty


def _product(x: Any, matrix: Any) -> Any:
    # NumPy would multiply once for each leading index, and would widen bfloat16.
    rows = libraries.cast(_as_rows(x) @ matrix, x.dtype)
    return rows.reshape(*x.shape[:-1], matrix.shape[-1])


def _check_full(weight: Any, bias: Any) -> None:
    libraries.check_floats(weight, "weight")
    check_values_are_memory(weight, "weight")
    if weight.ndim != 2:
        raise ValueError(f"weight must be (out_features, in_features), not {tuple(weight.shape)}")
    if bias is None:
        return
    libraries.check_floats(bias, "bias")
    check_values_are_memory(bias, "bias")
    kind, weight_kind = libraries.kind_of(bias), libraries.kind_of(weight)
    if kind != weight_kind:
        raise TypeError(f"bias is {kind}, but weight is {weight_kind}")
    if tuple(bias.shape) != (len(weight),):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but weight has {len(weight)} rows")


def _draw_seed(group: ProcessGroup, dtype: Any) -> int:
    """Follow `torch.manual_seed` or `numpy.random.seed` on the group's first rank. Collective."""
    # Every rank draws, so that generators which were in step stay so.
    if libraries.is_torch_dtype(dtype):
        seed = sys.modules["torch"].randint(SEED_LIMIT, (), device="cpu")
    else:
        seed = np.random.randint(SEED_LIMIT)
    return int(group.broadcast(int(seed)))


def _draw_weight(
    seed: int, shape: tuple[int, int], axis: int, partition: Partition
) -> NDArray[np.float64]:
    """Return this rank's part along `axis` of a matrix that is distributed as `nn.Linear`'s.

    The matrix does not depend on how many ranks share it.
    """
    _, in_features = shape
    bound = 1 / math.sqrt(in_features)
    width = shape[1 - axis]
    # Each number takes one step of the generator, so the parts of earlier ranks can be skipped.
    bits = np.random.PCG64(seed)
    bits.advance(partition.start * width)
    rows = np.random.Generator(bits).uniform(-bound, bound, (partition.count, width))
    return np.moveaxis(rows, 0, axis)
