"""Lets all ranks raise together, so that one rank's bad argument leaves no other waiting."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from hpccoll.errors import MismatchError

if TYPE_CHECKING:
    from hpccoll.group.process_group import ProcessGroup

Refusal = TypeError | ValueError
CALLS = ("forward", "step")


def agree_on_settings(group: ProcessGroup, settings: str, refusal: Refusal | None) -> None:
    reports = group.all_gather_object((settings, refusal))
    if any(refused for _, refused in reports):
        _raise_refusal(refusal, [refused for _, refused in reports])
    _require_same("the pipeline", [text for text, _ in reports])


def agree_on_rows(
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
