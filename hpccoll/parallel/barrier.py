"""A barrier at which threads, of one process or of several ranks, add up their arrays."""

import copy
import dataclasses
import importlib
import sys
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import adapt
from hpccoll.arrays.adapt import describe, from_list, template_of
from hpccoll.config import CollectiveConfig
from hpccoll.config.values import check_integer
from hpccoll.errors import CollectiveTimeout, GroupBrokenError, MismatchError
from hpccoll.group.mesh import all_ranks_agree
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll_kernels.float_mode import in_default_mode

WORLD_SIZES = range(1, 2**31)


class UnequalShapesError(MismatchError, ValueError):
    """A disagreement between callers, which to the threads of one program is a bad value too."""


class _Contribution(NamedTuple):
    shape: tuple[int, ...]
    content: bytes  # float64, in C order
    deliver: Callable[[NDArray[np.float32]], Any]  # to the caller's library and device


class _RankStatus(NamedTuple):
    """All that the other ranks need to know about one rank's callers in a round."""

    absent: int
    refusals: list[str]
    shapes: list[tuple[int, ...]]


class _Round:
    """Callers keep hold of their own round, so a later one cannot change what they read."""

    def __init__(self) -> None:
        self.arrivals: list[_Contribution | Exception] = []
        self.is_closed = False
        self.is_over = threading.Event()
        self.outcome: NDArray[np.float64] | Exception | None = None


class CollectiveBarrier:
    """Waits for `world_size` callers, and gives each the mean or the sum of their arrays.

    The callers are threads of this process, or are spread evenly over the ranks of `group`, in
    which case making the barrier is collective. `timeout` is in seconds, and None is for ever.
    """

    @signals.deferred
    def __init__(
        self,
        world_size: int,
        *,
        group: ProcessGroup | None = None,
        timeout: float | timedelta | None = 1800.0,
    ) -> None:
        if group is not None and not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup or None, not {type(group).__name__}")
        try:
            self._world_size = check_integer("world_size", world_size, WORLD_SIZES)
            self._callers_here = _callers_per_rank(
                self._world_size, 1 if group is None else group.size
            )
            self._timeout = _seconds(timeout)
        except (TypeError, ValueError):
            if group is not None:
                all_ranks_agree(group, "refused")  # or the other ranks would wait for this one
            raise
        self._group = None if group is None else self._own_group(group)
        self._lock = threading.Lock()
        self._round = _Round()
        self._broken_by: BaseException | None = None

    def _own_group(self, group: ProcessGroup) -> ProcessGroup:
        """Return a copy with the barrier's timeout, which can break without harming `group`."""
        request = f"a barrier of {self._world_size} callers with timeout={self._timeout}"
        if not all_ranks_agree(group, request):
            raise MismatchError(f"rank {group.rank} asked for {request}, but another rank did not")
        config = dataclasses.replace(group.config, timeout=self._timeout, progress_thread=False)
        return ProcessGroup(group.comm, config)

    @property
    def world_size(self) -> int:
        """The number of callers in each round, over all ranks."""
        return self._world_size

    def reduce(self, local: Any, *, average: bool = True) -> Any:
        """Wait for all callers, and return their mean, or their sum, as a new float32 array."""
        contribution = _contribution_or_refusal(local)
        outcome = self._wait_in_round(contribution)  # if refused too, so that all stay in step
        if isinstance(contribution, Exception):
            raise contribution
        if isinstance(outcome, Exception):
            raise copy.copy(outcome) from outcome.__cause__  # threads must not share a traceback
        return _result_for(contribution, outcome, self._world_size if average else 1)

    def _wait_in_round(self, arrival: _Contribution | Exception) -> NDArray[np.float64] | Exception:
        try:
            current = self._join(arrival)
            if current is None:
                return _broken_error(self._broken_by)
            if self._close(current) or self._close_when_overdue(current):
                self._finish(current, self._reduce_round(current.arrivals))
            current.is_over.wait()
        except BaseException as error:
            self._break(error)
            raise
        assert current.outcome is not None
        return current.outcome

    def _join(self, arrival: _Contribution | Exception) -> _Round | None:
        """Take a place in the first round that has one. Return None if the barrier is broken."""
        while True:
            with self._lock:
                current = self._round
                if self._broken_by is not None:
                    return None
                if not current.is_closed and len(current.arrivals) < self._callers_here:
                    current.arrivals.append(arrival)
                    return current
            current.is_over.wait()

    def _close(self, current: _Round, is_overdue: bool = False) -> bool:
        """Close the round if it is full or overdue. The one caller that does must reduce it."""
        with self._lock:
            is_due = is_overdue or len(current.arrivals) == self._callers_here
            if current.is_closed or not is_due:
                return False
            current.is_closed = True
            return True

    def _close_when_overdue(self, current: _Round) -> bool:
        limit = None if self._timeout is None else min(self._timeout, threading.TIMEOUT_MAX)
        return not current.is_over.wait(limit) and self._close(current, is_overdue=True)

    def _reduce_round(
        self, arrivals: list[_Contribution | Exception]
    ) -> NDArray[np.float64] | Exception:
        contributions = [arrival for arrival in arrivals if isinstance(arrival, _Contribution)]
        errors = [arrival for arrival in arrivals if isinstance(arrival, Exception)]
        here = _RankStatus(
            absent=self._callers_here - len(arrivals),
            refusals=sorted(f"{type(error).__name__}: {error}" for error in errors),
            shapes=sorted({contribution.shape for contribution in contributions}),
        )
        if self._group is None:
            return self._fault_in([here]) or _add_up(contributions)
        try:
            if fault := self._fault_in(_status_by_rank(self._group, here)):
                return fault
            total: NDArray[np.float64] = self._group.all_reduce(_add_up(contributions))
        except CollectiveTimeout as timeout:
            return timeout
        except (GroupBrokenError, MismatchError):
            if not here.absent:
                raise
            return self._timeout_error(here.absent, [self._group.rank])  # the others gave up first
        return total

    def _timeout_error(self, absent: int, ranks: list[int]) -> CollectiveTimeout:
        message = f"{absent} of {self._world_size} callers did not come in {self._timeout:g} s"
        if self._group is None:
            return CollectiveTimeout(message)
        return CollectiveTimeout(f"{message}, on rank(s) {ranks}", ranks)

    def _fault_in(self, by_rank: list[_RankStatus]) -> Exception | None:
        if absent := sum(status.absent for status in by_rank):
            ranks = [rank for rank, status in enumerate(by_rank) if status.absent]
            return self._timeout_error(absent, ranks)
        for rank, status in enumerate(by_rank):
            if status.refusals:
                who = "another caller" if self._group is None else f"a caller on rank {rank}"
                return MismatchError(f"{who} was refused, with {status.refusals[0]}")
        shapes = sorted({shape for status in by_rank for shape in status.shapes})
        if len(shapes) > 1:
            listed = ", ".join(map(str, shapes))
            return UnequalShapesError(f"callers' arrays differ in length or shape: {listed}")
        return None

    def _finish(self, current: _Round, outcome: NDArray[np.float64] | Exception) -> None:
        with self._lock:
            if current.is_over.is_set():  # an interrupt has ended it already
                return
            if isinstance(outcome, CollectiveTimeout):
                self._broken_by = outcome  # a latecomer would be counted in the wrong round
            current.outcome = outcome
            self._round = _Round()
            current.is_over.set()

    def _break(self, cause: BaseException) -> None:
        with self._lock:
            self._broken_by = self._broken_by or cause
            self._round.is_closed = True
            self._round.outcome = _broken_error(self._broken_by)
            self._round.is_over.set()

    def __repr__(self) -> str:
        return f"<CollectiveBarrier: {self._world_size} callers, {self._callers_here} of them here>"


