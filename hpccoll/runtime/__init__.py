"""Runs programs: the compiled loop, the queues, and progress."""
