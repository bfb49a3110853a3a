"""What stands in for numbers during a dry run: reduction trees."""

from dataclasses import dataclass

from hpccoll.schedules.rules import ScheduleError


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """One rank's contribution, or the result of combining `operands` from left to right."""

    contributors: int  # a set of ranks, one bit each
    operands: tuple["Value", ...] = ()
    in_rank_order: bool = True

    def __str__(self) -> str:
        if not self.operands:
            return f"x{self.contributors.bit_length() - 1}"
        return f"({' + '.join(map(str, self.operands))})"


class Forest:
    """Makes each reduction tree once, so that comparing two is comparing their identities."""

    def __init__(self) -> None:
        self._trees: dict[tuple[Value, ...], Value] = {}

    def combine(self, operands: tuple[Value, ...]) -> Value:
        if len(operands) == 1:
            return operands[0]
        if operands not in self._trees:
            contributors = 0
            in_rank_order = True
            for operand in operands:
                if repeated := contributors & operand.contributors:
                    raise ScheduleError(f"ranks {members(repeated)} are counted twice")
                lowest_bit = operand.contributors & -operand.contributors
                in_rank_order &= operand.in_rank_order and contributors < lowest_bit
                contributors |= operand.contributors
            self._trees[operands] = Value(contributors, operands, in_rank_order)
        return self._trees[operands]


def members(rank_set: int) -> list[int]:
    return [rank for rank in range(rank_set.bit_length()) if rank_set >> rank & 1]
