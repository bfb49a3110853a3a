"""Carries out one rank's actions, whatever the schedule."""

from __future__ import annotations

import contextlib
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from hpccoll.pipeline.loss_weights import weights_of
from hpccoll.pipeline.orders import Pass
from hpccoll.pipeline.schedule import Schedule, Verb
from hpccoll.pipeline.stages import Loss, Stage
from hpccoll.pipeline.transfers import Transfers
from hpccoll.pipeline.values import Parcel, private_copy, take_rows

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    parts: list[range]  # each microbatch's rows


class Execution:
    """One call of `forward` or `step`."""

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
            Verb.POST: self._transfers.post,
            Verb.RUN: self._run_pass,
            Verb.SETTLE: self._transfers.settle,
        }
        torch = sys.modules.get("torch")
        with torch.set_grad_enabled(self._is_training) if torch else contextlib.nullcontext():
            for verb, work in self._actions:
                try:
                    handlers[verb](work)
                except Exception as error:
                    error.add_note(f"The pipeline was at {work}.")
                    raise
        return self._results

    @cached_property
    def _loss_weights(self) -> list[float]:
        return weights_of(self._loss, self._batch.targets, self._batch.parts)

    def _run_pass(self, work: Pass) -> None:
        self.microbatch = work.microbatch
        stage = self._stages[self._shape.chunk_of(work)]
        result = self._backward(stage, work) if work.is_backward else self._forward(stage, work)
        if result is not None:
            self._transfers.send(work, result)

    def _forward(self, stage: Stage, work: Pass) -> Parcel | None:
        rows = self._batch.parts[work.microbatch]
        is_first, is_last = work.stage == 0, work.stage == self._shape.stages - 1
        x = Parcel(take_rows(self._batch.inputs, rows)) if is_first else self._transfers.take(work)
        if is_last and self._is_training:
            assert self._loss is not None
            target = take_rows(self._batch.targets, rows)
            weight = self._loss_weights[work.microbatch]
            score = stage.score(x, self._loss if weight else _no_loss, target, weight)
            self._saved[work.stage, work.microbatch] = score.saved
            self._loss_gradients[work.microbatch] = score.gradient
            self._results.append((private_copy(score.value), weight))
            return None
        y, saved = stage.forward(x, self._is_training)
        if self._is_training:
            self._saved[work.stage, work.microbatch] = saved
        if is_last:
            self._results.append(private_copy(y.value))
        return y

    def _backward(self, stage: Stage, work: Pass) -> Parcel:
        if work.stage == self._shape.stages - 1:
            gradient = self._loss_gradients.pop(work.microbatch)
        else:
            gradient = self._transfers.take(work).value
        return Parcel(stage.backward(self._saved.pop((work.stage, work.microbatch)), gradient))


def _no_loss(y: Any, target: Any) -> Any:
    """Stands in where no label counts: torch's mean would be NaN, and so might its gradient."""
    return y[:0].sum()
