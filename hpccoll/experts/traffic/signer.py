"""Signs each exchange with its pass, since those of two passes can look alike."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from hpccoll.errors import MismatchError
from hpccoll.group import lockstep

if TYPE_CHECKING:
    from hpccoll import ProcessGroup
    from hpccoll.experts.traffic.movement import Result, Steps


class Pass(enum.IntEnum):
    DISPATCH = enum.auto()
    COMBINE = enum.auto()
    COMBINE_BACKWARD = enum.auto()
    COMBINE_BACKWARD_ALONE = enum.auto()
    DISPATCH_BACKWARD = enum.auto()


BACKWARD_PASSES = {
    Pass.COMBINE_BACKWARD: "combine",
    Pass.COMBINE_BACKWARD_ALONE: "combine, with none of dispatch to follow",
    Pass.DISPATCH_BACKWARD: "dispatch",
}

_layer_numbers: weakref.WeakKeyDictionary[ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


class Signer:
    """One layer's. Ranks make a group's layers in the same order, and so number them alike."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._layer = next(_layer_numbers.setdefault(group, itertools.count(1)))

    def signed(self, steps: Steps[Result], kind: Pass, route_number: int = 0) -> Steps[Result]:
        lockstep.sign(self._group, self._layer, kind, route_number)
        try:
            return (yield from steps)
        except MismatchError as error:
            if kind in BACKWARD_PASSES:
                error.add_note(
                    f"This rank was in the backward pass of {BACKWARD_PASSES[kind]}, for call "
                    f"{route_number} of the group's expert manager {self._layer}. All ranks must "
                    "run the same backward passes, in the same order."
                )
            raise
