"""Tells the system's errors from those that a signal handler raises."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def ignoring_os_errors() -> Iterator[None]:
    """A handler's `TimeoutError` is an `OSError` too, but has no `errno`, and passes through."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
