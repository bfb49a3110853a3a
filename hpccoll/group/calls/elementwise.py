"""Checks the collectives whose result has the shape of their input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpccoll.arrays import dtypes, scalars
from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import Buffer, check_apart, check_output, check_writable, host_buffer
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.group.calls.call import Call, EngineCall
from hpccoll.planning.assembler import HostProgram
from hpccoll.planning.extent import Extent
from hpccoll.planning.planner import Planner
from hpccoll.planning.request import Request, check_request
from hpccoll.runtime.operation import Job
from hpccoll.runtime.post import Arguments
from hpccoll.runtime.program_cache import Key
from hpccoll.runtime.staging import Stage


class Elementwise:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self._endpoint = endpoint
        self._planner = planner
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size

    def prepare(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Call:
        """`x` is an array, or a NumPy scalar that `Numbers` does not take."""
        array = scalars.as_array(x)
        source = describe(array, "x")
        request = check_request(collective, source, op, root, algorithm, self._size)
        is_root = self._rank == request.root
        has_result = collective != "reduce" or is_root
        # A scalar's result has a box of its own, so that a plan starts from `x` in every run.
        box = array.copy() if array is not x and out is None else None
        target = None
        if is_written(collective, is_root):
            target = _check_target(source, out if box is None else box)

        def result() -> Any:
            if not has_result or out is not None:
                return out if has_result else None
            return x if box is None else box[()]

        call = self.call(request, source, target)
        call.result = result
        planned: Call = call
        if collective == "exclusive_scan" and self._rank == 0 and target is not None:
            identity = dtypes.identity(request.op or "", request.dtype)
            planned = _FirstOfScan(self._endpoint, call, target, identity)
        if array is x:
            planned.as_posted = Arguments(
                collective, x, out, request.op, request.root, request.algorithm
            )
        return planned

    def on_record(self, request: Request, record: Any, op: Any, algorithm: Any) -> Call:
        """Work in place on an array of hpccoll's own. `op` and `algorithm` are as given."""
        buffer = host_buffer(record)
        call = self.call(request, buffer, buffer)
        key = Key(request.collective, op, algorithm, record.dtype)
        call.on_start = lambda: self.cache(key, request, buffer.size)
        return call

    def call(self, request: Request, x: Buffer, out: Buffer | None, detail: int = 0) -> EngineCall:
        program = self._planner.program(request, x.nbytes)
        task = program.task
        extent = Extent(x.nbytes // task.dtype.itemsize, detail=detail)
        source, target = x if task.input_chunks else None, out if task.output_chunks else None
        return EngineCall(self._endpoint, program, extent, source, target)

    def cache(self, key: Key, request: Request, count: int, identity: Any = None) -> None:
        """File the program for `count` elements, and for all counts like it. No call is running."""
        program = self._planner.program(request, count * request.dtype.itemsize)
        assert isinstance(program, HostProgram)
        self._endpoint.host.reserve(program)
        units = request.dtype.itemsize // program.task.dtype.itemsize
        counts = self._planner.counts_like(request, count)
        self._endpoint.program_cache.add(key, request.root, counts, units, program, None, identity)


def is_written(collective: str, is_root: bool) -> bool:
    return not is_root if collective == "broadcast" else is_root or collective != "reduce"


def _check_target(source: Buffer, out: Any) -> Buffer:
    if out is None:
        check_writable(source, "x")
        return source
    target = describe(out, "out")
    check_output(target, source, source.size)
    check_apart(target, source)
    return target


class _FirstOfScan(Call):
    """Rank 0 of an exclusive scan only sends, and its result is the op's identity."""

    def __init__(self, endpoint: Endpoint, scan: EngineCall, target: Buffer, identity: Any) -> None:
        super().__init__([scan.buffers[0], target], scan.result)
        self._endpoint = endpoint
        self._scan = scan
        self._identity = identity

    @property
    def targets(self) -> Sequence[Buffer | None]:
        return self.buffers[1:]

    def job(self) -> Job:
        stage = Stage(self._endpoint.comm, self.buffers)

        def body(source: Buffer | None, target: Buffer | None) -> Job:
            assert target is not None
            yield from self._scan.run_plain(stage, source, None)
            if target.on_device:
                identities = host_buffer(np.full(target.size, self._identity))
                yield from stage.copy([(target, identities)])
            else:
                target.owner[...] = self._identity

        x, out = self.buffers
        return stage.run(x, out, body, is_elementwise=True)

    def fingerprint(self) -> int:
        return self._scan.fingerprint()
