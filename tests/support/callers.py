"""Runs the callers of a barrier as threads."""

import threading

DEADLINE_SECONDS = 120


def in_threads(count, function):
    """Return what `function(index)` returned, or raised, on each of `count` threads."""
    outcomes = [None] * count

    def run(index):
        try:
            outcomes[index] = function(index)
        except Exception as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=[i], daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE_SECONDS)
        assert not thread.is_alive()
    return outcomes
