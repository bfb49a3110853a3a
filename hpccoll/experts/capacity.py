"""The limit that the router and the manager both apply."""

import math


def capacity_of(factor: float | None, token_count: int, k: int, expert_count: int) -> int:
    """Return how many of a rank's choices one expert may take."""
    choice_count = token_count * k
    if factor is None:
        return choice_count
    return math.ceil(min(factor * token_count * k / expert_count, choice_count))
