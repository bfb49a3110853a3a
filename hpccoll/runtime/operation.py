"""The two units of unfinished work: operations, and the jobs that string them together."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias

from hpccoll.native.layout import Status
from hpccoll.native.polling import poll

Steps: TypeAlias = Iterator[None]  # yields wherever it would have to wait
_FINISHED = object()
NANOSECONDS = 1e9


class Operation:
    """Something that has to be waited for, and whose failure breaks its group."""

    label: str | None = None  # None stands for the group's current collective

    @property
    def can_be_dropped(self) -> bool:
        """Whether nothing is in flight, and perhaps nothing ever will be."""
        return False

    def advance(self, time_slice: float) -> bool:
        """Work on it for about `time_slice` seconds at most, and return whether it is done."""
        raise NotImplementedError

    def progress(self) -> int:
        """Return a number that changes whenever it gets further."""
        return 0

    def awaited(self) -> set[int]:
        """Return the peers that it is waiting for."""
        return set()


class CompiledOperation(Operation):
    """Compiled code does its work."""

    status: int = Status.WAITING
    resume: Callable[[int], int] | None = None  # takes the place of `step`, for a posted request

    def step(self, time_slice: int) -> int:
        """Work for that many nanoseconds, and return a `Status`."""
        raise NotImplementedError

    def advance(self, time_slice: float) -> bool:
        self.status = (self.resume or self.step)(int(time_slice * NANOSECONDS))
        if self.status not in (Status.DONE, Status.WAITING, Status.DECLINED):
            raise self.failure(self.status)
        return self.status != Status.WAITING

    def failure(self, status: int) -> Exception:
        raise NotImplementedError


# A call is a generator of the operations that it needs, in turn, and returns the call's result.
# An exception in it, such as counts that turn out not to fit, fails only that call.
Job: TypeAlias = Generator[Operation, None, Any]


class ResultError(Exception):
    """The call has been made, so the ranks are in step, but this rank cannot take its result."""


class Failed(Operation):
    """What is already known to have failed."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def advance(self, time_slice: float) -> bool:
        raise self._error


def only(operation: Operation) -> Job:
    yield operation


def has_finished(steps: Steps) -> bool:
    return next(steps, _FINISHED) is _FINISHED


class Stepped(Operation):
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def advance(self, time_slice: float) -> bool:
        return poll(lambda: has_finished(self._steps), time_slice)
