"""Gets a call to the engine: through the lean entry if it can, and otherwise through the queue."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpccoll.arrays.adapt import describe, note_write
from hpccoll.arrays.scalars import SCALAR_TYPES, box
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import Call, PersistentRequest, Resolution, job_of
from hpccoll.group.calls.elementwise import is_written
from hpccoll.group.calls.numbers import KINDS, is_number
from hpccoll.group.calls.recipes import Recipes
from hpccoll.native import signals
from hpccoll.native.layout import Status
from hpccoll.runtime import scheduler
from hpccoll.runtime.queues import COLLECTIVES

DECLINED = Status.DECLINED.value


class Dispatcher:
    def __init__(self, endpoint: Endpoint, recipes: Recipes) -> None:
        self._endpoint = endpoint
        self._recipes = recipes
        self._run_number = recipes.numbers.run
        self._enter = endpoint.program_cache.enter
        self._launch = endpoint.program_cache.launch

    @signals.deferred
    def submit(
        self, recipe: Callable[..., Resolution], *args: Any, async_op: bool, **kwargs: Any
    ) -> Any:
        """Take the general path: any argument, in any layout, with every check."""
        with self._endpoint.refusing_on_error():
            job = job_of(recipe(*args, **kwargs))
        return self._endpoint.start((job, COLLECTIVES)) if async_op else self._endpoint.run(job)

    @signals.deferred
    def learn(self, recipe: Callable[..., Any], *args: Any, **kwargs: Any) -> Call:
        """Run a call whose lengths are known on the general path, and return it for repeating."""
        with self._endpoint.refusing_on_error():
            call: Call = recipe(*args, **kwargs)
            job = call.job()
        self._endpoint.run(job)
        return call

    def launch(self, persistent: PersistentRequest, x: Any, out: Any) -> bool:
        """Repeat an earlier call. Return False, having done nothing, if the lean entry declines."""
        try:
            status = self._launch(persistent.address, x, out)
            return not status or self.has_finished(status)
        except BaseException as error:
            self._endpoint.interrupt(error)
            raise

    def has_finished(self, status: int) -> bool:
        """Finish a call that the lean entry has not, unless it declined to start."""
        if status != DECLINED:
            self._endpoint.finish(status)
        return status != DECLINED

    def start(self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any) -> Any:
        """Start an elementwise call, and return its `Work`."""
        try:
            status = scheduler.briefly(self._enter, collective, x, out, op, root, algorithm)
            if status != DECLINED:
                has_result = collective != "reduce" or root == self._endpoint.host.rank
                result = (x if out is None else out) if has_result else None
                return self._endpoint.continue_later(status, result)
        except BaseException as error:
            self._endpoint.interrupt(error)
            raise
        prepare = self._recipes.on_elements
        return self.submit(prepare, collective, x, out, op, root, algorithm, async_op=True)

    def complete(
        self, status: int, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Any:
        """Take over an elementwise call from the lean entry, and return where its result is."""
        if status == DECLINED and type(x) in KINDS:
            return self._run_number(collective, x, out, op, root, algorithm)
        may_be_viewed = status == DECLINED and out is None and not is_number(x)
        if may_be_viewed and (view := self.numpy_view(x, "x")) is not None:
            if is_written(collective, is_root=root == self._endpoint.host.rank):
                note_write(x)
            status = self._enter(collective, view, None, op, root, algorithm)
            if not status or self.has_finished(status):
                return view[()] if isinstance(x, np.generic) else x
        if status == DECLINED:
            prepare = self._recipes.on_elements
            return self.submit(prepare, collective, x, out, op, root, algorithm, async_op=False)
        if status:
            self._endpoint.finish(status)
        return x if out is None else out

    def numpy_view(self, x: Any, name: str) -> Any:
        """Like the function, for a collective: a refused call takes its number."""
        try:
            return numpy_view(x, name)
        except (TypeError, ValueError):
            with self._endpoint.refusing_on_error():
                raise


def numpy_view(x: Any, name: str) -> Any:
    """Return a scalar or another library's host array in the form that the lean entry takes."""
    if isinstance(x, SCALAR_TYPES):
        return box(x, name)
    if type(x) is np.ndarray:
        return None
    buffer = describe(x, name)
    return None if buffer.on_device else buffer.owner
