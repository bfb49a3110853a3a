"""A collective prepared once, on fixed buffers. Importing it does not start MPI."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hpccoll.arrays.adapt import note_write, placement_of
from hpccoll.arrays.libraries import is_tensor
from hpccoll.native import signals
from hpccoll.native.post_layout import DECLINED, header_of

if TYPE_CHECKING:
    from hpccoll.group.calls.call import Call
    from hpccoll.group.calls.dispatch import Dispatcher
    from hpccoll.group.process_group import ProcessGroup
    from hpccoll.runtime.work import Work


class Plan:
    """Each run reads and writes the arrays that the plan was made with. Every rank must run it.

    It is a `ValueError` if one of them has since moved, or changed its layout or writability.
    """

    def __init__(self, group: ProcessGroup, dispatcher: Dispatcher, call: Call) -> None:
        self._group = group  # which would otherwise close when the program drops it
        self._dispatcher = dispatcher
        self._call = call
        posted = call.as_posted
        self._posted = posted and posted.for_post()
        self._started = posted and posted._replace(async_op=True).for_post()
        self._attempt = dispatcher.attempt
        self._jit_layout: object = None  # of the result, when Numba last asked
        given = {id(b.array): b.array for b in call.buffers if b and b.array is not None}
        self._placements = [_Placement(array) for array in given.values()]
        self._written_tensors = [b.array for b in call.targets if b and is_tensor(b.array)]
        # `post` reads where these are at each call, and declines any that no longer fit.
        is_on_ndarrays = all(isinstance(array, np.ndarray) for array in given.values())
        self._is_checked_by_post = is_on_ndarrays or not call.has_fixed_addresses
        if call.has_fixed_addresses and self._written_tensors:
            self._started = None  # a job looks after tensors that move

    def run(self) -> Any:
        """Make the call, and return its result."""
        if self._posted and (self._is_checked_by_post or self._claim_arrays()):
            result = self._attempt(*self._posted)
            if result is not DECLINED:
                return result
        return self._dispatcher.submit(self._fresh_call, async_op=False)

    def start(self) -> Work:
        """Start the call, as `async_op=True` does."""
        if self._started and (self._is_checked_by_post or self._claim_arrays()):
            work: Work = self._attempt(*self._started)
            if work is not DECLINED:
                return work
        return cast("Work", self._dispatcher.submit(self._fresh_call, async_op=True))

    @property
    def _numba_type_(self) -> object:
        """Numba asks for it whenever the plan is passed to compiled code."""
        result = self._call.result()
        layout: tuple[object, ...] = ()
        if isinstance(result, np.ndarray):  # whose shape the program may have set since
            layout = result.shape, result.strides, result.dtype
        if layout != self._jit_layout:
            self._bind_to_numba(result)
            self._jit_layout = layout
        return self._jit_type

    @signals.deferred
    def _bind_to_numba(self, result: Any) -> None:
        from hpccoll.interop import numba

        posted = self._posted if self._is_checked_by_post else None
        attempt = partial(self._attempt, *posted) if posted else None
        self._jit_type = numba.bind(self, result, attempt)

    def _claim_arrays(self) -> bool:
        """Return whether they are as they were, and if so tell autograd of the writes."""
        for placement in self._placements:
            if not placement.holds():
                return False
        for tensor in self._written_tensors:
            note_write(tensor)
        return True

    def _fresh_call(self) -> Call:
        if not self._claim_arrays():
            raise ValueError(
                "an array of this plan has moved, or changed its shape, strides, dtype or "
                "writability, since the plan was made; make a new plan"
            )
        self._call.look_again()
        return self._call


class _Placement:
    """Where an array's elements were when a plan was made."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._placement = placement_of(array)
        self._header = header_of(array) if isinstance(array, np.ndarray) else None
        self._last_seen: object = None

    def holds(self) -> bool:
        array = self._array
        if self._header is None:
            return placement_of(array) == self._placement
        # Asking NumPy for an address takes as long as a whole short run.
        seen = self._header.raw, array.shape, array.strides
        if seen != self._last_seen and placement_of(array) != self._placement:
            return False
        self._last_seen = seen
        return True
