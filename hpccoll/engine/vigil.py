"""The clock of one wait."""

import math
import time

from hpccoll.engine.operation import Operation

FIRST_QUESTION_SECONDS = 0.2
LONGEST_PAUSE_SECONDS = 2.0  # between questions, which start often and back off
LOOK_EVERY_SECONDS = 0.04
LONGEST_GAP_SECONDS = 1.0


class Vigil:
    """How long an operation has been waited for since it last got further."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.is_waited_for = False
        self._last_look = time.monotonic()
        self._restart()

    def _restart(self) -> None:
        self.waited = 0.0
        self.has_warned = False
        self.roll_call_at: float | None = None
        self.first_look = math.inf  # what was heard before may be about an earlier wait
        self._next_question = FIRST_QUESTION_SECONDS
        self._progress = self.operation.progress()

    def is_due(self, is_waited_for: bool) -> bool:
        """Add up the time, and return whether the watch should take a look."""
        now = time.monotonic()
        if now - self._last_look < LOOK_EVERY_SECONDS:
            return False
        if self.operation.progress() != self._progress:
            self._restart()
        elif is_waited_for:
            # A long gap is time that the program spent computing, not waiting.
            self.waited += min(now - self._last_look, LONGEST_GAP_SECONDS)
        self.is_waited_for = is_waited_for
        self._last_look = now
        return True

    def is_time_to_ask(self) -> bool:
        if self.waited < self._next_question:
            return False
        self._next_question = self.waited + min(self.waited, LONGEST_PAUSE_SECONDS)
        return True
