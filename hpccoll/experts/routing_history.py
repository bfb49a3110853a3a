"""Lets a router's backward pass, which routes again, notice that it would route other values."""

import weakref
from typing import Any

from hpccoll.arrays.snapshots import have_same_values

TOLERANCE = 1e-4  # of the largest logit; a BLAS need not round twice alike


class History:
    def __init__(self) -> None:
        self._parameters: Any = None  # as the latest `route` saw them
        self._logits: dict[int, Any] = {}  # by the id of tokens that are still alive

    def record(self, tokens: Any, parameters: Any, logits: Any) -> None:
        self._parameters = parameters
        if id(tokens) not in self._logits:
            weakref.finalize(tokens, self._logits.pop, id(tokens), None).atexit = False
        self._logits[id(tokens)] = logits

    def check_unchanged(self, tokens: Any, parameters: Any, logits: Any) -> None:
        if self._parameters is not None and not have_same_values(self._parameters, parameters):
            raise ValueError("the router's parameters have changed since route; run backward first")
        earlier = self._logits.get(id(tokens))
        if earlier is not None and _differ(earlier, logits):
            raise ValueError(
                "tokens, or the router's parameters, have changed since these tokens were routed; "
                "run backward first"
            )


def _differ(earlier: Any, logits: Any) -> bool:
    if earlier.shape != logits.shape:
        return True
    return len(logits) > 0 and bool(abs(earlier - logits).max() > TOLERANCE * abs(earlier).max())


# Not an attribute, so that a router's copies and pickles start without one.
_by_router: weakref.WeakKeyDictionary[object, History] = weakref.WeakKeyDictionary()


def of(router: object) -> History:
    return _by_router.setdefault(router, History())
