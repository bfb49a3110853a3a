"""What an algorithm costs, in closed form. The tests hold its schedules to this."""

from typing import NamedTuple


class Complexity(NamedTuple):
    """The cost of a whole collective. Amounts of data are multiples of the message's size.

    Where ranks hold blocks, the message is all the blocks joined, and they are taken to be equal.
    In an all-to-all it is one rank's input.

    The algorithms' docstrings write p for the number of ranks, k for the arity and n for the
    message's size. Their "steps" are `rounds`, and their "bytes" are `traffic` times n.
    """

    rounds: int
    """Rounds on the critical path."""

    traffic: float
    """The most that any rank sends, or that any rank receives."""

    reduced: float = 0
    """The most that any rank receives into its reductions."""


def others_share(size: int) -> float:
    """The part of a message that is not one rank's own block."""
    return (size - 1) / size


def ceil_log2(size: int) -> int:
    return (size - 1).bit_length()
