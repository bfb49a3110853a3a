"""`Pipeline`: checks a call with the other ranks, and runs this rank's part of the schedule."""

from __future__ import annotations

import contextlib
import numbers
import sys
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from hpccoll.errors import GroupBrokenError, MismatchError
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.pipeline.megatron import pipeline_group
from hpccoll.pipeline.schedule import ORDERS, Kind, Pass, Schedule, Shape, build, even_parts
from hpccoll.pipeline.stages import Loss, Stage, adapt, cut_from_graph, loss_weights
from hpccoll.pipeline.transfers import Transfers
from hpccoll.pipeline.values import Payload, count_rows, join_rows, private_copy, take_rows

Refusal = TypeError | ValueError
CALLS = ("forward", "step")


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    parts: list[range]  # each microbatch's rows


class Pipeline:
    """Runs a model whose stages are spread over a group's ranks. All its calls are collective.

    `stages` is this rank's stage, or a list whose entry c is stage `c * size + rank`. A stage is a
    `torch.nn.Module`, or has `forward(x) -> (y, saved)` and `backward(saved, grad_y) -> grad_x`.
    `loss(y, target)` is a mean over rows: a torch scalar, or `(value, grad_y)`.
    """

    @signals.deferred
    def __init__(
        self,
        stages: Any,
        group: ProcessGroup | None = None,
        *,
        microbatches: int,
        schedule: str = "1f1b",
        loss: Loss | None = None,
    ) -> None:
        parent = pipeline_group(group)
        settings, refusal = "", None
        try:
            _check_settings(microbatches, schedule, loss)
            self._stages = adapt(stages, is_first_rank=parent.rank == 0)
            chunks = len(self._stages)
            settings = f"{chunks} stage(s), microbatches={microbatches}, schedule='{schedule}'"
        except (TypeError, ValueError) as error:
            refusal = error
        _agree_on_settings(parent, settings, refusal)

        own_group = parent.split(0)  # so that no message of the caller's can meet one of ours
        assert own_group is not None
        self._group = own_group
        self._is_first = parent.rank == 0
        self._is_last = parent.rank == parent.size - 1
        self._microbatches = int(microbatches)
        self._schedule_name = schedule
        self._loss = loss
        self._execution: _Execution | None = None
        self._stopped_by: str | None = None

    @property
    def microbatch(self) -> int | None:
        """The index of the microbatch that a stage or the loss is working on, else None."""
        return self._execution.microbatch if self._execution else None

    @property
    def schedule(self) -> object:
        """What `step` runs. It prints as a grid of ranks and time slots."""
        return self._plan(self._microbatches, has_backward=True)

    def forward(self, inputs: Any = None) -> Any:
        """Return the batch's output on the last rank, and None elsewhere. Records no gradients."""
        outputs = self._run(self._agree_on_batch("forward", inputs, None), has_backward=False)
        return join_rows(outputs) if self._is_last else None

    def step(self, inputs: Any = None, targets: Any = None) -> float:
        """Return the batch's mean loss on every rank, and add its gradients to the stages'."""
        batch = self._agree_on_batch("step", inputs, targets)
        with cut_from_graph(inputs if self._is_first else None) as leaves:
            losses = self._run(batch._replace(inputs=leaves), has_backward=True)
        mean = sum((float(loss) * weight for loss, weight in losses), 0.0)
        # The others add 0. Unlike a broadcast, this returns only once every rank has succeeded.
        return float(self._group.all_reduce(mean))

    def close(self) -> None:
        """Release the pipeline's own copy of the group. Dropping the pipeline does so too."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._group.__exit__(kind, *details)

    def _plan(self, microbatches: int, has_backward: bool) -> Schedule:
        shape = Shape(self._group.size, len(self._stages), microbatches)
        return build(self._schedule_name, shape, has_backward)

    @signals.deferred
    def _agree_on_batch(self, call: str, inputs: Any, targets: Any) -> Batch:
        if self._stopped_by is not None:
            raise GroupBrokenError(f"the pipeline was stopped by {self._stopped_by}")
        input_rows = target_rows = 0
        refusal: Refusal | None = None
        try:
            if self._is_first:
                input_rows = count_rows(inputs, "inputs")
            if call == "step":
                self._check_trainable()
                target_rows = count_rows(targets, "targets") if self._is_last else 0
        except (TypeError, ValueError) as error:
            refusal = error
        rows = _agree_on_rows(self._group, call, input_rows, target_rows, refusal)
        return Batch(inputs, targets, even_parts(rows, self._microbatches))

    def _check_trainable(self) -> None:
        if self._is_last and self._loss is None:
            raise ValueError("step needs a loss, but the last rank's Pipeline was given none")
        if not all(stage.has_backward for stage in self._stages):
            raise TypeError("step needs backward(saved, grad_y), which a stage lacks")

    def _run(self, batch: Batch, has_backward: bool) -> list[Any]:
        schedule = self._plan(len(batch.parts), has_backward)
        self._execution = _Execution(self._group, schedule, self._stages, batch, self._loss)
        try:
            return self._execution.run()
        except BaseException as error:
            self._stopped_by = repr(error)
            self.__exit__(type(error), error)  # tells the other ranks, which would wait for more
            raise
        finally:
            self._execution = None


def _check_settings(microbatches: Any, schedule: Any, loss: Any) -> None:
    if isinstance(microbatches, bool) or not isinstance(microbatches, numbers.Integral):
        raise TypeError(f"microbatches must be an integer, not {microbatches!r}")
    if int(microbatches) < 1:
        raise ValueError(f"microbatches must be at least 1, not {microbatches}")
    if not isinstance(schedule, str) or schedule not in ORDERS:
        raise ValueError(f"schedule must be one of {', '.join(ORDERS)}, not {schedule!r}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of (y, target), not {loss!r}")


def _agree_on_settings(group: ProcessGroup, settings: str, refusal: Refusal | None) -> None:
    """All ranks raise together, so that one rank's bad argument leaves no other waiting."""
    reports = group.all_gather_object((settings, refusal))
    if any(refused for _, refused in reports):
        _raise_refusal(refusal, [refused for _, refused in reports])
    _require_same("the pipeline", [text for text, _ in reports])