def _status_by_rank(group: ProcessGroup, here: _RankStatus) -> list[_RankStatus]:
    if all_ranks_agree(group, repr(here)):  # as is usual, and far cheaper to find out
        return [here] * group.size
    return group.all_gather_object(here)


def _broken_error(cause: BaseException | None) -> GroupBrokenError:
    error = GroupBrokenError(f"the barrier broke, with {cause!r}")
    error.__cause__ = cause
    return error


def _callers_per_rank(world_size: int, ranks: int) -> int:
    if world_size % ranks:
        raise ValueError(f"world_size={world_size} cannot be spread evenly over {ranks} ranks")
    return world_size // ranks


def _seconds(timeout: Any) -> float | None:
    """Read it as the configuration reads its own."""
    config = CollectiveConfig(timeout=timeout)
    config.validate()
    return config.timeout


@signals.deferred
def _contribution_or_refusal(local: Any) -> _Contribution | Exception:
    """What a signal's handler raises is no refusal, and must not wait for the round to end."""
    try:
        return _contribution_of(local)
    except Exception as refusal:
        return refusal


@in_default_mode
def _contribution_of(local: Any) -> _Contribution:
    is_listed = isinstance(local, list | tuple)
    array: Any = from_list(local, "local") if is_listed else adapt.as_array(local)
    buffer = describe(array, "local")
    if not np.can_cast(buffer.dtype, np.longdouble):
        raise TypeError(f"local must hold real numbers, but its dtype is {buffer.dtype}")
    deliver: Callable[[NDArray[np.float32]], Any]
    if template_of(array, buffer).is_torch:
        torch = sys.modules["torch"]
        values = array.detach().cpu().double().numpy()
        deliver = partial(torch.as_tensor, device=array.device)
    elif buffer.on_device:
        cupy = importlib.import_module("cupy")
        array = array if isinstance(array, cupy.ndarray) else cupy.asarray(array)
        values = array.get()
        deliver = partial(_to_cupy, device=array.device)
    else:
        values, deliver = buffer.owner, np.asarray
    return _Contribution(buffer.shape, values.astype(np.float64, copy=False).tobytes(), deliver)


def _to_cupy(values: NDArray[np.float32], device: Any) -> Any:
    with device:
        return sys.modules["cupy"].asarray(values, blocking=True)


@in_default_mode
def _add_up(contributions: Iterable[_Contribution]) -> NDArray[np.float64]:
    """Add in the order of their bytes, so that rounding cannot depend on who came first."""
    first, *others = sorted(contribution.content for contribution in contributions)
    total = np.frombuffer(first, np.float64).copy()
    with np.errstate(all="ignore"):
        for content in others:
            total += np.frombuffer(content, np.float64)
    return total


@in_default_mode
def _result_for(caller: _Contribution, total: NDArray[np.float64], divisor: int) -> Any:
    with np.errstate(all="ignore"):
        rounded = (total / divisor).astype(np.float32)
    return caller.deliver(rounded.reshape(caller.shape))
