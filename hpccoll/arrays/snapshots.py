"""Keeps a forward pass's weights for its backward pass, whatever happens to them in between."""

import weakref
from collections.abc import Callable
from typing import Any

from hpccoll.arrays.libraries import copy_of, detached, device_of, kind_of


class Snapshots:
    """Copies of one array. Passes that saw the same values share one, which lives as they do."""

    def __init__(self) -> None:
        self._latest: Callable[[], Any] = lambda: None  # or a weak reference

    def take(self, array: Any) -> Any:
        array, snapshot = detached(array), self._latest()
        if snapshot is None or not have_same_values(snapshot, array):
            snapshot = copy_of(array)
            self._latest = weakref.ref(snapshot)
        return snapshot

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Snapshots, ()  # a weak reference cannot be pickled


def have_same_values(one: Any, other: Any) -> bool:
    forms = {(kind_of(array), device_of(array), tuple(array.shape)) for array in (one, other)}
    if len(forms) > 1:
        return False
    is_same = one == other
    return bool(is_same.all() or (is_same | ((one != one) & (other != other))).all())  # NaNs
