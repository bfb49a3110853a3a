"""`Pipeline`: checks a call with the other ranks, and runs this rank's part of the schedule."""

from __future__ import annotations

import contextlib
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hpccoll.errors import GroupBrokenError, MismatchError
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals
from hpccoll.parallel.replicas import mark_part
from hpccoll.pipeline.losses import Loss, LossWeight, Term, loss_terms
from hpccoll.pipeline.megatron import pipeline_group
from hpccoll.pipeline.schedule import ORDERS, Kind, Pass, Schedule, Shape, build, even_parts
from hpccoll.pipeline.stages import CutFromGraph, Stage, adapt, evaluate
from hpccoll.pipeline.tied import Tied, Ties, check_tied, describe_tied, find_holders
from hpccoll.pipeline.transfers import Transfers
from hpccoll.pipeline.values import (
    Payload,
    has_rows,
    join_rows,
    members,
    private_copy,
    row_counts,
    split_rows,
)

CALLS = FORWARD, TRAIN, EVALUATE = "forward", "step", "step under no_grad"


class Microbatches(NamedTuple):
    parts: list[range]  # each one's rows
    inputs: dict[int, Any]  # on the first rank, until they are taken
    terms: list[Term]  # on the last rank, in a step
    other_rows: int  # of an array in the inputs that was not split, or 0


class Pipeline:
    """Runs a model whose stages are spread over a group's ranks. All its calls are collective.

    `stages` is this rank's stage, or a list whose entry c is stage `c * size + rank`. A stage is a
    `torch.nn.Module`, or has `forward(x) -> (y, saved)` and `backward(saved, grad_y) -> grad_x`.
    `loss(y, target)` returns a torch scalar, or `(value, grad_y)`. Unless it is one of torch's own
    or a mean over rows, `loss_weight(targets)` must give the number that it divides by. `tied`
    names this rank's copies of parameters that other stages hold too.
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
        loss_weight: LossWeight | None = None,
        tied: Mapping[str, Any] | None = None,
    ) -> None:
        parent = pipeline_group(group)
        settings, own_tied, refusal = "", {}, None
        try:
            _check_settings(microbatches, schedule, loss, loss_weight)
            self._stages = adapt(stages, is_first_rank=parent.rank == 0)
            own_tied = check_tied(tied)
            chunks = len(self._stages)
            settings = f"{chunks} stage(s), microbatches={microbatches}, schedule='{schedule}'"
        except (TypeError, ValueError) as error:
            refusal = error
        _require_same("the pipeline", _exchange(parent, settings, refusal))
        holders = _agree_on_ties(parent, own_tied, self._stages)

        own_group = parent.split(0)  # so that no message of the caller's can meet one of ours
        assert own_group is not None
        self._to_close = contextlib.ExitStack()
        self._group = self._to_close.enter_context(own_group)
        self._ties = Ties(own_group, own_tied, holders, self._to_close)
        for stage in self._stages:
            for parameter in stage.parameters():
                mark_part(parameter, "stage", parent.rank)
        for own in own_tied.values():
            mark_part(own.weight, "stage", None)
        self._is_first = parent.rank == 0
        self._is_last = parent.rank == parent.size - 1
        self._microbatches = int(microbatches)
        self._schedule_name = schedule
        self._loss = loss
        self._loss_weight = loss_weight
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
        batch = self._agree_on_batch(FORWARD, inputs, None)
        with self._stopping_on_error():
            outputs = self._run(batch, has_backward=False)
        if not self._is_last:
            return None
        _check_choice_of_rows(outputs, batch)
        return join_rows(outputs)

    def step(self, inputs: Any = None, targets: Any = None) -> float:
        """Return the batch's loss on every rank, and add its gradients to the stages'.

        Under `torch.no_grad()` it only returns the loss.
        """
        torch = sys.modules.get("torch")
        call = TRAIN if torch is None or torch.is_grad_enabled() else EVALUATE
        own = CutFromGraph((inputs if self._is_first else None, targets if self._is_last else None))
        batch = self._agree_on_batch(call, *own.value)
        with self._stopping_on_error():
            if call == EVALUATE:
                losses = self._run(batch, has_backward=False)
            else:
                with self._ties.summing():
                    losses = self._run(batch, has_backward=True)
                    own.backward()
        total = sum((float(loss) * weight for loss, weight in losses), 0.0)
        # The others add 0. Unlike a broadcast, this returns only once every rank has succeeded.
        return float(self._group.all_reduce(total))

    def close(self) -> None:
        """Release the pipeline's own groups. Dropping the pipeline does so too."""
        self._to_close.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._to_close.__exit__(*exception)

    def _plan(self, microbatches: int, has_backward: bool) -> Schedule:
        shape = Shape(self._group.size, len(self._stages), microbatches)
        return build(self._schedule_name, shape, has_backward)

    @signals.deferred
    def _agree_on_batch(self, call: str, inputs: Any, targets: Any) -> Microbatches:
        """If anything is wrong with the batch, all ranks raise before any stage runs."""
        if self._stopped_by is not None:
            raise GroupBrokenError(f"the pipeline was stopped by {self._stopped_by}")
        has_loss = self._is_last and call != FORWARD
        input_rows, target_rows, refusal = [0], [0], None
        try:
            if self._is_first:
                input_rows = row_counts(inputs, "inputs")
            if has_loss and self._loss is None:
                raise ValueError("step needs a loss, but the last rank's Pipeline was given none")
            if call == TRAIN and not all(stage.has_backward for stage in self._stages):
                raise TypeError("step needs backward(saved, grad_y), which a stage lacks")
            if has_loss:
                target_rows = row_counts(targets, "targets")
        except (TypeError, ValueError) as error:
            refusal = error
        rows, other_rows = _agree_on_rows(self._group, call, input_rows, target_rows, refusal)

        parts = even_parts(rows, self._microbatches)
        split_inputs, terms, failure = [], [], None
        try:
            if self._is_first:
                split_inputs = split_rows(inputs, parts, "inputs")
            if has_loss and self._loss is not None:
                split_targets = split_rows(targets, parts, "targets")
                terms = loss_terms(self._loss, self._loss_weight, targets, split_targets, parts)
        except Exception as error:  # of any kind, since `loss_weight` is the program's
            failure = error
        if self._group.all_reduce(failure is not None):
            _exchange(self._group, None, failure)
        return Microbatches(parts, dict(enumerate(split_inputs)), terms, other_rows)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._stopped_by = repr(error)
            self.__exit__(type(error), error, None)  # tells the other ranks, which would wait
            raise

    def _run(self, batch: Microbatches, has_backward: bool) -> list[Any]:
        schedule = self._plan(len(batch.parts), has_backward)
        self._execution = _Execution(self._group, schedule, self._stages, batch)
        try:
            return self._execution.run()
        finally:
            self._execution = None


