"""Compares two ranks' calls, and words the disagreement."""

from collections.abc import Sequence

from hpccoll.engine.signature import CallRecord
from hpccoll.errors import MismatchError

CALLS_SHOWN = 4


def find_mismatch(
    rank: int, ours: Sequence[CallRecord], peer: int, theirs: Sequence[CallRecord]
) -> MismatchError | None:
    """Return an error for the first call that both ranks remember and that differs, if any."""
    ours_by_number = {call.number: call for call in ours}
    has_agreed = False  # about the call before
    for their_call in theirs:
        our_call = ours_by_number.get(their_call.number)
        if our_call is None or our_call.digest == their_call.digest:
            has_agreed = our_call is not None
            continue
        looks_same = (our_call.signature, our_call.nbytes) == (
            their_call.signature,
            their_call.nbytes,
        )
        if looks_same and not (has_agreed or our_call.number == 1):
            earlier = [call for call in ours if call.number < our_call.number][-CALLS_SHOWN:]
            heading = f"ranks {rank} and {peer} disagree about a call before call {our_call.number}"
            return _error(heading, [(rank, call) for call in earlier])
        heading = f"ranks disagree about call {our_call.number}"
        if looks_same:
            heading += ", in its counts, shape, dtype or op's function"
        return _error(heading, sorted([(rank, our_call), (peer, their_call)]))
    return None


def unexpected_message(
    rank: int, ours: Sequence[CallRecord], peer: int, theirs: CallRecord, expected_bytes: int
) -> MismatchError:
    """Return the error for a message whose fingerprint is not that of the call under way."""
    if error := find_mismatch(rank, ours, peer, [theirs]):
        error._peer_to_ask = peer if theirs.is_abridged else None
        return error
    if theirs.digest == ours[-1].digest:
        return MismatchError(
            f"ranks disagree about the counts of call {theirs.number}, {theirs}: rank {peer} sends "
            f"{theirs.nbytes} bytes to rank {rank}, which expects {expected_bytes}"
        )
    calls = [(rank, call) for call in ours[-CALLS_SHOWN:]]
    return _error(f"ranks {rank} and {peer} are out of step", [*calls, (peer, theirs)])


def _error(heading: str, calls: Sequence[tuple[int, CallRecord]]) -> MismatchError:
    lines = [f"  rank {rank}, call {call.number}: {call}" for rank, call in calls]
    return MismatchError("\n".join([f"{heading}:", *lines]))
