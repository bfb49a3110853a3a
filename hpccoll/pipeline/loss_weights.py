"""How much each microbatch's loss counts in that of the whole batch."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from hpccoll.arrays.libraries import is_tensor

DEFAULT_IGNORE_INDEX = -100  # torch's


def weights_of(loss: Any, targets: Any, parts: Sequence[range]) -> list[float]:
    """`parts` has each microbatch's rows. Any loss but torch's own counts as a mean over rows."""
    function, settings = _torch_loss(loss)
    if settings.get("reduction") == "sum":
        return [1.0] * len(parts)
    divisors = [float(len(rows)) for rows in parts]
    if _is_mean_over_labels(function, targets):
        counted = [_counted_labels(targets[rows.start : rows.stop], settings) for rows in parts]
        divisors = counted if any(counted) else divisors  # with none, the loss is NaN anyway
    total = sum(divisors)
    return [divisor / total for divisor in divisors]


def _torch_loss(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function of `torch.nn.functional` behind `loss`, if known, and its settings."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None, {}
    nn, functional = torch.nn, torch.nn.functional
    forward = getattr(type(loss), "forward", None)
    if getattr(forward, "__module__", None) == nn.modules.loss.__name__:
        functions = {
            nn.CrossEntropyLoss.forward: functional.cross_entropy,
            nn.NLLLoss.forward: functional.nll_loss,
        }
        names = ("reduction", "weight", "ignore_index")
        settings = {name: getattr(loss, name) for name in names if hasattr(loss, name)}
        return functions.get(forward), settings
    if isinstance(loss, functools.partial):
        return (loss.func, loss.keywords) if loss.func in vars(functional).values() else (None, {})
    return loss, {}


def _is_mean_over_labels(function: Any, targets: Any) -> bool:
    if not is_tensor(targets) or targets.is_floating_point():
        return False
    functional = sys.modules["torch"].nn.functional
    return function is functional.cross_entropy or function is functional.nll_loss


def _counted_labels(labels: Any, settings: dict[str, Any]) -> float:
    """Return what torch divides their summed losses by."""
    kept = labels[labels != settings.get("ignore_index", DEFAULT_IGNORE_INDEX)]
    class_weights = settings.get("weight")
    return float(len(kept) if class_weights is None else class_weights[kept.long()].double().sum())
