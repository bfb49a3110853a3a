"""Fully sharded data parallelism: between steps, each rank keeps one part of the weights."""

import math
from collections.abc import Mapping
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.errors import MismatchError
from hpccoll.group import lockstep
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.parallel.arguments import keyed
from hpccoll.parallel.exchanges import Partition
from hpccoll.parallel.groups import data_group, group_or_default

REFUSED = "parameters that were refused"


class ShardedParameters:
    """A sequence or dict of arrays, flattened, joined and divided among the ranks of `group`.

    Making one is collective, and takes the values of the group's first rank. torch `Parameter`s
    are taken over: they are empty except between `gather` and `reduce_gradients` or `release`.

    Attributes:
        shard: This rank's elements, to be updated in place. With torch it is a `Parameter`.
        group: The ranks that share the parameters.
    """

    @signals.deferred
    def __init__(self, parameters: Any, group: ProcessGroup | None = None) -> None:
        self.group = group_or_default(group, data_group)
        try:
            arrays = _check_parameters(parameters)
        except (TypeError, ValueError):
            self.group.all_gather_object(REFUSED)  # or the other ranks would wait for this one
            raise
        first = next(iter(arrays.values()))
        self._shapes = {key: tuple(array.shape) for key, array in arrays.items()}
        _require_agreement(self.group, f"{libraries.kind_of(first)} of shapes {self._shapes}")

        self._dict_keys = list(parameters) if isinstance(parameters, Mapping) else None
        self._length = sum(map(math.prod, self._shapes.values()))
        self._partition = Partition(self.group, self._length)
        shard = libraries.new_empty(first, (self._partition.count,))
        whole = self._flatten(arrays, shard) if self.group.rank == 0 else None
        self.shard = libraries.trainable(self.group.scatter(whole, out=shard))
        self._torch_parameters = arrays if libraries.is_parameter(first) else {}
        self.release()

    def gather(self) -> Any:
        """Return the whole parameters, as a list or as a dict if they came in one. Collective."""
        arrays = self._views(self.group.all_gather(self.shard, counts=self._partition.counts))
        for key, parameter in self._torch_parameters.items():
            parameter.data = arrays[key]
        self._is_gathered = True
        arrays |= self._torch_parameters
        if self._dict_keys is None:
            return list(arrays.values())
        return {key: arrays[key] for key in self._dict_keys}

    def reduce_gradients(self, gradients: Any = None, *, average: bool = True) -> Any:
        """Return the shard's part of the ranks' mean gradient, or of their sum. Collective.

        `gradients` is laid out as the parameters are, with None for zeros, and defaults to the
        `.grad` of torch `Parameter`s. Those are released, and the result is added to `shard.grad`.
        """
        with lockstep.refusing_on_error(self.group):
            whole = self._flatten(self._check_gradients(gradients), self.shard)
        gradient = self.group.reduce_scatter(whole, "mean" if average else "sum")
        self.release()
        if libraries.is_tensor(gradient):
            earlier = self.shard.grad
            self.shard.grad = gradient.clone() if earlier is None else earlier.add_(gradient)
        return gradient

    def release(self) -> None:
        """Empty the torch `Parameter`s, and drop their gradients. Other arrays are the caller's."""
        for parameter in self._torch_parameters.values():
            parameter.grad = None
            parameter.data = parameter.new_empty(0)
        self._is_gathered = False

    def __repr__(self) -> str:
        return f"<ShardedParameters: {self._partition.count} of {self._length} elements>"

    def _views(self, whole: Any) -> dict[Any, Any]:
        views = {}
        start = 0
        for key, shape in self._shapes.items():
            stop = start + math.prod(shape)
            views[key] = whole[start:stop].reshape(shape)
            start = stop
        return views

    def _flatten(self, arrays: dict[Any, Any], like: Any) -> Any:
        whole = libraries.new_empty(like, (self._length,))
        for key, view in self._views(whole).items():
            view[...] = 0 if arrays[key] is None else libraries.detached(arrays[key])
        return whole

    def _check_gradients(self, gradients: Any) -> dict[Any, Any]:
        if gradients is None:
            if not self._torch_parameters:
                raise TypeError("gradients must be given, unless the parameters are torch's")
            if not self._is_gathered:
                raise ValueError(
                    "the parameters are released, so have no gradients: gather() first"
                )
            gradients = {key: parameter.grad for key, parameter in self._torch_parameters.items()}
        arrays = keyed(gradients, "gradients")
        if arrays.keys() != self._shapes.keys():
            raise ValueError(
                f"gradients has the entries {list(arrays)}, but the parameters {list(self._shapes)}"
            )
        for key, array in arrays.items():
            if array is None:
                continue
            name, shape = f"gradients[{key!r}]", self._shapes[key]
            _check_like(array, name, self.shard, "the shard")
            if tuple(array.shape) != shape:
                raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have {shape}")
        return arrays


def _check_parameters(parameters: Any) -> dict[Any, Any]:
    arrays = keyed(parameters, "parameters")
    if not arrays:
        raise ValueError("parameters is empty")
    first = next(iter(arrays.values()))
    names: dict[int, str] = {}
    for key, array in arrays.items():
        name = f"parameters[{key!r}]"
        _check_like(array, name, first, "the first parameter")
        if names.setdefault(id(array), name) != name:
            raise ValueError(f"{name} is also {names[id(array)]}; give tied weights once")
        if libraries.is_parameter(array) != libraries.is_parameter(first):
            raise TypeError(f"parameters mixes torch Parameters with plain tensors, at {name}")
        if libraries.is_parameter(array) and not array.requires_grad:
            raise ValueError(f"{name} is frozen, but an optimiser moves all of a shard; omit it")
    return arrays


def _check_like(array: Any, name: str, model: Any, model_name: str) -> None:
    libraries.check_floats(array, name)
    check_values_are_memory(array, name)
    kind, model_kind = (
        f"{libraries.kind_of(each)} on {libraries.device_of(each)}" for each in (array, model)
    )
    if kind != model_kind:
        raise TypeError(f"{name} is {kind}, but {model_name} is {model_kind}")


def _require_agreement(group: ProcessGroup, description: str) -> None:
    for rank, other in enumerate(group.all_gather_object(description)):
        if other != description:
            raise MismatchError(f"rank {group.rank} gave {description}, but rank {rank} {other}")
