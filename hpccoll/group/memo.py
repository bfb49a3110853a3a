"""The bound on everything that a group remembers."""

from typing import TypeVar

MOST_ENTRIES = 256

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(dict[Key, Value]):
    """A dict that starts afresh when it is full. Reading it costs what reading a dict does."""

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= MOST_ENTRIES:
            self.clear()
        super().__setitem__(key, value)