def _agree_on_rows(
    group: ProcessGroup, call: str, input_rows: int, target_rows: int, refusal: Refusal | None
) -> int:
    """Return the batch's rows. A call that is in order costs one short collective."""
    own = np.array([[CALLS.index(call), input_rows, target_rows, refusal is not None]], np.int64)
    calls, inputs, targets, refused = group.all_gather(own).T.tolist()
    _require_same("the pipeline's call", [CALLS[index] for index in calls])
    if any(refused):
        _raise_refusal(refusal, group.all_gather_object(refusal))
    if call == "step" and inputs[0] != targets[-1]:
        raise ValueError(f"inputs has {inputs[0]} rows, but targets has {targets[-1]}")
    return int(inputs[0])


def _raise_refusal(own: Refusal | None, by_rank: list[Any]) -> NoReturn:
    if own is not None:
        raise own
    rank, refusal = next((rank, each) for rank, each in enumerate(by_rank) if each is not None)
    raise type(refusal)(f"on rank {rank} of the pipeline, {refusal}")


def _require_same(subject: str, by_rank: list[str]) -> None:
    if len(set(by_rank)) > 1:
        lines = [f"  rank {by_rank.index(text)}: {text}" for text in dict.fromkeys(by_rank)]
        raise MismatchError("\n".join([f"ranks disagree about {subject}:", *lines]))


class _Execution:
    """Carries out this rank's actions in one call of `forward` or `step`."""

    def __init__(
        self,
        group: ProcessGroup,
        schedule: Schedule,
        stages: list[Stage],
        batch: Batch,
        loss: Loss | None,
    ) -> None:
        self._actions = schedule.actions[group.rank]
        self._shape = schedule.shape
        self._is_training = schedule.has_backward
        self._stages = stages
        self._batch = batch
        self._loss = loss
        self._transfers = Transfers(group, schedule.shape)
        self._saved: dict[tuple[int, int], Any] = {}  # by stage and microbatch
        self._loss_gradients: dict[int, Any] = {}
        self._results: list[Any] = []
        self.microbatch: int | None = None

    def run(self) -> list[Any]:
        """Return each microbatch's output, or its loss and weight in training, on the last rank."""
        handlers = {
            Kind.POST: self._transfers.post,
            Kind.RUN: self._run_pass,
            Kind.WAIT: self._transfers.wait_for_send,
        }
        torch = sys.modules.get("torch")
        with torch.set_grad_enabled(self._is_training) if torch else contextlib.nullcontext():
            for kind, work in self._actions:
                try:
                    handlers[kind](work)
                except Exception as error:
                    error.add_note(f"The pipeline was at {work}.")
                    raise
        return self._results

    @cached_property
    def _loss_weights(self) -> list[float]:
        return loss_weights(self._loss, self._batch.targets, self._batch.parts)

    def _run_pass(self, work: Pass) -> None:
        self.microbatch = work.microbatch
        stage = self._stages[self._shape.chunk_of(work)]
        result = self._backward(stage, work) if work.is_backward else self._forward(stage, work)
        if result is not None:
            self._transfers.send(work, result)

    def _forward(self, stage: Stage, work: Pass) -> Payload | None:
        rows = self._batch.parts[work.microbatch]
        is_first, is_last = work.stage == 0, work.stage == self._shape.stages - 1
        x = Payload(take_rows(self._batch.inputs, rows)) if is_first else self._transfers.take(work)
        if is_last and self._is_training:
            assert self._loss is not None
            target = take_rows(self._batch.targets, rows)
            weight = self._loss_weights[work.microbatch]
            result = stage.forward_with_loss(x, self._loss if weight else _no_loss, target, weight)
            self._saved[work.stage, work.microbatch] = result.saved
            self._loss_gradients[work.microbatch] = result.gradient
            self._results.append((private_copy(result.value), weight))
            return None
        y, saved = stage.forward(x, self._is_training)
        if self._is_training:
            self._saved[work.stage, work.microbatch] = saved
        if is_last:
            self._results.append(private_copy(y.value))
        return y

    def _backward(self, stage: Stage, work: Pass) -> Payload:
        if work.stage == self._shape.stages - 1:
            gradient = self._loss_gradients.pop(work.microbatch)
        else:
            gradient = self._transfers.take(work).value
        return Payload(stage.backward(self._saved.pop((work.stage, work.microbatch)), gradient))


def _no_loss(y: Any, target: Any) -> Any:
    """Stands in where no label counts: torch's mean would be NaN, and so might its gradient."""
    return y[:0].sum()
