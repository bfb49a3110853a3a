"""What ranks must agree on about a call: packed in one word, compared, and put back into words."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpccoll.arrays.dtypes import LOCATING_OPS, OPS, REDUCIBLE, DType, named
from hpccoll.errors import MismatchError
from hpccoll.native.post_layout import NUMBER, few_bits
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.registry import ALGORITHMS
from hpccoll_kernels.user_op import UserOp

REFUSED = "a call that was refused for a bad argument"
_WITH_ARRAYS = (*COLLECTIVES, "all_reduce_many")
_WITHOUT_ARRAYS = ("barrier", "split", "empty", "plan", "close")
_WITH_OBJECTS = ("broadcast_object", "gather_object", "all_gather_object")
# Some calls open with an exchange of lengths, which is numbered as a call of its own.
# A reduction needs none, since all ranks' inputs have one shape.
_OPENINGS = tuple(
    f"{name} (counts)" for name, each in COLLECTIVES.items() if each.has_counts and not each.has_op
)
GPU_SET_UP = "the first call on the GPU"
_EXACT = ("exact_sum", "exact_dot")
CALLS = (
    *_WITH_ARRAYS,
    *_WITHOUT_ARRAYS,
    *_WITH_OBJECTS,
    *_OPENINGS,
    REFUSED,
    *_EXACT,
    "halo",
    GPU_SET_UP,
)
_USER_OP = "reduction(f)"
_OPS = (None, *OPS, _USER_OP, *LOCATING_OPS)
_ALGORITHMS = (
    None,
    *sorted({algorithm.name for algorithm in ALGORITHMS}),
    "reproducible",
    "two_level",
)

# From the lowest bits up. The root comes last, and has the 24 bits that remain.
_FIELD_BITS = {"counts": 8, "call": 5, "op": 4, "algorithm": 5, "on_device": 1, "dtype": 16}
_NUMBER_CODE = (1 << _FIELD_BITS["dtype"]) - 1
_OTHER_DTYPE_CODES = _NUMBER_CODE - len(REDUCIBLE.names)
_TYPES_DIGEST_BYTES = 7  # so that it fits a signed word
_LONGEST_DTYPE_NAME = 400  # characters

_other_dtypes: dict[int, set[str]] = {}  # the names of those that this process has used, by code

CALLS_SHOWN = 4


class CallRecord(NamedTuple):
    """A `Fingerprint`, copied out of the engine."""

    number: int
    nbytes: int
    signature: int
    digest: int
    dtype_name: str = ""  # of one that cannot be reduced. Only the rank that made the call has it

    def __str__(self) -> str:
        return _describe(self.signature, self.nbytes, self.dtype_name)

    @property
    def is_abridged(self) -> bool:
        """Whether the signature has only some bits of the call's op or dtype."""
        codes = _decode(self.signature)
        return (
            len(REDUCIBLE.names) <= codes["dtype"] < _NUMBER_CODE or _OPS[codes["op"]] == _USER_OP
        )

    def as_own(self) -> "CallRecord":
        """Add what this process knows of a call that it has made."""
        if not _other_dtypes:
            return self
        names = _other_dtypes.get(_decode(self.signature)["dtype"], ())
        return self._replace(dtype_name=" or ".join(sorted(names)))


def encode(
    call: str,
    op: str | None = None,
    dtype: DType | None = None,
    root: int | None = None,
    algorithm: str | None = None,
    on_device: bool = False,
) -> int:
    codes: dict[str, int] = {
        "counts": few_bits(types_digest(op, None)) if isinstance(op, UserOp) else 0,
        "call": CALLS.index(call),
        "op": _OPS.index(_USER_OP if isinstance(op, UserOp) else op),
        "algorithm": _ALGORITHMS.index(algorithm),
        "on_device": int(on_device),
        "dtype": 0 if dtype is None else _dtype_code(dtype),
    }
    signature = 0 if root is None else root + 1
    for field, bits in reversed(_FIELD_BITS.items()):
        signature = signature << bits | codes[field]
    return signature


