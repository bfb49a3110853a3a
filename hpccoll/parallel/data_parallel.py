"""Data parallelism: the reduction of gradients, for replicated weights and for sharded ones."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import check_values_are_memory, describe
from hpccoll.arrays.buffer import Buffer, check_writable, without_repeats
from hpccoll.arrays.counts import split_evenly
from hpccoll.arrays.dtypes import COMPLEXES, FLOATS
from hpccoll.errors import MismatchError
from hpccoll.group import lockstep
from hpccoll.group.mesh import Mesh, default_mesh
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.parallel.replicas import data_group, group_or_default, require_replicas, weight_behind

GRADIENT_DTYPES = FLOATS + COMPLEXES
REFUSED = "parameters that were refused"


def sync_gradients(
    dense: Any, experts: Any = None, mesh: Mesh | None = None, *, average: bool = True
) -> None:
    """Sum `dense` over `mesh["dp", "ep"]` and `experts` over `mesh["dp"]`, in place. Collective.

    Each is a sequence or dict of gradient arrays or of torch parameters, or None. With `average`
    both are divided by dp * ep, which gives the gradient of the mean of the ranks' losses.
    """
    mesh = _check_mesh(mesh)
    expert_ranks = mesh.shape.get("ep", 1)
    if expert_ranks > 1:
        # A rank that has skipped the experts' backward pass must meet those that wait in it.
        mesh["ep"].barrier()
    dense_group = data_group(mesh)
    with lockstep.refusing_on_error(dense_group):
        dense_gradients = _Gradients(dense, "dense")
        expert_gradients = _Gradients(experts, "experts")
        distinct_expert_arrays = _apart_from_dense(expert_gradients, dense_gradients)
    if dense_group is mesh["dp"]:
        require_replicas(dense_group, dense_gradients.weights | expert_gradients.weights)
    else:
        require_replicas(dense_group, dense_gradients.weights)
        require_replicas(mesh["dp"], expert_gradients.weights)

    op = "mean" if average else "sum"
    dense_gradients.reduce(dense_group, op)
    expert_gradients.reduce(mesh["dp"], op)
    # An expert's gradient came with the tokens of all its `ep` ranks, so it is a sum over them.
    if average and expert_ranks > 1:
        for array in distinct_expert_arrays:
            libraries.divide_in_place(libraries.detached(array), expert_ranks)


class _Gradients:
    """The arrays behind one argument, with zeros where a parameter has no gradient on this rank."""

    def __init__(self, entries: Any, name: str) -> None:
        self.arrays: list[Any] = []
        self.buffers: list[Buffer] = []
        self.names: list[str] = []
        self.weights: dict[str, Any] = {}  # by name, and None where only the gradient is known
        self.identities: set[int] = set()
        self._parameters: list[tuple[Any, Any]] = []
        for key, entry in _keyed(() if entries is None else entries, name).items():
            is_frozen = libraries.is_parameter(entry) and not entry.requires_grad
            if not is_frozen and id(entry) not in self.identities:  # tied weights come twice
                self.identities.add(id(entry))
                self._add(entry, f"{name}[{key!r}]")

    def _add(self, entry: Any, name: str) -> None:
        libraries.library_of(entry, name)
        check_values_are_memory(entry, name)
        array, weight = entry, weight_behind(entry)
        if libraries.is_tensor(entry) and entry.requires_grad and entry.is_leaf:
            array = libraries.new_zeros(entry, entry.shape) if entry.grad is None else entry.grad
            weight = entry
            self._parameters.append((entry, array))
        # Checked now, so that a bad expert is refused before the dense gradients change.
        buffer = describe(array, name)
        check_writable(buffer, name)
        if buffer.dtype.newbyteorder("=") not in GRADIENT_DTYPES:
            raise TypeError(f"{name} must hold floating-point numbers, not {buffer.dtype}")
        self.arrays.append(libraries.detached(array))
        self.buffers.append(buffer)
        self.names.append(name)
        self.weights[name] = weight

    def reduce(self, group: ProcessGroup, op: str) -> None:
        if not self._parameters:
            group.all_reduce_many(self.arrays, op)
            return
        # A parameter that no rank used keeps None, so that optimisers skip it as in one process.
        is_used_here = [parameter.grad is not None for parameter, _ in self._parameters]
        _, like = self._parameters[0]
        usage = like.new_tensor(is_used_here, dtype=libraries.library_of(like).float32)
        group.all_reduce_many([*self.arrays, usage], op)
        if all(is_used_here):
            return  # without waiting for a GPU to hand over `usage`
        for (parameter, array), share in zip(self._parameters, usage.tolist(), strict=True):
            if share:
                parameter.grad = array


def _apart_from_dense(experts: _Gradients, dense: _Gradients) -> list[Any]:
    """Return the experts' arrays, with one for any that are views of the same memory."""
    if not experts.arrays:
        return []
    own = without_repeats(experts.buffers, experts.names)
    joint = without_repeats(dense.buffers + experts.buffers, dense.names + experts.names)
    is_any_repeated = not set(map(id, own)) <= set(map(id, joint))
    if is_any_repeated or dense.identities & experts.identities:
        raise ValueError("dense and experts have an entry in common; leave experts out of dense")
    return [buffer.array for buffer in own]


def _check_mesh(mesh: object) -> Mesh:
    if mesh is None:
        mesh = default_mesh()
        if mesh is None:
            raise ValueError("there is no default mesh: pass one, or call init_model_parallel()")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, not {type(mesh).__name__}")
    if "dp" not in mesh.shape:
        raise ValueError(f"mesh needs an axis 'dp', but its shape is {mesh.shape}")
    return mesh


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
        self._counts = split_evenly(self._length, self.group.size)
        shard = libraries.new_empty(first, (self._counts[self.group.rank],))
        whole = self._flatten(arrays, shard) if self.group.rank == 0 else None
        self.shard = libraries.trainable(self.group.scatter(whole, out=shard))
        self._torch_parameters = arrays if libraries.is_parameter(first) else {}
        self.release()

    def gather(self) -> Any:
        """Return the whole parameters, as a list or as a dict if they came in one. Collective."""
        arrays = self._views(self.group.all_gather(self.shard, counts=self._counts))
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
        return f"<ShardedParameters: {self._counts[self.group.rank]} of {self._length} elements>"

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
        arrays = _keyed(gradients, "gradients")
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
    arrays = _keyed(parameters, "parameters")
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


def _keyed(arrays: Any, name: str) -> dict[Any, Any]:
    """Return a sequence's entries by index, or a mapping's in an order that all ranks share."""
    if isinstance(arrays, Mapping):
        return {key: arrays[key] for key in sorted(arrays, key=repr)}
    if not isinstance(arrays, Iterable) or hasattr(arrays, "shape"):
        raise TypeError(
            f"{name} must be a sequence or dict of arrays, such as model.parameters(), "
            f"not {type(arrays).__name__}"
        )
    return dict(enumerate(arrays))
