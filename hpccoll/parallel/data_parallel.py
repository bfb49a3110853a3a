"""Data parallelism: the reduction of the gradients of replicated weights."""

import gc
import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.arrays.adapt import check_values_are_memory, describe
from hpccoll.arrays.buffer import Buffer, check_writable, without_repeats
from hpccoll.arrays.dtypes import COMPLEXES, FLOATS
from hpccoll.group.mesh import Mesh, default_mesh
from hpccoll.group.process_group import ProcessGroup
from hpccoll.parallel.replicas import data_group, require_replicas, signed, weight_behind

GRADIENT_DTYPES = FLOATS + COMPLEXES


def sync_gradients(
    dense: Any,
    experts: Any = None,
    mesh: Mesh | ProcessGroup | None = None,
    *,
    average: bool = True,
) -> None:
    """Sum `dense` over `mesh["dp", "ep"]` and `experts` over `mesh["dp"]`, in place. Collective.

    Each is a sequence or dict of gradient arrays or of torch parameters, or None. With `average`
    both are divided by dp * ep, which gives the gradient of the mean of the ranks' losses. A
    process group counts as a mesh whose only axis is `dp`.
    """
    if isinstance(experts, Mesh | ProcessGroup):
        raise TypeError(f"the second argument is experts; pass a {type(experts).__name__} as mesh=")
    if isinstance(mesh, ProcessGroup):
        dense_group, expert_group, expert_ranks = mesh, mesh, 1
    else:
        mesh = _check_mesh(mesh)
        expert_ranks = mesh.shape.get("ep", 1)
        if expert_ranks > 1:
            # A rank that has skipped the experts' backward pass must meet those that wait in it.
            with signed(mesh["ep"], "sync_gradients"):
                mesh["ep"].barrier()
        dense_group, expert_group = data_group(mesh), mesh["dp"]
    with dense_group._refusing_on_error():
        dense_gradients = _Gradients(dense, "dense")
        expert_gradients = _Gradients(experts, "experts")
        distinct_expert_arrays = _apart_from_dense(expert_gradients, dense_gradients)
    with signed(dense_group, f"sync_gradients with average={bool(average)}"):
        if dense_group is expert_group:
            require_replicas(dense_group, dense_gradients.weights | expert_gradients.weights)
        else:
            require_replicas(dense_group, dense_gradients.weights)
            with signed(expert_group, "sync_gradients, for the experts"):
                require_replicas(expert_group, expert_gradients.weights)

    op = "mean" if average else "sum"
    dense_gradients.reduce(dense_group, op)
    expert_gradients.reduce(expert_group, op)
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
        self.weights: dict[str, Any] = {}  # by name and shape; None if only the gradient is known
        self.identities: set[int] = set()
        self._parameters: list[tuple[Any, Any]] = []
        for key, entry in keyed(() if entries is None else entries, name).items():
            is_frozen = libraries.is_parameter(entry) and not entry.requires_grad
            if not is_frozen and id(entry) not in self.identities:  # tied weights come twice
                self.identities.add(id(entry))
                self._add(entry, f"{name}[{key!r}]")

    def _add(self, entry: Any, name: str) -> None:
        refuse_released(entry, name)
        array, weight = entry, weight_behind(entry)
        if is_trained(entry):
            check_values_are_memory(entry, name)
            array = libraries.new_zeros(entry, entry.shape) if entry.grad is None else entry.grad
            weight = entry
            self._parameters.append((entry, array))
        # Checked now, so that a bad expert is refused before the dense gradients change.
        buffer = describe_gradient(array, name)
        self.arrays.append(libraries.detached(array))
        self.buffers.append(buffer)
        self.names.append(name)
        self.weights[f"the {buffer.shape} array {name}"] = weight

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
        raise TypeError(f"mesh must be a Mesh or a ProcessGroup, not {type(mesh).__name__}")
    if "dp" not in mesh.shape:
        raise ValueError(f"mesh needs an axis 'dp', but its shape is {mesh.shape}")
    return mesh


def is_trained(entry: Any) -> bool:
    """Whether `entry` stands for its `.grad`, and is not a gradient itself."""
    return libraries.is_tensor(entry) and entry.requires_grad and entry.is_leaf


def refuse_released(entry: Any, name: str) -> None:
    if getattr(entry, "is_released", False):
        raise ValueError(f"{name} is held by a ShardedParameters; give that one's shard")


def describe_gradient(array: Any, name: str) -> Buffer:
    libraries.library_of(array, name)
    buffer = describe(array, name)
    check_writable(buffer, name)
    if buffer.dtype.newbyteorder("=") not in GRADIENT_DTYPES:
        raise TypeError(f"{name} must hold floating-point numbers, not {buffer.dtype}")
    return buffer


def keyed(arrays: Any, name: str) -> dict[Any, Any]:
    """Return a sequence's entries by index, or a mapping's in an order that all ranks share."""
    if isinstance(arrays, Mapping):
        return {key: arrays[key] for key in sorted(arrays, key=repr)}
    if not isinstance(arrays, Iterable) or hasattr(arrays, "shape"):
        raise TypeError(
            f"{name} must be a sequence or dict of arrays, such as model.parameters(), "
            f"not {type(arrays).__name__}"
        )
    if isinstance(arrays, set | frozenset):
        raise TypeError(f"{name} is a set, whose order differs between ranks; give a list")
    is_begun = inspect.isgenerator(arrays) and arrays.gi_suspended
    looks_spent = _looks_spent(arrays)
    entries = dict(enumerate(arrays))
    if is_begun or (looks_spent and not entries):
        raise ValueError(
            f"{name} is an iterator that has been used before, so has lost entries; "
            "call model.parameters() again, or keep a list"
        )
    return entries


def _looks_spent(thing: object) -> bool:
    """An empty model is legal, so it is not enough that an iterator yields nothing.

    Python's own iterators let go of their source when it ends, or wrap one that shows it.
    """
    if inspect.isgenerator(thing):
        return inspect.getgeneratorstate(thing) == inspect.GEN_CLOSED
    if not isinstance(thing, Iterator):
        return False
    held = [each for each in gc.get_referents(thing) if each is not type(thing)]
    inner = [member for each in held if type(each) is tuple for member in each]  # as in `map`
    return not held or any(map(_looks_spent, held + inner))
