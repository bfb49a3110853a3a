"""Makes one algorithm a part of another, by renumbering its ranks and chunks."""

from collections.abc import Iterable, Iterator, Sequence

from hpccoll.schedules.steps import Receive, Reduce, Round, Step, take_over


def renumber(
    rounds: Iterable[Round], ranks: Sequence[int], chunks: range, chunk_count: int
) -> Iterator[Round]:
    """Let `ranks[i]` play rank i, and spread the rounds' `chunk_count` chunks over `chunks`."""
    for steps in rounds:
        yield [_played_by(ranks, step, spread(step.chunks, chunk_count, chunks)) for step in steps]


def regroup(
    rounds: Iterable[Round], ranks: Sequence[int], bounds: Sequence[int]
) -> Iterator[Round]:
    """Let `ranks[i]` play rank i, with the chunks from `bounds[i]` to `bounds[i + 1]` as its block.

    Steps that are left with no chunks are dropped, at both ends of their messages.
    """
    for steps in rounds:
        covered = [range(bounds[step.chunks.start], bounds[step.chunks.stop]) for step in steps]
        pairs = zip(steps, covered, strict=True)
        yield [_played_by(ranks, step, chunks) for step, chunks in pairs if chunks]


def _played_by(ranks: Sequence[int], step: Step, chunks: range) -> Step:
    if isinstance(step, Reduce):
        return Reduce(tuple(ranks[rank] for rank in step.ranks), chunks)
    return type(step)(ranks[step.peer], chunks)


def spread(parts: range, part_count: int, over: range) -> range:
    """What `parts` covers when `over` is cut in `part_count` parts, as evenly as possible."""
    return over[parts.start * len(over) // part_count : parts.stop * len(over) // part_count]


def unfinished(rounds: Iterable[Round]) -> Iterator[Round]:
    """The same rounds, for when what they call a result has yet to be rounded."""
    for steps in rounds:
        yield [take_over(*step) if isinstance(step, Receive) else step for step in steps]


def without_copies(rounds: Iterable[Round], rank: int) -> Iterator[Round]:
    """The same rounds of `rank`, for when other steps put its own value where it belongs."""
    for steps in rounds:
        yield [step for step in steps if not (isinstance(step, Reduce) and step.ranks == (rank,))]
