"""The torch `Parameter`s that a `ShardedParameters` has taken over, between gathered and released.

Imported only by code that has a tensor in hand.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch

from hpccoll.arrays.libraries import have_same_values
from hpccoll.parallel.held_gradients import HeldGradients, ReducedGradient, bits

CHUNK_LENGTH = 2**18  # torch widens all that it sums, so a checksum is taken in parts

Function = TypeVar("Function")

_holders: weakref.WeakValueDictionary[int, "HeldParameters"] = weakref.WeakValueDictionary()


def _outside_inference_mode(function: Function) -> Function:
    """What is gathered for validation may be trained next, which an inference tensor cannot be."""
    return cast(Function, torch.inference_mode(False)(function))


def is_held(parameter: Any) -> bool:
    return id(parameter) in _holders or isinstance(parameter, _Released)


def setting_gradient_aside(parameter: Any) -> contextlib.AbstractContextManager[None]:
    """For code that takes a parameter's `grad` away and puts it back, which is no `zero_grad`."""
    holder = _holders.get(id(parameter))
    return contextlib.nullcontext() if holder is None else holder.gradients.unwatched(parameter)


def _refuse_replacement(module: Any, name: str, parameter: Any) -> None:
    earlier = module._parameters.get(name)
    if earlier is not parameter and id(earlier) in _holders:
        raise ValueError(
            f"{name} belongs to a ShardedParameters, which would not train its replacement; "
            "write into it while it is gathered, as load_state_dict does without assign=True"
        )


torch.nn.modules.module.register_module_parameter_registration_hook(_refuse_replacement)


class _Released:
    """Mixed into a parameter's class while it is empty, so that nothing saves it like that."""

    is_released = True

    def _refuse(self, *arguments: object) -> NoReturn:
        raise ValueError(
            "the parameter is released, and so empty: call its ShardedParameters' gather() on all "
            "ranks before state_dict(), or before saving or copying the model"
        )

    detach = __reduce_ex__ = __deepcopy__ = _refuse

    @property
    def grad(self) -> ReducedGradient | None:
        holder = _holders.get(id(self))
        return None if holder is None else holder.gradients.of_released(self)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            raise ValueError("the parameter is released, so takes no gradient: gather() first")
        if holder := _holders.get(id(self)):
            holder.gradients.clear(self, set_to_none=True)

    def __repr__(self) -> str:
        return "<released Parameter>"


@functools.cache
def _released_class(parameter_class: type) -> type:
    return type("ReleasedParameter", (_Released, parameter_class), {})