def _check_settings(microbatches: Any, schedule: Any, loss: Any, loss_weight: Any) -> None:
    if isinstance(microbatches, bool) or not isinstance(microbatches, numbers.Integral):
        raise TypeError(f"microbatches must be an integer, not {microbatches!r}")
    if int(microbatches) < 1:
        raise ValueError(f"microbatches must be at least 1, not {microbatches}")
    if not isinstance(schedule, str) or schedule not in ORDERS:
        raise ValueError(f"schedule must be one of {', '.join(ORDERS)}, not {schedule!r}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of (y, target), not {loss!r}")
    if loss_weight is not None and not callable(loss_weight):
        raise TypeError(f"loss_weight must be a function of the targets, not {loss_weight!r}")


def _exchange(group: ProcessGroup, report: Any, refusal: Exception | None) -> list[Any]:
    """Return all ranks' reports, or raise on all, so that a bad argument leaves none waiting."""
    told = None
    if refusal is not None:  # the exception itself might not pickle
        kind = TypeError if isinstance(refusal, TypeError) else ValueError
        told = kind(str(refusal) if type(refusal) is kind else repr(refusal))
    reports, refusals = zip(*group.all_gather_object((report, told)), strict=True)
    if refusal is not None:
        raise refusal
    for rank, theirs in enumerate(refusals):
        if theirs is not None:
            raise type(theirs)(f"on rank {rank} of the pipeline, {theirs}")
    return list(reports)


