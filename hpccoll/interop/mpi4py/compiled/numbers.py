"""Numbers in parcels, so that the pickling `allreduce` and `bcast` need not pickle them."""

from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.layout import (
    NOT_A_NUMBER,
    OBJECT_HEADER_BYTES,
    Fold,
    Numbers,
    PythonKind,
)
from hpccoll.native.intrinsics import (
    accessor,
    c_function,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import WORD_BYTES
from hpccoll.runtime.compiled.entry import array_at, list_item, long_as_long
from hpccoll_kernels.float_control import enter_default_mode, restore_mode

FLOAT = PythonKind.FLOAT.value
INT = PythonKind.INT.value
BOOL = PythonKind.BOOL.value
SUM = Fold.SUM.value
MIN = Fold.MIN.value
MAX = Fold.MAX.value
UNKNOWN_OP = -1
LARGEST_WORD = 2**63 - 1

kind_at = accessor(layout.Kind)
parcel_at = accessor(layout.Parcel)
pickle_at = accessor(layout.PickleHeader)
real_at = accessor(layout.Real)
sequence_item = c_function("PySequence_GetItem")


@compiled
def parcel_of(numbers: Numbers, rank: int) -> int:
    return numbers.parcels + rank * numbers.parcel_bytes


@compiled
def has_standard_pickle(numbers: Numbers) -> bool:
    if numbers.kind_count == 0:  # objects are not laid out as expected
        return False
    pickle, standard = pickle_at(numbers.pickle), pickle_at(numbers.standard_pickle)
    return pickle.dumps == standard.dumps and pickle.loads == standard.loads


@compiled
def wrap(numbers: Numbers, number: int, address: int) -> bool:
    """Write `number` into the parcel at `address`, if it is one that can travel so."""
    if not has_standard_pickle(numbers):
        return False
    for index in range(numbers.kind_count):
        kind = kind_at(numbers.kinds, index)
        if kind.type != array_at(number).type:
            continue
        parcel_at(address).kind = index
        if index in (INT, BOOL):
            overflow = two_stack_words()
            store(overflow, 0, 0)
            parcel_at(address).value = long_as_long(number, overflow)
            return load(overflow, 0) == 0
        copy(address + WORD_BYTES, number + OBJECT_HEADER_BYTES, kind.nbytes)
        return True
    return False


@compiled
def unwrap(numbers: Numbers, rank: int) -> int:
    """Return a new object for the number in `rank`'s parcel."""
    return sequence_item(list_item(numbers.values, parcel_at(parcel_of(numbers, rank)).kind), rank)


@compiled
def find_op(numbers: Numbers, op: int) -> int:
    for index in range(numbers.op_count):
        if load(numbers.ops, index) == op:
            return index
    return UNKNOWN_OP


@compiled
def are_all_numbers(numbers: Numbers) -> bool:
    rank = 0
    while rank < numbers.size and parcel_at(parcel_of(numbers, rank)).kind != NOT_A_NUMBER:
        rank += 1
    return rank == numbers.size


@compiled
def can_fold(numbers: Numbers, op: int) -> bool:
    kind = parcel_at(numbers.own).kind
    if kind not in (FLOAT, INT) or op > MAX:
        return False
    safe = LARGEST_WORD // numbers.size
    for rank in range(numbers.size):
        parcel = parcel_at(parcel_of(numbers, rank))
        if parcel.kind != kind or (kind == INT and not -safe <= parcel.value <= safe):
            return False
    return True


@compiled
def combine(op: int, left: float, right: float) -> float:
    """As in mpi4py, the left operand wins a tie, and any comparison with NaN."""
    if op == SUM:
        return left + right
    is_better = right < left if op == MIN else right > left
    return right if is_better else left


@compiled
def fold(numbers: Numbers, op: int) -> None:
    """Reduce the parcels into the first, up mpi4py's binomial tree."""
    mode = enter_default_mode()  # every rank folds, and all must get the same bits
    distance = 1
    while distance < numbers.size:
        for rank in range(0, numbers.size - distance, 2 * distance):
            left = parcel_of(numbers, rank)
            right = parcel_of(numbers, rank + distance)
            if parcel_at(left).kind == FLOAT:
                real_at(left).value = combine(op, real_at(left).value, real_at(right).value)
            else:
                total = combine(op, parcel_at(left).value, parcel_at(right).value)
                parcel_at(left).value = int(total)
        distance *= 2
    restore_mode(mode)