class HeldParameters:
    """`shard` has the elements `span` of the parameters, flattened and joined.

    `spans` says where in the shard each one's are.

    Attributes:
        checksum: Of the whole parameters, as they were when last released. Ranks whose checksums
            differ wrote different values, of which each has kept only its shard's.
        has_lost_a_write: Whether a released parameter was written to, or an element changed both
            in the shard and in its parameter.
    """

    def __init__(
        self, parameters: Sequence[Any], shard: Any, span: slice, spans: Sequence[slice]
    ) -> None:
        self._parameters = list(parameters)
        self._classes: list[Any] = [type(parameter) for parameter in parameters]
        self._shapes = [parameter.shape for parameter in parameters]
        self._sizes = [parameter.numel() for parameter in parameters]
        self._shard, self._span, self._spans = shard, span, spans
        self._whole: Any = None
        self._as_gathered: Any = None  # a copy of the shard
        self._versions: list[int] = []  # the parameters', when last looked at
        self._freed: Any = None  # the whole, without its memory, while a graph needs it back
        self._restore_versions = contextlib.ExitStack()
        self._freed_checksum = self.checksum = 0
        self.has_lost_a_write = False
        self.gradients = HeldGradients(parameters, shard, spans)
        for parameter in parameters:
            _holders[id(parameter)] = self
        self._empty()

    @property
    def is_gathered(self) -> bool:
        return self._whole is not None

    @_outside_inference_mode
    def memory(self) -> Any:
        """Return the tensor to gather into."""
        if self._freed is None:
            return self._shard.new_empty(sum(self._sizes))
        self._freed.untyped_storage().resize_(self._freed.numel() * self._freed.element_size())
        return self._freed

    @_outside_inference_mode
    def fill(self, whole: Any) -> None:
        self._whole, self._as_gathered = whole, whole[self._span].clone()
        views = self._views()
        for parameter, kind, view in zip(self._parameters, self._classes, views, strict=True):
            parameter.__class__ = kind
            parameter.data = view
        restore_versions = self._restore_versions.pop_all()
        if self._freed is not None and _checksum(whole) == self._freed_checksum:
            restore_versions.close()
        self._freed = None
        self._versions = self._current_versions()
        self.gradients.on_gathered()

    def keep_writes(self) -> None:
        """Carry into the shard whatever was written to the gathered parameters."""
        versions = self._current_versions()
        if not self.is_gathered:
            self.has_lost_a_write |= versions != self._versions
            self._versions = versions
            for parameter in self._parameters:  # new `data`, as from `half()`, has no new version
                if parameter.numel() or _kind_of(parameter) != _kind_of(self._shard):
                    self.has_lost_a_write = True
                    parameter.data = _nothing_like(self._shard)
            return
        self._copy_in_replaced_data()
        self.checksum = _checksum(self._whole)
        own, shard = self._whole[self._span], self._shard.detach()
        if versions == self._versions and torch.equal(bits(own), bits(self._as_gathered)):
            return
        # Versions miss a write through `.data`, and values one that puts back what was there.
        is_written = bits(own) != bits(self._as_gathered)
        for span, version, earlier in zip(self._spans, versions, self._versions, strict=True):
            is_written[span] |= version != earlier
        is_in_both = is_written & (bits(shard) != bits(self._as_gathered))
        self.has_lost_a_write |= not have_same_values(own[is_in_both], shard[is_in_both])
        shard.copy_(torch.where(is_written, own, shard))
        self._as_gathered, self._versions = own.clone(), versions

    def _copy_in_replaced_data(self) -> None:
        """After `parameter.data = values`, a parameter is no longer its view of the whole."""
        replaced = []
        for parameter, view in zip(self._parameters, self._views(), strict=True):
            if parameter.shape != view.shape:
                raise ValueError(
                    f"a gathered parameter of shape {tuple(view.shape)} was given data of shape "
                    f"{tuple(parameter.shape)}, which its shards cannot hold"
                )
            if (parameter.data_ptr(), parameter.stride()) != (view.data_ptr(), view.stride()):
                replaced.append((view, parameter.detach().clone()))  # it may be another view
        for view, values in replaced:
            view.copy_(values)

    def release(self) -> None:
        """Call `keep_writes` first."""
        if not self.is_gathered:
            return
        storage, length = weakref.ref(self._whole.untyped_storage()), len(self._whole)
        self._empty()
        if (survivor := storage()) is not None and _only_autograd_has(survivor):
            self._free(survivor, length)

    def _empty(self) -> None:
        self.gradients.release()
        for parameter, kind in zip(self._parameters, self._classes, strict=True):
            parameter.data = _nothing_like(self._shard)
            parameter.__class__ = _released_class(kind)
        self._whole = self._as_gathered = None
        self._versions = self._current_versions()

    @_outside_inference_mode
    def _free(self, storage: Any, length: int) -> None:
        """Take the memory from under a graph, as FSDP does. The next gather fills it again.

        Until then, and for good if the weights have changed, their new versions make autograd
        refuse the backward pass.
        """
        self._freed = self._shard.new_empty(0).set_(storage, 0, (length,))
        self._freed_checksum = self.checksum
        for parameter in self._parameters:
            preserving = torch.autograd._unsafe_preserve_version_counter(parameter)
            self._restore_versions.enter_context(preserving)
            torch.autograd.graph.increment_version(parameter)
        self._versions = self._current_versions()
        storage.resize_(0)

    def _current_versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters]

    def _views(self) -> list[Any]:
        pieces = self._whole.split(self._sizes)
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]


@_outside_inference_mode
def _nothing_like(tensor: Any) -> Any:
    return tensor.new_empty(0)


def _kind_of(tensor: Any) -> tuple[Any, Any]:
    return tensor.dtype, tensor.device


def _only_autograd_has(storage: Any) -> bool:
    """A tensor that the program can reach, such as one in a `state_dict`, must keep its memory."""
    plain_classes = torch.Tensor, torch.nn.Parameter
    tensors = [each for each in gc.get_objects() if type(each) in plain_classes]
    return storage.resizable() and not any(
        torch._C._has_storage(each) and each.untyped_storage() is storage for each in tensors
    )


def _checksum(flat: Any) -> int:
    """Unlike one of floating-point numbers, it is exact, and so the same on any processor."""
    chunks = flat.view(torch.int16 if flat.element_size() == 2 else torch.int32).split(CHUNK_LENGTH)
    return int(sum(chunk.sum(dtype=torch.int64) for chunk in chunks))
