"""Fully sharded data parallelism: each rank keeps a part of the weights and of their gradient."""

from __future__ import annotations

import itertools
import math
import secrets
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import check_values_are_memory
from hpccoll.arrays.buffer import split_evenly
from hpccoll.errors import MismatchError
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.parallel import replicas
from hpccoll.parallel.data_parallel import keyed
from hpccoll.parallel.replicas import Piece, signed

if TYPE_CHECKING:
    from hpccoll.parallel.held import HeldParameters

REFUSED = "parameters that were refused"
IDENTITY_BITS = 48


class ShardedParameters:
    """A sequence or dict of arrays, flattened, joined and divided among the ranks of `group`.

    Making one is collective, and takes the values of the group's first rank. torch `Parameter`s
    are taken over: they are empty except between `gather` and `reduce_gradients` or `release`,
    and what is written to them in between goes to the shard.

    Attributes:
        shard: This rank's elements, to be updated in place. With torch it is a `Parameter`.
        group: The ranks that share the parameters.
    """

    @signals.deferred
    def __init__(self, parameters: Any, group: ProcessGroup | None = None) -> None:
        self.group = replicas.group_or_default(group, replicas.data_group)
        try:
            arrays = _check_parameters(parameters)
        except (TypeError, ValueError):
            self.group.all_gather_object((REFUSED, 0))  # or the other ranks would wait for this one
            raise
        first = next(iter(arrays.values())) if arrays else _no_parameter()
        self._shapes = {key: tuple(array.shape) for key, array in arrays.items()}
        description = f"{libraries.kind_of(first)} of shapes {self._shapes}"
        self._identity = _agree(self.group, description if arrays else "an empty set of parameters")

        self._dict_keys = list(parameters) if isinstance(parameters, Mapping) else None
        self._length = sum(map(math.prod, self._shapes.values()))
        self._counts = split_evenly(self._length, self.group.size)
        shard = libraries.new_empty(first, (self._counts[self.group.rank],))
        whole = self._flatten(arrays, shard) if self.group.rank == 0 else None
        self.shard = libraries.trainable(self.group.scatter(whole, out=shard))
        start = sum(self._counts[: self.group.rank])
        self._pieces = self._cut_into_pieces(arrays, start)
        replicas.mark_shard(self.shard, self._pieces)

        self._torch_parameters = arrays if libraries.is_parameter(first) else {}
        self._held: HeldParameters | None = None
        if libraries.is_parameter(first):
            from hpccoll.parallel import held

            span = slice(start, start + len(shard))
            spans = [piece.span for piece in self._pieces]
            self._held = held.HeldParameters(list(arrays.values()), self.shard, span, spans)

    def gather(self) -> Any:
        """Return the whole parameters, as a list or as a dict if they came in one. Collective."""
        with self.group._refusing_on_error():
            self._keep_writes()
        with self._signed("gather"):
            self._agree_on_writes()
            out = None if self._held is None else self._held.memory()
            whole = self.group.all_gather(self.shard, counts=self._counts, out=out)
        if self._held is not None:
            self._held.fill(whole)
        arrays = self._torch_parameters or self._views(whole)
        if self._dict_keys is None:
            return list(arrays.values())
        return {key: arrays[key] for key in self._dict_keys}

    def reduce_gradients(self, gradients: Any = None, *, average: bool = True) -> Any:
        """Return the shard's part of the ranks' mean gradient, or of their sum. Collective.

        `gradients` is laid out as the parameters are, with None for zeros, and defaults to the
        `.grad` of torch `Parameter`s. Those are released, and the result is added to `shard.grad`.
        """
        with self.group._refusing_on_error():
            whole = self._flatten(self._check_gradients(gradients), self.shard)
            self._keep_writes()
        with self._signed("reduce_gradients"):
            self._agree_on_writes()
            gradient = self.group.reduce_scatter(whole, "mean" if average else "sum")
        if self._held is not None:
            self._held.release()
        if libraries.is_tensor(gradient):
            earlier = self.shard.grad
            self.shard.grad = gradient.clone() if earlier is None else earlier.add_(gradient)
        if self._held is not None:
            self._held.gradients.on_added_to_shard()
        replicas.mark_shard(gradient, self._pieces)
        return gradient

    def release(self) -> None:
        """Free the torch `Parameter`s, and drop their gradients. Other arrays are the caller's."""
        if self._held is not None:
            self._held.keep_writes()
            self._held.release()

    def __repr__(self) -> str:
        return f"<ShardedParameters: {self._counts[self.group.rank]} of {self._length} elements>"

    def _signed(self, call: str) -> AbstractContextManager[None]:
        return signed(self.group, f"{call} of the ShardedParameters {self._identity:x}")

    def _keep_writes(self) -> None:
        if self._held is not None:
            self._held.keep_writes()

    def _agree_on_writes(self) -> None:
        """A rank keeps only its shard's part of a write, so all ranks must have made it."""
        held = self._held
        if held is None:
            return
        own = np.array([held.checksum, -held.checksum, held.has_lost_a_write], np.int64)
        greatest, negated_least, has_lost_a_write = self.group.all_reduce(own, "max")
        held.checksum, held.has_lost_a_write = 0, False
        if greatest != -negated_least:
            held.release()
            raise MismatchError(
                "the ranks wrote different values to the gathered parameters, and each has kept "
                "only its shard's; make the same change, such as load_state_dict, on all of them"
            )
        if has_lost_a_write:
            held.release()
            raise ValueError(
                "a write was lost: parameters were changed while released, or they and the shard "
                "were both changed while gathered; call gather() just before changing them"
            )

    def _cut_into_pieces(self, arrays: dict[Any, Any], start: int) -> list[Piece]:
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        bounds = [max(bound - start, 0) for bound in itertools.accumulate(sizes, initial=0)]
        return [
            Piece(self._identity, n, slice(*bounds[n : n + 2]), sizes[n], replicas.parts_of(array))
            for n, array in enumerate(arrays.values())
        ]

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
            if self._held is None:
                raise TypeError("gradients must be given, unless the parameters are torch's")
            if not self._held.is_gathered:
                raise ValueError(
                    "the parameters are released, so have no gradients: gather() first"
                )
            self._held.gradients.notice_zero_grad()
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
    first = next(iter(arrays.values()), None)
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
        if libraries.is_parameter(array):
            from hpccoll.parallel.held import is_held

            if is_held(array):
                raise ValueError(f"{name} already belongs to another ShardedParameters")
    return arrays


def _no_parameter() -> Any:
    """Stands for the first parameter of a stage that has none."""
    torch = sys.modules.get("torch")
    return libraries.trainable(np.empty(0) if torch is None else torch.empty(0))


def _check_like(array: Any, name: str, model: Any, model_name: str) -> None:
    libraries.check_floats(array, name)
    check_values_are_memory(array, name)
    kind, model_kind = (
        f"{libraries.kind_of(each)} on {libraries.device_of(each)}" for each in (array, model)
    )
    if kind != model_kind:
        raise TypeError(f"{name} is {kind}, but {model_name} is {model_kind}")


def _agree(group: ProcessGroup, description: str) -> int:
    """Raise unless all ranks give `description`. Return a number that no other object has."""
    reports = group.all_gather_object((description, secrets.randbits(IDENTITY_BITS)))
    for rank, (other, _) in enumerate(reports):
        if other != description:
            raise MismatchError(f"rank {group.rank} gave {description}, but rank {rank} {other}")
    _, identity = reports[0]
    return int(identity)
