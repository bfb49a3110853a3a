"""torch's `ProcessGroup`: each method is a call of the hpccoll group, on the caller's tensors.

A blocking call on the CPU has ended when its method returns None, as torch allows. A call on CUDA
tensors is always started, so that `wait` holds up only the current stream, as with NCCL.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from hpccoll.interop.torch.work import CallbackOrder, TorchWork

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup
    from hpccoll.runtime.work import Work

NAME = "hpccoll"
SET_UP_TAG = 2**15 - 1  # the last of a group's tags, on which the members of a subgroup meet
# From this size of each, a list's tensors are better moved by one call apiece than packed.
UNPACKED_FROM_BYTES = 64 * 1024

OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "band",
    dist.ReduceOp.BOR: "bor",
    dist.ReduceOp.BXOR: "bxor",
}
# Reading an op's kind takes several calls into torch, and its hash is that kind's number.
_OP_BY_HASH = {hash(dist.ReduceOp(kind)): name for kind, name in OPS.items()}
_DEFAULTS = dist.AllreduceOptions()  # they serve any call that has no root


class TorchProcessGroup(dist.ProcessGroup):  # type: ignore[misc]
    # What torch asks of the backend behind a group. This class is both.
    supports_coalescing = supports_shrinking = supports_splitting = False
    supports_time_estimate = False

    def __init__(self, group: ProcessGroup, store: dist.Store, has_gpu: bool) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        self._store = store
        self._has_gpu = has_gpu
        self._name = self._description = ""
        self._order = CallbackOrder()
        self._coalesced: list[TorchWork] | None = None

    # Collectives on single tensors

    def allreduce(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> TorchWork | None:
        tensor = self._only(tensors)
        is_async = self._begin(opts, tensor)
        op, x = self._reduction(opts, tensor)
        call = self.group.all_reduce(x, op, out=None if x is tensor else tensor, async_op=is_async)
        return self._work([call], [tensor]) if is_async else None

    def reduce(self, tensors: list[Tensor], opts: Any) -> TorchWork | None:
        tensor = self._only(tensors)
        is_async = self._begin(opts, tensor)
        op, x = self._reduction(opts, tensor)
        out = None if x is tensor else tensor
        call = self.group.reduce(x, op, root=opts.rootRank, out=out, async_op=is_async)
        return self._work([call], [tensor]) if is_async else None

    def broadcast(self, tensors: list[Tensor], opts: Any) -> TorchWork | None:
        tensor = self._only(tensors)
        is_async = self._begin(opts, tensor)
        call = self.group.broadcast(tensor, root=opts.rootRank, async_op=is_async)
        return self._work([call], [tensor]) if is_async else None

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS) -> TorchWork | None:
        is_async = self._begin(opts, x)
        call = self.group.all_gather(x, out=out, async_op=is_async)
        return self._work([call], [out]) if is_async else None

    def reduce_scatter_single(
        self, out: Tensor, x: Tensor, opts: Any = _DEFAULTS
    ) -> TorchWork | None:
        is_async = self._begin(opts, x)
        op, x = self._reduction(opts, x)
        size = self.group.size
        if x.numel() != size * out.numel():
            found = f"{size} times the output's {out.numel()} elements, not {x.numel()}"
            self._refuse(ValueError(f"the input must have {found}"))
        if x.ndim != 1 and (x.ndim == 0 or x.size(0) % size):
            x = x.reshape(-1)  # torch divides elements, and hpccoll rows
        call = self.group.reduce_scatter(x, op, out=out, async_op=is_async)
        return self._work([call], [out]) if is_async else None

    def all_to_all_single(
        self,
        out: Tensor,
        x: Tensor,
        out_rows: Sequence[int],
        x_rows: Sequence[int],
        opts: Any = _DEFAULTS,
    ) -> TorchWork | None:
        is_async = self._begin(opts, x)
        sent = x_rows if len(x_rows) else self._equal_rows(x)
        received = out_rows if len(out_rows) else self._equal_rows(out if len(x_rows) else x)
        call = self.group.all_to_all(
            x, send_counts=sent, recv_counts=received, out=out, async_op=is_async
        )
        return self._work([call], [out]) if is_async else None

    def barrier(self, opts: Any = _DEFAULTS) -> TorchWork | None:
        self._order.run_pending()
        timeout = max(opts.timeout, timedelta(0))  # it is negative unless the caller gave one
        if not (opts.asyncOp or timeout):
            self.group.barrier()
            return None
        work = self._work([self.group.barrier(async_op=True)], [])
        if not opts.asyncOp:
            work.wait(timeout)
        return work

    # torch's earlier names, which parts of it still call
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    # Collectives on a list with one tensor for each rank. These may differ in size.

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DEFAULTS
    ) -> TorchWork | None:
        x, outs = self._only(inputs), self._only(outputs)
        is_async = self._begin(opts, x)
        counts = self._counts(outs, x, has_own=True)
        if min(counts) * x.element_size() >= UNPACKED_FROM_BYTES:
            _copy(outs[self.group.rank], x)
            calls = [
                self.group.broadcast(out, root=rank, async_op=is_async)
                for rank, out in enumerate(outs)
            ]
            return self._work(calls, outs) if is_async else None
        packed = x.new_empty(sum(counts))
        call = self.group.all_gather(_flat(x), counts=counts, out=packed, async_op=is_async)
        return self._unpacking(call, packed, outs, is_async)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = _DEFAULTS
    ) -> TorchWork | None:
        out, xs = self._only(outputs), self._only(inputs)
        is_async = self._begin(opts, out)
        counts = self._counts(xs, out, has_own=True)
        if min(counts) * out.element_size() >= UNPACKED_FROM_BYTES:
            calls = []
            # A rank's `out` may be one of its inputs, which the later calls have yet to read.
            is_shared = any(_storage_of(x) == _storage_of(out) for x in xs)
            for rank, given in enumerate(xs):
                op, x = self._reduction(opts, given.clone() if is_shared else given)
                own = out if rank == self.group.rank else None
                calls.append(self.group.reduce(x, op, root=rank, out=own, async_op=is_async))
            return self._work(calls, [out]) if is_async else None
        op, packed = self._reduction(opts, _pack(xs))
        call = self.group.reduce_scatter(packed, op, counts=counts, out=out, async_op=is_async)
        return self._work([call], [out]) if is_async else None

    def gather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> TorchWork | None:
        x = self._only(inputs)
        is_async, root = self._begin(opts, x), opts.rootRank
        if root != self.group.rank:
            call = self.group.gather(_flat(x), root=root, async_op=is_async)
            return self._work([call], []) if is_async else None
        outs = self._only(outputs)
        if set(self._counts(outs, x)) != {x.numel()}:
            self._refuse(ValueError(f"each tensor of gather_list must have {x.numel()} elements"))
        packed = x.new_empty(self.group.size * x.numel())
        call = self.group.gather(_flat(x), root=root, out=packed, async_op=is_async)
        return self._unpacking(call, packed, outs, is_async)

    def scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any
    ) -> TorchWork | None:
        out = self._only(outputs)
        is_async, root = self._begin(opts, out), opts.rootRank
        packed = counts = None
        if root == self.group.rank:
            xs = self._only(inputs)
            counts = self._counts(xs, out, has_own=True)
            packed = _pack(xs)
        call = self.group.scatter(packed, root=root, counts=counts, out=out, async_op=is_async)
        return self._work([call], [out]) if is_async else None

    def alltoall(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = _DEFAULTS
    ) -> TorchWork | None:
        if not xs:
            self._refuse(ValueError("the list of inputs is empty"))
        is_async = self._begin(opts, xs[0])
        sent, received = self._counts(xs, xs[0]), self._counts(outs, xs[0])
        packed = xs[0].new_empty(sum(received))
        call = self.group.all_to_all(
            _pack(xs), send_counts=sent, recv_counts=received, out=packed, async_op=is_async
        )
        return self._unpacking(call, packed, outs, is_async)

    # Several collectives at once

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _DEFAULTS) -> TorchWork:
        self._order.run_pending()
        op = "sum"
        for tensor in tensors:
            op, x = self._reduction(opts, tensor)
            if x is not tensor:
                _copy(tensor, x)
        return self._work([self.group.all_reduce_many(tensors, op, async_op=True)], tensors)

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs = zip(outs, xs, strict=True)
        return self._joined([self.all_gather_single(out, x, opts) for out, x in pairs])

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs = zip(outs, xs, strict=True)
        return self._joined([self.reduce_scatter_single(out, x, opts) for out, x in pairs])

    def allgather_coalesced(
        self, outs_by_rank: list[list[Tensor]], xs: list[Tensor], opts: Any = _DEFAULTS
    ) -> TorchWork:
        pairs = zip(zip(*outs_by_rank, strict=True), xs, strict=True)
        return self._joined([self.allgather([list(outs)], [x], opts) for outs, x in pairs])

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _start_coalescing(self, _device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, _device: torch.device) -> TorchWork:
        works, self._coalesced = self._coalesced or [], None
        return self._joined(works)

    # Point to point

    def send(self, tensors: list[Tensor], dest: int, tag: int = 0) -> TorchWork:
        tensor = self._only(tensors, is_collective=False)
        call = self.group.send(tensor, dest, tag=_checked_tag(tag), async_op=True)
        return self._noted(TorchWork([call], [tensor], order=None))

    def recv(self, tensors: list[Tensor], source: int, tag: int = 0) -> TorchWork:
        tensor = self._only(tensors, is_collective=False)
        call = self.group.recv(tensor, source, tag=_checked_tag(tag), async_op=True)
        return self._noted(TorchWork([call], [tensor], order=None, source=source))

    def recv_anysource(self, _tensors: list[Tensor], _tag: int = 0) -> NoReturn:
        raise NotImplementedError("hpccoll cannot receive from any rank: give src")

    # The group itself

    def shutdown(self) -> None:
        """As with Gloo, a rank may destroy a group without the others. Unfinished calls go on."""
        error = sys.exception()  # in a `finally`, the others may never make their calls
        self.group._state.endpoint.abandon(exception=None if error is None else repr(error))

    abort = shutdown

    def set_timeout(self, _timeout: timedelta) -> NoReturn:
        raise NotImplementedError("hpccoll fixes a group's timeout when the group is made")

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in (("cpu", "cuda") if self._has_gpu else ("cpu",))]

    def _get_backend(self, _device: torch.device) -> TorchProcessGroup:
        return self

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    # Arguments and results

    def _begin(self, opts: Any, tensor: Tensor) -> bool:
        """Return whether the collective is only to be started."""
        if self._order.pending:
            self._order.run_pending()
        try:
            return bool(opts.asyncOp or tensor.is_cuda)
        except AttributeError:  # as in pg.broadcast(tensor, root), which no wrapper calls
            hint = "call the function of torch.distributed instead"
            self._refuse(TypeError(f"the method needs a tensor and torch's options: {hint}"))

    def _refuse(self, error: Exception) -> NoReturn:
        """The call takes its number, so ranks that did make it get a mismatch."""
        with self.group._state.endpoint.refusing_on_error():
            raise error

    def _only(self, items: Any, is_collective: bool = True) -> Any:
        """torch's lists date from when one process drove several GPUs."""
        if type(items) is not list and isinstance(items, Tensor):
            return items
        if len(items) == 1:
            return items[0]
        error = ValueError(f"hpccoll takes one tensor from each rank, not {len(items)}")
        if is_collective:
            self._refuse(error)
        raise error

    def _reduction(self, opts: Any, x: Tensor) -> tuple[str, Tensor]:
        """Return hpccoll's op, and what it is to be applied to."""
        op = opts.reduceOp
        if name := _OP_BY_HASH.get(hash(op)):
            return name, x
        if op != dist.ReduceOp.PREMUL_SUM:
            self._refuse(ValueError(f"hpccoll has no reduction {op.op}"))
        return "sum", (x.detach() * op.factor).to(x.dtype)

    def _equal_rows(self, tensor: Tensor) -> list[int]:
        size = self.group.size
        if tensor.ndim == 0 or len(tensor) % size:
            shape = tuple(tensor.shape)
            self._refuse(ValueError(f"{size} ranks cannot equally share the rows of shape {shape}"))
        return [len(tensor) // size] * size

    def _counts(self, tensors: list[Tensor], like: Tensor, has_own: bool = False) -> list[int]:
        """Check a list of one tensor per rank. With `has_own`, `like` must fit this rank's."""
        rank, size = self.group.rank, self.group.size
        if len(tensors) != size:
            self._refuse(ValueError(f"the list has {len(tensors)} tensors for {size} ranks"))
        dtype, device = like.dtype, like.device
        for tensor in (like, *tensors):
            if tensor.layout is not torch.strided:
                self._refuse(TypeError("hpccoll needs dense tensors, not sparse ones"))
            if tensor.dtype is not dtype or tensor.device != device:
                found = f"{tensor.dtype} on {tensor.device} beside {dtype} on {device}"
                self._refuse(TypeError(f"the tensors must be alike, but there is {found}"))
        counts = [tensor.numel() for tensor in tensors]
        if has_own and counts[rank] != like.numel():
            found = f"has {counts[rank]} elements, and rank {rank}'s own {like.numel()}"
            self._refuse(ValueError(f"tensor {rank} of the list {found}"))
        return counts

    def _work(
        self, calls: list[Work], outputs: list[Tensor], unpack: Callable[[], None] | None = None
    ) -> TorchWork:
        return self._noted(TorchWork(calls, outputs, self._order, unpack))

    def _noted(self, work: TorchWork) -> TorchWork:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _unpacking(
        self, call: Work, packed: Tensor, outs: list[Tensor], is_async: bool
    ) -> TorchWork | None:
        if is_async:
            return self._work([call], outs, lambda: _unpack(packed, outs))
        _unpack(packed, outs)
        return None

    def _joined(self, works: Sequence[TorchWork | None]) -> TorchWork:
        started = [work for work in works if work is not None]
        outputs = [tensor for work in started for tensor in work.outputs]
        calls = [call for work in started for call in work.calls]
        unpacking = [work for work in started if work.has_to_unpack]

        def unpack() -> None:
            for work in unpacking:
                work.finish()

        return self._work(calls, outputs, unpack if unpacking else None)


def _checked_tag(tag: int) -> int:
    if not 0 <= tag < SET_UP_TAG:
        raise ValueError(f"tag must be from 0 to {SET_UP_TAG - 1}, not {tag}")
    return tag


def _storage_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def _pack(tensors: list[Tensor]) -> Tensor:
    return torch.cat(list(map(_flat, tensors)))


def _unpack(packed: Tensor, outs: list[Tensor]) -> None:
    pieces = packed.split_with_sizes([out.numel() for out in outs])
    for out, piece in zip(outs, pieces, strict=True):
        _copy(out, piece)


def _copy(out: Tensor, x: Tensor) -> None:
    """Like a collective, it records no gradient, and works in whatever mode its thread is in."""
    if x.shape != out.shape:
        x = x.reshape(out.shape)
    if out.requires_grad or x.requires_grad or out.is_inference():
        with torch.inference_mode():
            out.copy_(x)
    else:
        out.copy_(x)
