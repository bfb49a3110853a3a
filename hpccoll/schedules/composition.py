"""Makes one algorithm a part of another, by renumbering its ranks and chunks."""

from collections.abc import Iterable, Iterator, Sequence

from hpccoll.schedules.steps import Receive, Reduce, Round, Step, take_over


def renumber(
    rounds: Iterable[Round], ranks: Sequence[int], chunks: range, chunk_count: int
) -> Iterator[Round]:
    """Let `ranks[i]` play rank i, and spread the rounds' `chunk_count` chunks over `chunks`."""

    def renumbered(step: Step) -> Step:
        covered = spread(step.chunks, chunk_count, over=chunks)
        if isinstance(step, Reduce):
            return Reduce(tuple(ranks[rank] for rank in step.ranks), covered)
        return type(step)(ranks[step.peer], covered)

    for steps in rounds:
        yield [renumbered(step) for step in steps]


def spread(parts: range, part_count: int, over: range) -> range:
    """What `parts` covers when `over` is cut in `part_count` parts, as evenly as possible."""
    return over[parts.start * len(over) // part_count : parts.stop * len(over) // part_count]


def unfinished(rounds: Iterable[Round]) -> Iterator[Round]:
    """The same rounds, for when what they call a result has yet to be rounded."""
    for steps in rounds:
        yield [take_over(*step) if isinstance(step, Receive) else step for step in steps]
