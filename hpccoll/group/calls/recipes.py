"""Every collective by its public name and arguments, prepared but not yet run."""

import pickle
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpccoll.arrays.buffer import (
    NOTHING,
    Template,
    check_counts,
    divide_rows,
    rows_of,
    split_evenly,
)
from hpccoll.arrays.devices import Streams
from hpccoll.bootstrap.endpoint import Endpoint
from hpccoll.diagnostics.fingerprints import GPU_SET_UP
from hpccoll.group.calls import objects
from hpccoll.group.calls.call import Call, EngineCall, Resolution
from hpccoll.group.calls.elementwise import Elementwise, FusedCall
from hpccoll.group.calls.numbers import (
    NumberCall,
    Numbers,
    decode_pair,
    encode_pair,
    is_number,
    is_pair,
)
from hpccoll.group.calls.rows import Operands, Rows, Transposes
from hpccoll.native.post_layout import (
    DESCRIPTION_WORDS,
    DTYPE_WORD,
    FLAGS_WORD,
    HAS_COUNTS,
    IS_TENSOR,
    NDIM_WORD,
    PICKLED,
    SHAPE_WORD,
)
from hpccoll.planning.placement import Extent
from hpccoll.planning.planner import Planner, meeting
from hpccoll.planning.request import check_algorithm, check_integer, check_request
from hpccoll.runtime.operation import Job, Operation
from hpccoll.runtime.post import DESCRIBED_DTYPES, Arguments
from hpccoll.schedules.registry import fix_order

NAMES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "scan",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "barrier",
    "all_reduce_many",
)


