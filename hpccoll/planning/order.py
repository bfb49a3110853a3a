"""`reproducible=True` is a choice of algorithm, and travels through the library as one."""

from enum import Enum, auto


class Order(Enum):
    REPRODUCIBLE = auto()
    CONFLICTING = auto()  # asked for together with an algorithm, which is refused in due course


def fix_order(algorithm: object) -> Order:
    return Order.REPRODUCIBLE if algorithm is None else Order.CONFLICTING
