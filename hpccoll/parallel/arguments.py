"""Arguments that hold several arrays."""

from collections.abc import Iterable, Mapping
from typing import Any


def keyed(arrays: Any, name: str) -> dict[Any, Any]:
    """Return a sequence's entries by index, or a mapping's in an order that all ranks share."""
    if isinstance(arrays, Mapping):
        return {key: arrays[key] for key in sorted(arrays, key=repr)}
    if not isinstance(arrays, Iterable) or hasattr(arrays, "shape"):
        raise TypeError(
            f"{name} must be a sequence or dict of arrays, such as model.parameters(), "
            f"not {type(arrays).__name__}"
        )
    return dict(enumerate(arrays))