class Recipes:
    def __init__(self, endpoint: Endpoint, planner: Planner) -> None:
        self.elementwise = Elementwise(endpoint, planner)
        self.rows = Rows(endpoint, planner)
        self.numbers = Numbers(endpoint, self.elementwise, self.rows)
        self.transposes = Transposes(endpoint, self.rows)
        self._endpoint = endpoint
        self._planner = planner
        self._rank = endpoint.comm.rank
        self._size = endpoint.comm.size
        endpoint.gpu.all_gather = self._all_gather_for_gpus

    def _all_gather_for_gpus(self, item: Any) -> Job:
        content = objects.dump(item)
        joined, counts = yield from objects.gather(self.rows, GPU_SET_UP, content)
        return objects.load_all(joined, counts)

    def on_elements(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Call:
        if is_pair(x, op):
            return self._on_pair(collective, x, out, op, root, algorithm)
        if is_number(x):
            return NumberCall(self.numbers, collective, x, out, op, root, algorithm)
        return self.elementwise.prepare(collective, x, out, op, root, algorithm)

    def _on_pair(
        self, collective: str, x: Any, out: Any, op: Any, root: Any, algorithm: Any
    ) -> Call:
        if out is not None:
            raise TypeError("a (value, index) tuple gives a tuple, so out must be None")
        record = encode_pair(x)
        call = self.elementwise.prepare(collective, record, record.copy(), op, root, algorithm)
        result_of, call.as_posted = call.result, None
        call.result = lambda: None if (result := result_of()) is None else decode_pair(result)
        return call

    def all_reduce(
        self,
        x: Any,
        op: Any = "sum",
        *,
        out: Any = None,
        reproducible: bool = False,
        algorithm: Any = None,
    ) -> Call:
        algorithm = fix_order(algorithm) if reproducible else algorithm
        return self.on_elements("all_reduce", x, out, op, None, algorithm)

    def reduce(
        self,
        x: Any,
        op: Any = "sum",
        *,
        root: Any = 0,
        out: Any = None,
        reproducible: bool = False,
        algorithm: Any = None,
    ) -> Call:
        algorithm = fix_order(algorithm) if reproducible else algorithm
        return self.on_elements("reduce", x, out, op, root, algorithm)

    def broadcast(self, x: Any, *, root: Any = 0, algorithm: Any = None) -> Call:
        return self.on_elements("broadcast", x, None, None, root, algorithm)

    def scan(
        self,
        x: Any,
        op: Any = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        algorithm: Any = None,
    ) -> Call:
        collective = "exclusive_scan" if exclusive else "scan"
        return self.on_elements(collective, x, out, op, None, algorithm)

    def all_gather(
        self,
        x: Any,
        *,
        counts: Any = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: Any = None,
    ) -> Resolution:
        operands = self.rows.operands("all_gather", x, out, None, None, algorithm)
        return self.rows.join(operands._replace(return_counts=return_counts), counts)

    def gather(
        self,
        x: Any,
        *,
        root: Any = 0,
        counts: Any = None,
        out: Any = None,
        return_counts: bool = False,
        algorithm: Any = None,
    ) -> Resolution:
        operands = self.rows.operands("gather", x, out, None, root, algorithm)
        return self.rows.join(operands._replace(return_counts=return_counts), counts)

    def scatter(
        self, x: Any, *, root: Any = 0, counts: Any = None, out: Any = None, algorithm: Any = None
    ) -> Resolution:
        return self.scatter_after([], x, out, root, algorithm, counts)

    def scatter_after(
        self,
        heard: list[NDArray[np.int64]],
        x: Any,
        out: Any,
        root: Any,
        algorithm: Any,
        counts: Any,
        streams: Streams | None = None,
    ) -> Resolution:
        """Only the root knows the array, so it first describes it to the others.

        `heard` are the broadcasts of that description which `post` has already made.
        """
        root = check_integer("root", root, range(self._size))
        check_algorithm("scatter", algorithm)
        given = None if counts is None else check_counts("counts", counts, self._size)
        source = description = None
        if self._rank == root:
            _, template, source, *_, streams = self.rows.operands(
                "scatter", x, out, None, root, algorithm
            )
            description = objects.pickled(
                (template, divide_rows("counts", given, rows_of(template), self._size))
            )
        queued_work, streams = self.rows.queued_work(source, out), streams or Streams.current()
        source = source and source._replace(stream=None)

        def after_description() -> Generator[Operation, None, Call]:
            yield from queued_work
            template, roots_counts = yield from self._learn_scatter(heard, description, root)
            request = check_request("scatter", template, None, root, algorithm, self._size)
            # Counts that differ from the root's go ahead, and are caught as a mismatch.
            rows = given or roots_counts
            return self.rows.call(
                Operands(request, template, source, out, streams=streams), rows, rows
            )

        return after_description()

    def _learn_scatter(
        self, heard: list[NDArray[np.int64]], description: bytes | None, root: int
    ) -> Generator[Operation, None, tuple[Template, list[int]]]:
        """A root in `post` describes its array in a few words, and one in here by a pickle."""
        label = "scatter (counts)"

        def hear(length: int) -> Generator[Operation, None, list[int]]:
            if heard:
                return list(heard.pop(0).tolist())
            words = np.full(length, PICKLED, np.int64)
            yield from objects.share(self.elementwise, label, words, root)
            return list(words.tolist())

        words = yield from hear(DESCRIPTION_WORDS)
        if words[DTYPE_WORD] == PICKLED:
            content = yield from objects.broadcast(self.elementwise, label, description, root)
            template, counts = pickle.loads(content)
            return template, counts
        shape = tuple(words[SHAPE_WORD:][: words[NDIM_WORD]])
        is_torch = bool(words[FLAGS_WORD] & IS_TENSOR)
        template = Template(shape, DESCRIBED_DTYPES[words[DTYPE_WORD]], is_torch, on_device=False)
        if words[FLAGS_WORD] & HAS_COUNTS:
            return template, (yield from hear(self._size))
        return template, split_evenly(shape[0], self._size)

    def reduce_scatter(
        self,
        x: Any,
        op: Any = "sum",
        *,
        counts: Any = None,
        out: Any = None,
        reproducible: bool = False,
        algorithm: Any = None,
    ) -> Call:
        algorithm = fix_order(algorithm) if reproducible else algorithm
        operands = self.rows.operands("reduce_scatter", x, out, op, None, algorithm)
        return self.rows.split(operands, counts)

    def all_to_all(
        self,
        x: Any,
        *,
        send_counts: Any = None,
        recv_counts: Any = None,
        split_axis: Any = 0,
        concat_axis: Any = 0,
        out: Any = None,
        return_counts: bool = False,
        algorithm: Any = None,
    ) -> Resolution:
        operands = self.rows.operands("all_to_all", x, out, None, None, algorithm)
        operands = operands._replace(return_counts=return_counts)
        return self.transposes.prepare(operands, split_axis, concat_axis, send_counts, recv_counts)

    def barrier(self, *, algorithm: Any = None) -> Call:
        call = self.meeting("barrier", algorithm)
        call.as_posted = Arguments("barrier", NOTHING, algorithm=algorithm)
        return call

    def all_reduce_many(
        self, arrays: Any, op: Any = "sum", *, reproducible: bool = False, algorithm: Any = None
    ) -> Call:
        algorithm = fix_order(algorithm) if reproducible else algorithm
        return FusedCall(self._endpoint, self.elementwise, arrays, op, algorithm)

    def meeting(self, call: str, algorithm: Any = None, detail: int = 0) -> EngineCall:
        request = meeting(call)._replace(algorithm=check_algorithm("all_reduce", algorithm))
        program = self._planner.program(request, 0)
        return EngineCall(self._endpoint, program, Extent(0, detail=detail), None, None)
