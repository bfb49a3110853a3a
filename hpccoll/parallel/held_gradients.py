"""Makes `zero_grad()` clear all of a sharded model's gradients, whoever's method it is.

The optimiser knows only the shard, whose gradient has the rounds that were reduced. The model knows
only the parameters, whose gradients have the round that was not. torch has no hook on either call,
so each side is given a gradient to clear. Its zeros are negative, since clearing takes their sign
away and scaling does not.

Imported only by code that has a tensor in hand.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

# What `zero_grad` and `Module.to` do to a gradient, and its size. "__get__" reads an attribute.
HARMLESS_CALLS = {
    *("__get__", "requires_grad_", "detach_", "dim", "is_floating_point", "is_complex"),
    *("to", "cpu", "cuda", "half", "bfloat16", "float", "double"),
    *("_has_compatible_shallow_copy_type", "numel", "nelement", "size", "element_size"),
    "untyped_storage",
}

_instances: weakref.WeakSet["HeldGradients"] = weakref.WeakSet()


def _before_step(*_arguments: object) -> None:
    for gradients in _instances:
        gradients.notice_zero_grad()


register_optimizer_step_pre_hook(_before_step)


class ReducedGradient(torch.Tensor):  # type: ignore[misc]
    """The `grad` of a released parameter. It is empty, so nothing may be computed from it."""

    zero_: Callable[[], None]  # clears what it stands for

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, _values: Any) -> None:
        """`Module.to` sets it."""

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in HARMLESS_CALLS:
            raise ValueError(
                "the parameter is released, and its gradient is part of the shard's: give "
                "optimisers and clipping the shard of its ShardedParameters"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    def __repr__(self) -> str:
        return "<gradient in the shard>"


class HeldGradients:
    """`spans` says where in `shard` each parameter's elements are."""

    def __init__(self, parameters: Sequence[Any], shard: Any, spans: Sequence[slice]) -> None:
        self._shard = shard
        self._parameters = {id(parameter): parameter for parameter in parameters}
        self._spans = dict(zip(self._parameters, spans, strict=True))
        self._reduced: set[int] = set()  # the parameters that have a gradient in the shard's
        self._is_gathered = False
        self._watched: tuple[Any, int] | None = None  # the shard's gradient, and its version
        self._placeholder: Any = None  # zeros, where the shard had no gradient to watch
        for key, parameter in self._parameters.items():
            self._hook(parameter.register_hook, self._before_accumulating, key)
            self._hook(parameter.register_post_accumulate_grad_hook, self._watch_parameter, key)
        self._hook(shard.register_hook, self.notice_zero_grad)
        self._hook(shard.register_post_accumulate_grad_hook, self.on_added_to_shard)
        _instances.add(self)

    def on_gathered(self) -> None:
        self.notice_zero_grad()
        self._is_gathered = True
        if self._shard.grad is None:
            self._reduced.clear()
        for key in self._reduced:
            self._watch_parameter(key)

    def on_added_to_shard(self) -> None:
        self._reduced = set(self._parameters)
        self._placeholder = None
        if self._is_gathered:
            for key in self._reduced:
                self._watch_parameter(key)

    def release(self) -> None:
        """Drop the gradients that are not yet reduced."""
        self.notice_zero_grad()
        for parameter in self._parameters.values():
            parameter.grad = None
        gradient = self._shard.grad
        if gradient is not None and gradient is self._placeholder and not gradient.any():
            self._shard.grad = None
        self._is_gathered, self._watched, self._placeholder = False, None, None

    def of_released(self, parameter: Any) -> ReducedGradient | None:
        if self._shard.grad is None or id(parameter) not in self._reduced:
            return None
        gradient: ReducedGradient = self._shard.new_empty(0).as_subclass(ReducedGradient)
        gradient.zero_ = functools.partial(self.clear, parameter, set_to_none=False)
        return gradient

    @torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
    def clear(self, parameter: Any, set_to_none: bool) -> None:
        """Clear the parameter's part of the shard's gradient."""
        gradient = self._shard.grad
        if gradient is None or id(parameter) not in self._reduced:
            return
        gradient[self._spans[id(parameter)]] = -0.0
        if set_to_none:
            self._reduced.remove(id(parameter))
        if self._watched is not None:
            self._watched = gradient, gradient._version
            self._placeholder = None if self._reduced else gradient
        elif not self._reduced:
            self._shard.grad = None

    def notice_zero_grad(self) -> None:
        if self._is_gathered:
            self._notice_cleared_shard()
            for key in list(self._reduced):
                self._notice_cleared_parameter(key)

    @contextlib.contextmanager
    def unwatched(self, parameter: Any) -> Iterator[None]:
        """Inside, the parameter's gradient may be taken away without that counting as cleared."""
        self.notice_zero_grad()
        is_watched = self._is_gathered and id(parameter) in self._reduced
        if is_watched:
            self._reduced.remove(id(parameter))
        try:
            yield
        finally:
            if is_watched:
                self._reduced.add(id(parameter))
                self._watch_parameter(id(parameter))

    def _before_accumulating(self, key: int) -> None:
        self._notice_cleared_shard()
        if self._watched is None:
            if self._shard.grad is None:
                self._shard.grad = self._placeholder = torch.zeros_like(self._shard)
            gradient = self._shard.grad.masked_fill_(self._shard.grad == 0, -0.0)
            self._watched = gradient, gradient._version
        if key in self._reduced:
            self._notice_cleared_parameter(key)

    def _notice_cleared_shard(self) -> None:
        if self._watched is None:
            return
        (watched, version), gradient = self._watched, self._shard.grad
        if gradient is watched and gradient._version == version:
            return
        if not _is_cleared(gradient):  # so it was only scaled
            self._watched = gradient, gradient._version
            return
        self._watched = None
        self._reduced.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def _notice_cleared_parameter(self, key: int) -> None:
        parameter = self._parameters[key]
        if _is_cleared(parameter.grad):
            self.clear(parameter, set_to_none=parameter.grad is None)
            if parameter.grad is not None:
                self._watch_parameter(key)

    def _watch_parameter(self, key: int) -> None:
        if key not in self._reduced:
            return
        parameter = self._parameters[key]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        first = _first_element(parameter.grad.to_dense()).data  # `data` keeps the version
        first.masked_fill_(first == 0, -0.0)

    def _hook(self, register: Callable[[Any], Any], method: Any, *arguments: Any) -> None:
        """The model must not keep the shard alive."""
        reference = weakref.WeakMethod(method)

        def hook(_tensor: Any) -> None:
            if alive := reference():
                alive(*arguments)

        handle = register(torch.utils.hooks.unserializable_hook(hook))
        weakref.finalize(self, handle.remove).atexit = False


def bits(tensor: Any) -> Any:
    return tensor.view(getattr(torch, f"int{torch.finfo(tensor.dtype).bits}"))


def _first_element(tensor: Any) -> Any:
    """As a view, which is empty if there is none."""
    return tensor[(slice(1),) * tensor.ndim]


def _is_cleared(gradient: Any) -> bool:
    if gradient is None:
        return True
    integers = bits(gradient.detach().to_dense())
    return not (_first_element(integers).any() or integers.any())
