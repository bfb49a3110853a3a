"""What the watchdogs and the process's exit know of each other. It does not import NumPy."""

import math
from collections.abc import Callable

# The exit sets these.
is_winding_down = False
longest_wait = math.inf  # seconds, whatever a group's timeout
chores: list[Callable[[], None]] = []  # for a long wait to do, since peers may depend on them

# The watchdogs set these. Where hpccoll is only a library, the timeouts are all that it knows.
longest_timeout = 0.0
exit_watched_at = -math.inf  # by a group, which can name all the ranks that are absent