def _agree_on_ties(
    group: ProcessGroup, tied: dict[str, Tied], stages: list[Stage]
) -> dict[str, tuple[int, ...]]:
    """Return the ranks that hold each tied parameter."""
    held = [id(parameter) for stage in stages for parameter in stage.parameters()]
    between_chunks = {name for name, own in tied.items() if held.count(id(own.weight)) > 1}
    described, local = zip(
        *group.all_gather_object((describe_tied(tied), between_chunks)), strict=True
    )
    holders = find_holders(described)
    for name, (first, *others) in holders.items():
        if group.size > 1 and not others and name not in local[first]:
            raise ValueError(
                f"only rank {first} gave tied[{name!r}]; each rank that holds it must, by that name"
            )
    return holders


def _agree_on_rows(
    group: ProcessGroup,
    call: str,
    input_rows: list[int],
    target_rows: list[int],
    refusal: Exception | None,
) -> tuple[int, int]:
    """Return the batch's rows, and the next likeliest or 0. This is usually one collective."""
    likeliest, other, *_ = *input_rows, 0
    own = [CALLS.index(call), likeliest, other, target_rows[0], refusal is not None]
    calls, inputs, others, targets, refused = group.all_gather(np.array([own], np.int64)).T.tolist()
    _require_same("the pipeline's call", [CALLS[index] for index in calls])
    if not any(refused) and (call == FORWARD or inputs[0] == targets[-1]):
        return inputs[0], others[0]
    by_rank = _exchange(group, (input_rows, target_rows), refusal)
    (input_rows, _), (_, target_rows) = by_rank[0], by_rank[-1]
    for rows in input_rows:
        if rows > 1 and rows in target_rows:
            return rows, 0
    raise ValueError(f"inputs has {inputs[0]} rows, but targets has {targets[-1]}")


def _check_choice_of_rows(outputs: list[Any], batch: Microbatches) -> None:
    """Without targets, only the outputs can show that the wrong array was taken for the batch."""
    if batch.other_rows <= 1 or len(batch.parts) == 1:
        return
    lengths = [{len(a) for a in members(output).values() if has_rows(a)} for output in outputs]
    is_per_row = all(len(part) in own for part, own in zip(batch.parts, lengths, strict=True))
    if not is_per_row and all(batch.other_rows in own for own in lengths):
        raise ValueError(
            f"inputs was split by its first array, of {batch.parts[-1].stop} rows, but the outputs "
            f"have another one's {batch.other_rows}; put an array with the batch's rows first"
        )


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
        batch: Microbatches,
    ) -> None:
        self._actions = schedule.actions[group.rank]
        self._shape = schedule.shape
        self._is_training = schedule.has_backward
        self._stages = stages
        self._batch = batch
        self._transfers = Transfers(group, schedule.shape)
        self._saved: dict[tuple[int, int], Any] = {}  # by stage and microbatch
        self._loss_gradients: dict[int, Any] = {}
        self._results: list[Any] = []
        self.microbatch: int | None = None

    def run(self) -> list[Any]:
        """Return each microbatch's output, or its loss and weight in a step, on the last rank."""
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

    def _run_pass(self, work: Pass) -> None:
        self.microbatch = work.microbatch
        stage = self._stages[self._shape.chunk_of(work)]
        result = self._backward(stage, work) if work.is_backward else self._forward(stage, work)
        if result is not None:
            self._transfers.send(work, result)

    def _forward(self, stage: Stage, work: Pass) -> Payload | None:
        index = work.microbatch
        is_first, is_last = work.stage == 0, work.stage == self._shape.stages - 1
        x = Payload(self._batch.inputs.pop(index)) if is_first else self._transfers.take(work)
        term = self._batch.terms[index] if is_last and self._batch.terms else None
        if term and self._is_training:
            result = stage.forward_with_loss(x, term)
            self._saved[work.stage, index] = result.saved
            self._loss_gradients[index] = result.gradient
            self._results.append((private_copy(result.value), term.weight))
            return None
        y, saved = stage.forward(x, self._is_training)
        if self._is_training:
            self._saved[work.stage, index] = saved
        elif term:
            self._results.append((private_copy(evaluate(y.value, term)), term.weight))
        elif is_last:
            self._results.append(private_copy(y.value))
        return y

    def _backward(self, stage: Stage, work: Pass) -> Payload:
        if work.stage == self._shape.stages - 1:
            gradient = self._loss_gradients.pop(work.microbatch)
        else:
            gradient = self._transfers.take(work).value
        return Payload(stage.backward(self._saved.pop((work.stage, work.microbatch)), gradient))
