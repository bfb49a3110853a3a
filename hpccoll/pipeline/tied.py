"""Parameters that several stages hold, such as an embedding that is also the output layer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpccoll.arrays import libraries
from hpccoll.errors import MismatchError
from hpccoll.group.process_group import ProcessGroup
from hpccoll.parallel.replicas import signed


class TiedParameter:
    """A torch parameter. Its earlier gradient is set aside, or it would be summed once more."""

    def __init__(self, parameter: Any) -> None:
        self.weight = parameter

    @contextlib.contextmanager
    def setting_aside(self) -> Iterator[None]:
        from hpccoll.parallel.held import setting_gradient_aside  # imports torch

        with setting_gradient_aside(self.weight):
            earlier, self.weight.grad = self.weight.grad, None
            try:
                yield
            finally:
                if earlier is not None:
                    new = self.weight.grad
                    self.weight.grad = earlier if new is None else earlier.add_(new)

    def add_up(self, group: ProcessGroup) -> None:
        own = self.weight.grad
        # One that no stage used keeps None, so that optimisers skip it as in one process.
        if group.all_reduce(own is not None):
            dense = self.weight.new_zeros(self.weight.shape) if own is None else own.to_dense()
            self.weight.grad = group.all_reduce(dense)


class TiedArray:
    """A weight, and the array to which a stage's own `backward` adds its gradient."""

    def __init__(self, weight: Any, gradient: Any) -> None:
        self.weight = weight
        self._gradient = gradient

    @contextlib.contextmanager
    def setting_aside(self) -> Iterator[None]:
        earlier = libraries.copy_of(self._gradient)
        self._gradient[...] = 0
        try:
            yield
        finally:
            self._gradient += earlier

    def add_up(self, group: ProcessGroup) -> None:
        group.all_reduce(self._gradient)


Tied = TiedParameter | TiedArray


def check_tied(tied: Any) -> dict[str, Tied]:
    """Return this rank's tied parameters. None stands for one that it does not hold."""
    if not isinstance(tied, Mapping | None):
        raise TypeError(f"tied must be a dict of parameters by name, not {type(tied).__name__}")
    checked: dict[str, Tied] = {}
    for name, entry in (tied or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of tied must be names, not {name!r}")
        if entry is None:
            continue
        own = _check_entry(entry, f"tied[{name!r}]")
        if any(other.weight is own.weight for other in checked.values()):
            raise ValueError(f"tied[{name!r}] has another name too, so would be summed twice")
        checked[name] = own
    return checked


def _check_entry(entry: Any, name: str) -> Tied:
    if libraries.is_tensor(entry) and entry.is_leaf:
        if getattr(entry, "is_released", False):
            raise ValueError(f"{name} is released by its ShardedParameters: gather() first")
        return TiedParameter(entry)
    if not (isinstance(entry, tuple) and len(entry) == 2):
        raise TypeError(f"{name} must be a torch parameter, or a pair of arrays (weight, gradient)")
    weight, gradient = entry
    for array in entry:
        libraries.check_floats(array, name)
    if weight.shape != gradient.shape:
        raise ValueError(
            f"{name} has a weight of {weight.shape}, but a gradient of {gradient.shape}"
        )
    return TiedArray(weight, gradient)


def describe_tied(tied: dict[str, Tied]) -> dict[str, str]:
    return {
        name: f"{libraries.kind_of(own.weight)} of shape {tuple(own.weight.shape)}"
        for name, own in tied.items()
    }


def find_holders(by_rank: Sequence[dict[str, str]]) -> dict[str, tuple[int, ...]]:
    """Return the ranks that hold each name, given every rank's `describe_tied`."""
    holders = {}
    for name in sorted({name for described in by_rank for name in described}):
        first, *others = ranks = [rank for rank, own in enumerate(by_rank) if name in own]
        for rank in others:
            if by_rank[rank][name] != by_rank[first][name]:
                raise MismatchError(
                    f"tied[{name!r}] is {by_rank[first][name]} on rank {first}, "
                    f"but {by_rank[rank][name]} on rank {rank}"
                )
        holders[name] = tuple(ranks)
    return holders


class Ties:
    """Making one is collective, and gives each parameter the values of its first holder."""

    def __init__(
        self,
        group: ProcessGroup,
        tied: dict[str, Tied],
        holders: dict[str, tuple[int, ...]],
        to_close: contextlib.ExitStack,
    ) -> None:
        self._shared: list[tuple[str, Tied, ProcessGroup]] = []
        groups: dict[tuple[int, ...], ProcessGroup | None] = {tuple(range(group.size)): group}
        for name, ranks in holders.items():
            if len(ranks) == 1:  # whose chunks share the object, and so its gradient
                continue
            if ranks not in groups:
                made = group.split(0 if group.rank in ranks else None)
                groups[ranks] = made and to_close.enter_context(made)
            if (own_group := groups[ranks]) is not None:
                own_group.broadcast(libraries.detached(tied[name].weight))
                self._shared.append((name, tied[name], own_group))

    @contextlib.contextmanager
    def summing(self) -> Iterator[None]:
        """Sum, between their holders, the gradients that are added inside."""
        with contextlib.ExitStack() as stack:
            for _, own, _ in self._shared:
                stack.enter_context(own.setting_aside())
            yield
            for name, own, group in self._shared:
                state = "trained" if getattr(own.weight, "requires_grad", True) else "frozen"
                with signed(group, f"the sum for tied[{name!r}], which is {state} here"):
                    own.add_up(group)
