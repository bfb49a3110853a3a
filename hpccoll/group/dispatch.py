"""The general path of a collective: any argument, in any layout, with every check."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays import scalars
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_output, check_writable
from hpccoll.engine.cuda.program import DeviceProgram
from hpccoll.engine.endpoint import Endpoint
from hpccoll.engine.layout import Status
from hpccoll.engine.placement import gets_result
from hpccoll.engine.shortcuts import Arguments
from hpccoll.group.planner import Planner
from hpccoll.group.request import Request, check_request


class Dispatcher:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self._endpoint = endpoint
        self._planner = planner
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size

    def complete(
        self, status: int, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Any:
        """Take over a call from the lean entry, and return where its result is."""
        if status != Status.DECLINED:
            self._endpoint.finish(status)
        elif isinstance(x, scalars.SCALAR_TYPES):
            return self._run_scalar(collective, x, out, op, root, algorithm)
        else:
            self._run(collective, x, out, op, root, algorithm)
        return x if out is None else out

    def _run_scalar(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Any:
        try:
            box = scalars.box(x)
        except ValueError:
            self._endpoint.refuse()
            raise
        status = self._endpoint.shortcuts.enter(collective, box, out, op, root, algorithm)
        if status:
            self.complete(status, collective, box, out, op, root, algorithm)
        return scalars.unbox(box, x) if out is None else out

    def _run(self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any) -> None:
        endpoint = self._endpoint
        with endpoint.refusing_on_error():
            source = describe(x, "x")
            request = check_request(collective, source, op, root, algorithm, self._size)
            target = self._check_target(request, source, out)
            program, counts, units = self._planner.plan(request, source.size)
            if isinstance(program, DeviceProgram):
                device_call = endpoint.prepare_on_device(program, source, target)
            else:
                arrays = _stage(request, source, target)
        if isinstance(program, DeviceProgram):
            endpoint.run_on_device(device_call)
            return

        # The lean entry checks layouts for itself, but leaves byte order to the dtype's identity.
        if type(x) is np.ndarray and x.dtype == request.dtype:
            arguments = Arguments(collective, op, root, algorithm, x.dtype)
            endpoint.shortcuts.add(arguments, counts, units, program)
        plain_source, plain_target = arrays
        addresses = plain_source.ctypes.data, plain_target.ctypes.data
        endpoint.run(program, *addresses, source.size * units, keep=arrays)
        if target is not None and not target.is_plain:
            target.owner[...] = plain_target.reshape(target.shape)

    def _check_target(self, request: Request, source: Buffer, out: Any) -> Buffer | None:
        """Return where this rank's result goes, if it gets one."""
        if not gets_result(request.collective, self._rank == request.root):
            return None
        if out is None:
            check_writable(source, "x")
            return source
        target = describe(out, "out")
        check_output(target, source)
        return target


def _stage(
    request: Request, source: Buffer, target: Buffer | None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return plain arrays to run on: the user's own where possible, otherwise one copy."""
    plain_source = source.owner
    if not source.is_plain:
        plain_source = np.array(source.owner, request.dtype, order="C")
    if target is None or target is source:
        return plain_source, plain_source
    if target.is_plain:
        return plain_source, target.owner
    if source.is_plain:
        return plain_source, np.empty(target.shape, request.dtype)
    return plain_source, plain_source
