"""How the microbatches' losses add up to the loss of the whole batch."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from hpccoll.arrays.libraries import dtype_name, is_tensor, new_zeros
from hpccoll.pipeline.values import has_rows, is_array, members, replaced

Loss = Callable[[Any, Any], Any]
LossWeight = Callable[[Any], Any]

DEFAULT_IGNORE_INDEX = -100  # torch's
SETTINGS = ("reduction", "weight", "ignore_index", "label_smoothing")  # of torch's loss modules
ADVICE = (
    "Give Pipeline a loss_weight(targets) that returns what the loss divides by, such as the "
    "number of labels that count, or 1 for a sum"
)


class Term(NamedTuple):
    """A microbatch adds `weight * loss(y, target)` to the batch's loss."""

    loss: Loss
    target: Any
    weight: float


def loss_terms(
    loss: Loss,
    loss_weight: LossWeight | None,
    targets: Any,
    split_targets: Sequence[Any],
    parts: Sequence[range],
) -> list[Term]:
    """Return a term for each microbatch, whose rows are in `parts`."""
    function, settings = _torch_loss(loss)
    loss_of_nothing: Loss | None = None
    if loss_weight is not None:
        divisor = functools.partial(_given_divisor, loss_weight)
    elif settings.get("reduction") == "sum":
        return [Term(loss, target, 1.0) for target in split_targets]
    elif _is_mean_over_labels(function, targets):
        divisor = functools.partial(_counted_labels, settings)
        # With label smoothing, even labels of weight 0 add something.
        loss_of_nothing = functools.partial(function, **settings | {"reduction": "sum"})
    else:
        _refuse_unless_mean_over_rows(loss, split_targets)
        return _mean_over_rows(loss, split_targets, parts)

    total = divisor(targets)
    if total == 0:  # so the result is whatever the loss makes of that
        return _mean_over_rows(loss, split_targets, parts)
    terms = []
    for target in split_targets:
        if own := divisor(target):
            terms.append(Term(loss, target, own / total))
        else:  # the loss would divide by zero
            terms.append(Term(loss_of_nothing or _zero_loss, target, 1 / total))
    return terms


def _mean_over_rows(loss: Loss, targets: Sequence[Any], parts: Sequence[range]) -> list[Term]:
    pairs = zip(targets, parts, strict=True)
    return [Term(loss, target, len(part) / parts[-1].stop) for target, part in pairs]


def _given_divisor(loss_weight: LossWeight, targets: Any) -> float:
    result = loss_weight(targets)
    if has_rows(result) or not hasattr(result, "__float__"):
        raise TypeError(f"loss_weight must return one number, not {result!r}")
    divisor = float(result.detach() if is_tensor(result) else result)
    if not 0 <= divisor < math.inf:
        raise ValueError(f"loss_weight must be finite and not negative, but returned {divisor}")
    return divisor


def _zero_loss(y: Any, target: Any) -> tuple[float, Any]:
    """The backward pass still runs, since a stage may have collectives in it."""
    gradients = {
        path: new_zeros(member, member.shape) if _can_have_gradient(member) else None
        for path, member in members(y).items()
    }
    return 0.0, replaced(y, gradients)


def _can_have_gradient(member: Any) -> bool:
    return is_array(member) and any(
        kind in dtype_name(member.dtype) for kind in ("float", "complex")
    )


def _refuse_unless_mean_over_rows(loss: Loss, split_targets: Sequence[Any]) -> None:
    """A loss of the program's own is taken for one, unless its settings or targets deny it."""
    if len(split_targets) == 1:
        return
    own, *inner = _visible_settings(loss)
    if own.get("reduction") == "sum":
        raise ValueError(f"the loss has reduction='sum', but is not torch's own. {ADVICE}")
    # Class weights are told from other weights by what only losses over labels have.
    over_labels = [each for each in (own, *inner) if isinstance(each.get("ignore_index"), int)]
    ignored_labels = {DEFAULT_IGNORE_INDEX, *(each["ignore_index"] for each in over_labels)}
    has_class_weights = any(each.get("weight") is not None for each in over_labels)
    by_microbatch = [members(target) for target in split_targets]
    for path, first in by_microbatch[0].items():
        if not (has_rows(first) and str(first.dtype).removeprefix("torch.").startswith("int")):
            continue
        if has_class_weights:
            raise ValueError(f"the loss has class weights, but is not torch's own. {ADVICE}")
        for label in sorted(ignored_labels):
            _refuse_uneven_padding([each[path] for each in by_microbatch], label)


def _refuse_uneven_padding(labels: Sequence[Any], ignored_label: int) -> None:
    """A mean that skips padding and one over all rows agree only if the padding is even."""
    ignored = [int((part == ignored_label).sum()) for part in labels]
    shares = {Fraction(n, len(part) or 1) for n, part in zip(ignored, labels, strict=True)}
    if len(shares) > 1:
        raise ValueError(
            f"the microbatches have {ignored} targets of {ignored_label}, so their losses cannot "
            f"be weighted by rows. {ADVICE}"
        )


def _visible_settings(loss: Any) -> list[dict[str, Any]]:
    """Return those of `loss`, and then those of any modules inside it."""
    if isinstance(loss, functools.partial):
        return [loss.keywords]
    loss = _uncompiled(loss)
    torch = sys.modules.get("torch")
    is_module = torch is not None and isinstance(loss, torch.nn.Module)
    return [_settings_of(each) for each in (loss.modules() if is_module else [loss])]


def _settings_of(loss: Any) -> dict[str, Any]:
    return {name: getattr(loss, name) for name in SETTINGS if hasattr(loss, name)}


def _uncompiled(loss: Any) -> Any:
    """Return what `torch.compile` was given, if it made `loss`."""
    if inspect.isfunction(loss):
        return inspect.unwrap(loss) if hasattr(loss, "_torchdynamo_orig_callable") else loss
    return getattr(loss, "_orig_mod", loss)


def _torch_loss(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function of `torch.nn.functional` behind `loss`, if known, and its settings."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None, {}
    nn, functional = torch.nn, torch.nn.functional
    loss = _uncompiled(loss)
    forward = getattr(type(loss), "forward", None)
    if getattr(forward, "__module__", None) == nn.modules.loss.__name__:
        functions = {
            nn.CrossEntropyLoss.forward: functional.cross_entropy,
            nn.NLLLoss.forward: functional.nll_loss,
        }
        return functions.get(forward), _settings_of(loss)
    if isinstance(loss, functools.partial):
        function, settings = _uncompiled(loss.func), dict(loss.keywords)
        if function not in vars(functional).values():
            return None, {}
        if (size_average := settings.pop("size_average", None)) is not None:  # its older spelling
            settings["reduction"] = "mean" if size_average else "sum"
        return function, settings
    return loss, {}


def _is_mean_over_labels(function: Any, targets: Any) -> bool:
    if not is_tensor(targets) or targets.is_floating_point():
        return False
    functional = sys.modules["torch"].nn.functional
    return function is functional.cross_entropy or function is functional.nll_loss


def _counted_labels(settings: dict[str, Any], labels: Any) -> float:
    """Return what torch divides their summed losses by."""
    labels = labels.long()
    kept = labels[labels != settings.get("ignore_index", DEFAULT_IGNORE_INDEX)]
    class_weights = settings.get("weight")
    return float(len(kept) if class_weights is None else class_weights[kept].double().sum())
