"""The lean entry for mpi4py's pickling `allreduce` and `bcast`, which sends numbers unpickled."""

from hpccoll.engine import takeover_layout
from hpccoll.engine.compiled.common import DONE
from hpccoll.engine.compiled.entry import (
    DECLINED,
    array_at,
    entry_at,
    find_shortcut,
    is_free,
    long_as_address,
    long_as_long,
    new_long,
    root_of,
    run,
    shortcut_at,
)
from hpccoll.engine.compiled.machine import (
    accessor,
    compiled,
    copy,
    load,
    store,
    two_stack_words,
)
from hpccoll.engine.layout import WORD_BYTES
from hpccoll.engine.takeover_layout import (
    NOT_A_NUMBER,
    NUMBER_BYTES,
    OBJECT_HEADER_BYTES,
    PARCEL_BYTES,
    Fold,
    Method,
    NumberArguments,
    Numbers,
    PythonKind,
)

BCAST = Method.Bcast.value
FLOAT = PythonKind.FLOAT.value
INT = PythonKind.INT.value
BOOL = PythonKind.BOOL.value
SUM = Fold.SUM.value
MIN = Fold.MIN.value
MAX = Fold.MAX.value
UNKNOWN_OP = -1
LARGEST_WORD = 2**63 - 1

arguments_at = accessor(NumberArguments)
kind_at = accessor(takeover_layout.Kind)
numbers_at = accessor(Numbers)
parcel_at = accessor(takeover_layout.Parcel)
pickle_at = accessor(takeover_layout.PickleHeader)
real_at = accessor(takeover_layout.Real)


@compiled
def wrap(numbers: Numbers, number: int, address: int) -> int:
    """Write `number`'s value into the parcel at `address`, and return its kind."""
    pickle, standard = pickle_at(numbers.pickle), pickle_at(numbers.standard_pickle)
    if pickle.dumps != standard.dumps or pickle.loads != standard.loads:
        return NOT_A_NUMBER
    for index in range(numbers.kind_count):
        kind = kind_at(numbers.kinds, index)
        if kind.type != array_at(number).type:
            continue
        if index in (INT, BOOL):
            overflow = two_stack_words()
            store(overflow, 0, 0)
            parcel_at(address).value = long_as_long(number, overflow)
            return index if load(overflow, 0) == 0 else NOT_A_NUMBER
        copy(address + WORD_BYTES, number + OBJECT_HEADER_BYTES, kind.nbytes)
        return index
    return NOT_A_NUMBER


@compiled
def find_op(numbers: Numbers, op: int) -> int:
    for index in range(numbers.op_count):
        if load(numbers.ops, index) == op:
            return index
    return UNKNOWN_OP


@compiled
def can_fold(numbers: Numbers, kind: int, op: int) -> bool:
    if op > MAX or kind not in (FLOAT, INT):
        return False
    safe = LARGEST_WORD // numbers.size
    for rank in range(numbers.size):
        parcel = parcel_at(numbers.parcels + rank * NUMBER_BYTES)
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
def fold(numbers: Numbers, kind: int, op: int) -> None:
    """Reduce the parcels into the first, up mpi4py's binomial tree."""
    distance = 1
    while distance < numbers.size:
        for rank in range(0, numbers.size - distance, 2 * distance):
            left = numbers.parcels + rank * NUMBER_BYTES
            right = left + distance * NUMBER_BYTES
            if kind == FLOAT:
                real_at(left).value = combine(op, real_at(left).value, real_at(right).value)
            else:
                total = combine(op, parcel_at(left).value, parcel_at(right).value)
                parcel_at(left).value = int(total)
        distance *= 2


@compiled
def try_exchange(numbers: Numbers, given: NumberArguments) -> int:
    entry = entry_at(numbers.entry)
    if not is_free(entry):
        return DECLINED
    is_bcast = long_as_address(given.method) == BCAST
    nbytes = PARCEL_BYTES if is_bcast else NUMBER_BYTES
    root = root_of(entry, given.root)
    found = find_shortcut(entry, given.method, entry.none, root, entry.none, entry.none, nbytes)
    if found == 0:
        return DECLINED
    source = numbers.parcels if is_bcast else numbers.own
    op = UNKNOWN_OP if is_bcast else find_op(numbers, given.op)
    kind = NOT_A_NUMBER
    if root == numbers.rank or op != UNKNOWN_OP:
        kind = wrap(numbers, given.number, source)
    if root == numbers.rank and kind == NOT_A_NUMBER:
        return DECLINED
    parcel_at(source).kind = kind

    shortcut = shortcut_at(found)
    units = nbytes * shortcut.units_per_element
    status = run(entry, shortcut.program, source, numbers.parcels, units)
    if status != DONE:
        return status
    if is_bcast:
        kind = parcel_at(source).kind
        return DONE if kind == NOT_A_NUMBER else ~kind
    if not can_fold(numbers, kind, op):
        return DONE
    fold(numbers, kind, op)
    return ~kind


def exchange(bound_to: int, arguments: int, _count: int) -> int:
    """exchange(method, number, op, root) broadcasts or all-gathers parcels.

    It returns `~kind`, which is negative, if the first parcel holds the result, or else a `Status`.
    """
    return new_long(try_exchange(numbers_at(long_as_address(bound_to)), arguments_at(arguments)))
