"""Runs schedules: placement, the compiled host loop and its links, and the watch on slow waits."""