def types_digest(op: str | None, dtype: DType | None) -> int:
    """Hash a user's op, or a dtype that cannot be reduced, for the call's fingerprint.

    The signature has too few bits of either to be relied on. For all other calls this is 0.
    """
    if isinstance(op, UserOp):
        digest = op.snapshot.digest
    elif dtype is None or dtype in REDUCIBLE:
        return 0
    else:
        digest = hashlib.sha256(repr(_structure_of(dtype)).encode()).digest()
    return int.from_bytes(digest[:_TYPES_DIGEST_BYTES])


def with_counts(signature: int, detail: int) -> int:
    """Add a few bits of a call's `detail`, so that a mismatch in it shows in the message."""
    return signature ^ few_bits(detail)


def legend() -> dict[str, Any]:
    """Return what a stored trace needs to decode signatures, once these codes have changed."""
    return {
        "bits": list(_FIELD_BITS.items()),
        "names": {"call": CALLS, "op": _OPS, "algorithm": _ALGORITHMS, "dtype": REDUCIBLE.names},
        "with_arrays": _WITH_ARRAYS,
    }


def _dtype_code(dtype: DType) -> int:
    if dtype in REDUCIBLE:
        return REDUCIBLE.names.index(dtype.name)
    if dtype == NUMBER:
        return _NUMBER_CODE
    code = len(REDUCIBLE.names) + types_digest(None, dtype) % _OTHER_DTYPE_CODES
    name = str(dtype)
    is_long = len(name) > _LONGEST_DTYPE_NAME
    name = f"{name[:_LONGEST_DTYPE_NAME]}... #{code:x}" if is_long else name
    _other_dtypes.setdefault(code, set()).add(name)
    return code


def _structure_of(dtype: DType) -> object:
    """Return all that NumPy compares, but for the byte order: elements travel in the native one."""
    if dtype.fields is not None and dtype.names is not None:
        fields = [
            (str(name), _structure_of(dtype[name]), dtype.fields[name][1:])  # offset and title
            for name in dtype.names
        ]
        return dtype.itemsize, fields
    return (_structure_of(dtype.base), dtype.shape) if dtype.shape else dtype.name


def _decode(signature: int) -> dict[str, int]:
    codes = {}
    for field, bits in _FIELD_BITS.items():
        signature, codes[field] = divmod(signature, 2**bits)
    return codes | {"root_plus_one": signature}


def _describe(signature: int, nbytes: int, dtype_name: str) -> str:
    codes = _decode(signature)
    call: str = CALLS[codes["call"]]
    if call == REFUSED:
        return call
    if call in _EXACT:  # how their tallies travel is nothing that the caller chose
        return f"{call}()"
    details = []
    if call in _WITH_ARRAYS:
        details.append(_describe_array(call, codes["dtype"], nbytes, dtype_name))
    if codes["counts"]:
        is_user_op = _OPS[codes["op"]] == _USER_OP
        subject = "function, counts and shape" if is_user_op else "counts and shape"
        details.append(f"{subject} #{codes['counts']:02x}")
    if codes["on_device"]:
        details.append("on the GPU")
    if op := _OPS[codes["op"]]:
        details.append(f"op={op}")
    if root_plus_one := codes["root_plus_one"]:
        details.append(f"root={root_plus_one - 1}")
    if call in _WITH_ARRAYS:
        details.append(f"algorithm={_ALGORITHMS[codes['algorithm']]}")
    return f"{call}({', '.join(details)})"


def _describe_array(call: str, code: int, nbytes: int, dtype_name: str) -> str:
    if code == _NUMBER_CODE:
        return "a number"
    if code >= len(REDUCIBLE.names):
        length, dtype_name = f"{nbytes} bytes of", dtype_name or f"dtype #{code:x}"
    else:
        dtype_name = REDUCIBLE.names[code]
        length = f"{nbytes // named(dtype_name).itemsize} x"
    lengths_may_differ = call in COLLECTIVES and COLLECTIVES[call].is_personalized
    return dtype_name if lengths_may_differ else f"{length} {dtype_name}"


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
