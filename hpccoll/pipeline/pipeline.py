"""`Pipeline`: checks a call, and hands it to the executor."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Self

from hpccoll.errors import GroupBrokenError
from hpccoll.native import signals
from hpccoll.pipeline import planning
from hpccoll.pipeline.agreement import Refusal, agree_on_rows, agree_on_settings
from hpccoll.pipeline.executor import Batch, Execution
from hpccoll.pipeline.megatron import pipeline_group
from hpccoll.pipeline.orders import Shape, even_parts
from hpccoll.pipeline.schedule import Schedule
from hpccoll.pipeline.stages import Loss, adapt, cut_from_graph
from hpccoll.pipeline.values import count_rows, join_rows

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup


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
        agree_on_settings(parent, settings, refusal)

        own_group = parent.split(0)  # so that no message of the caller's can meet one of ours
        assert own_group is not None
        self._group = own_group
        self._is_first = parent.rank == 0
        self._is_last = parent.rank == parent.size - 1
        self._microbatches = int(microbatches)
        self._schedule_name = schedule
        self._loss = loss
        self._execution: Execution | None = None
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
        return planning.build(self._schedule_name, shape, has_backward)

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
        rows = agree_on_rows(self._group, call, input_rows, target_rows, refusal)
        return Batch(inputs, targets, even_parts(rows, self._microbatches))

    def _check_trainable(self) -> None:
        if self._is_last and self._loss is None:
            raise ValueError("step needs a loss, but the last rank's Pipeline was given none")
        if not all(stage.has_backward for stage in self._stages):
            raise TypeError("step needs backward(saved, grad_y), which a stage lacks")

    def _run(self, batch: Batch, has_backward: bool) -> list[Any]:
        schedule = self._plan(len(batch.parts), has_backward)
        self._execution = Execution(self._group, schedule, self._stages, batch, self._loss)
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
    if not isinstance(schedule, str) or schedule not in planning.ORDERS:
        raise ValueError(f"schedule must be one of {', '.join(planning.ORDERS)}, not {schedule!r}")
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function of (y, target), not {loss!r}")
