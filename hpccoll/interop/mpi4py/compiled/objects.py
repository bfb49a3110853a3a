"""The compiled entry for mpi4py's pickling `allreduce` and `bcast`.

Each begins by exchanging payloads, which hold numbers and short pickles whole. Other objects are
pickled, unpickled and combined just as often as in mpi4py, in its order and on the same ranks.
See `native/references.py` for who owns an object.
"""

from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.compiled.buffers import NO_THREAD, apply_shielded
from hpccoll.interop.mpi4py.layout import (
    NOT_A_NUMBER,
    OBJECT_HEADER_BYTES,
    PAYLOAD_BYTES,
    PAYLOAD_HEADER_BYTES,
    UNANNOUNCED,
    Fold,
    Numbers,
    ObjectArguments,
    Objects,
    PythonKind,
    Turns,
    is_leaf,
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
from hpccoll.native.layout import WORD_BYTES, State
from hpccoll.native.post_layout import C_INT_MASK, NO_ROOT
from hpccoll.native.references import (
    RAISED,
    apply,
    apply_to_pair,
    drop,
    has_succeeded,
    hold,
    keep_if,
    new_list,
    pair,
    set_list_item,
    single,
)
from hpccoll.native.spans import DONE, engine_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    acquire_gil,
    array_at,
    cached_program_at,
    entry_at,
    find_cached_program,
    is_free,
    keep_if_unfinished,
    list_item,
    long_as_address,
    long_as_long,
    new_long,
    release_gil,
    root_of,
    run,
)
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
payload_at = accessor(layout.Payload)
pickle_at = accessor(layout.PickleHeader)
real_at = accessor(layout.Real)
sequence_item = c_function("PySequence_GetItem")


@compiled
def payload_of(numbers: Numbers, rank: int) -> int:
    return numbers.payloads + rank * numbers.payload_bytes


@compiled
def has_standard_pickle(numbers: Numbers) -> bool:
    if numbers.kind_count == 0:  # objects are not laid out as expected
        return False
    pickle, standard = pickle_at(numbers.pickle), pickle_at(numbers.standard_pickle)
    return pickle.dumps == standard.dumps and pickle.loads == standard.loads


@compiled
def wrap(numbers: Numbers, number: int, address: int) -> bool:
    """Write `number` into the payload at `address`, if it is one that can travel so."""
    if not has_standard_pickle(numbers):
        return False
    for index in range(numbers.kind_count):
        kind = kind_at(numbers.kinds, index)
        if kind.type != array_at(number).type:
            continue
        payload_at(address).kind = index
        if index in (INT, BOOL):
            overflow = two_stack_words()
            store(overflow, 0, 0)
            payload_at(address).value = long_as_long(number, overflow)
            return load(overflow, 0) == 0
        copy(address + WORD_BYTES, number + OBJECT_HEADER_BYTES, kind.nbytes)
        return True
    return False


@compiled
def unwrap(numbers: Numbers, rank: int) -> int:
    """Return a new object for the number in `rank`'s payload."""
    return sequence_item(
        list_item(numbers.values, payload_at(payload_of(numbers, rank)).kind), rank
    )


@compiled
def find_op(numbers: Numbers, op: int) -> int:
    for index in range(numbers.op_count):
        if load(numbers.ops, index) == op:
            return index
    return UNKNOWN_OP


@compiled
def are_all_numbers(numbers: Numbers) -> bool:
    rank = 0
    while rank < numbers.size and payload_at(payload_of(numbers, rank)).kind != NOT_A_NUMBER:
        rank += 1
    return rank == numbers.size


@compiled
def can_fold(numbers: Numbers, op: int) -> bool:
    kind = payload_at(numbers.own).kind
    if kind not in (FLOAT, INT) or op > MAX:
        return False
    safe = LARGEST_WORD // numbers.size
    for rank in range(numbers.size):
        payload = payload_at(payload_of(numbers, rank))
        if payload.kind != kind or (kind == INT and not -safe <= payload.value <= safe):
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
    """Reduce the payloads into the first, up mpi4py's binomial tree."""
    mode = enter_default_mode()  # every rank folds, and all must get the same bits
    distance = 1
    while distance < numbers.size:
        for rank in range(0, numbers.size - distance, 2 * distance):
            left = payload_of(numbers, rank)
            right = payload_of(numbers, rank + distance)
            if payload_at(left).kind == FLOAT:
                real_at(left).value = combine(op, real_at(left).value, real_at(right).value)
            else:
                total = combine(op, payload_at(left).value, payload_at(right).value)
                payload_at(left).value = int(total)
        distance *= 2
    restore_mode(mode)


NOBODY = 0

this_thread = c_function("PyThread_get_thread_ident")
wait_for_semaphore = c_function("sem_wait")
post_semaphore = c_function("sem_post")

RETIRED = State.RETIRED.value
PLAIN_ARGUMENTS = len(ObjectArguments.__annotations__)
UNFILLED = 0  # in place of the address of a new bytes object's content

arguments_at = accessor(ObjectArguments)
objects_at = accessor(Objects)
bytes_address = c_function("PyBytes_AsString")
bytes_length = c_function("PyBytes_Size")
new_bytes = c_function("PyBytes_FromStringAndSize")
is_a_leaf = compiled(is_leaf)


@compiled
def take_turn(turns: Turns) -> bool:
    """Take a lock, under the GIL. Return False if this thread has it already."""
    thread = this_thread()
    if turns.owner == thread:
        return False
    turns.contenders += 1
    if turns.contenders > 1:
        interpreter = release_gil()
        while wait_for_semaphore(turns.semaphore) & C_INT_MASK != 0:
            pass  # a signal came
        acquire_gil(interpreter)
    turns.owner = thread
    return True


@compiled
def end_turn(turns: Turns) -> None:
    turns.owner = NOBODY
    turns.contenders -= 1
    if turns.contenders > 0:
        post_semaphore(turns.semaphore)


@compiled
def call_back(objects: Objects, function: int, operands: int) -> int:
    thread_function = NO_THREAD if objects.is_deferring else objects.thread_function
    return apply_shielded(thread_function, function, operands)


@compiled
def find_program(objects: Objects, root: int, nbytes: int) -> int:
    entry = entry_at(objects.entry)
    if not is_free(entry):
        return 0
    method = objects.allgather if root == NO_ROOT else objects.bcast
    return find_cached_program(entry, method, entry.none, root, entry.none, entry.none, nbytes)


@compiled
def move(objects: Objects, root: int, source: int, target: int, nbytes: int, kept: int) -> int:
    """Broadcast, or with no root all-gather. Return `kept`, which may own the memory."""
    if kept == RAISED:
        return RAISED
    entry = entry_at(objects.entry)
    found = find_program(objects, root, nbytes)
    if found == 0:
        operands = pair(new_long(nbytes), new_long(root))
        if not has_succeeded(call_back(objects, objects.prepare, operands)):
            return keep_if(False, kept)
        found = find_program(objects, root, nbytes)
    status = DECLINED
    if found != 0:
        cached_program = cached_program_at(found)
        status = run(
            entry, cached_program.program, source, target, nbytes * cached_program.units_per_element
        )
        keep_if_unfinished(entry, status, kept, kept)
    if status == DONE:
        return kept
    outcome = call_back(objects, objects.finish, single(new_long(status)))
    return keep_if(has_succeeded(outcome), kept)


@compiled
def dumps(objects: Objects, value: int) -> int:
    content = apply(objects.dumps, value)
    return keep_if(content != RAISED and bytes_address(content) != RAISED, content)


@compiled
def loads(objects: Objects, content: int) -> int:
    if has_standard_pickle(objects.numbers):
        return apply(pickle_at(objects.numbers.pickle).loads, content)
    return apply(objects.custom_loads, content)


@compiled
def fits(length: int, payload_bytes: int) -> bool:
    return PAYLOAD_HEADER_BYTES + length <= payload_bytes


@compiled
def pack(objects: Objects, value: int, address: int, payload_bytes: int) -> int:
    """Return `value`'s pickle, having announced it in the payload at `address`."""
    content = dumps(objects, value)
    if content != RAISED:
        payload = payload_at(address)
        payload.kind = NOT_A_NUMBER
        payload.value = bytes_length(content)
        if fits(payload.value, payload_bytes):
            copy(address + PAYLOAD_HEADER_BYTES, bytes_address(content), payload.value)
    return content


@compiled
def broadcast(objects: Objects, value: int, root: int) -> int:
    """As in mpi4py, the root too gets a copy."""
    numbers = objects.numbers
    address = numbers.payloads
    is_root = root == numbers.rank
    if is_root and value != RAISED and not wrap(numbers, value, address):
        value = pack(objects, value, address, PAYLOAD_BYTES)
    content = move(objects, root, address, address, PAYLOAD_BYTES, value)
    if content == RAISED:
        return RAISED
    if payload_at(address).kind != NOT_A_NUMBER:
        number = unwrap(numbers, 0)
        drop(content)
        return number

    length = payload_at(address).value
    has_arrived = fits(length, PAYLOAD_BYTES)
    if not is_root:
        ignored = content
        content = new_bytes(address + PAYLOAD_HEADER_BYTES if has_arrived else UNFILLED, length)
        drop(ignored)
    if not has_arrived and content != RAISED:
        memory = bytes_address(content)
        content = move(objects, root, memory, memory, length, content)
    return loads(objects, content)


@compiled
def operand_from(objects: Objects, child: int) -> int:
    numbers = objects.numbers
    length = UNANNOUNCED
    if is_a_leaf(child, numbers.size):
        address = payload_of(numbers, child)
        if payload_at(address).kind != NOT_A_NUMBER:
            return unwrap(numbers, child)
        length = payload_at(address).value
        if fits(length, numbers.payload_bytes):
            return loads(objects, new_bytes(address + PAYLOAD_HEADER_BYTES, length))
    operands = pair(new_long(child), new_long(length))
    return loads(objects, call_back(objects, objects.receive, operands))


@compiled
def reduce_to_first(objects: Objects, value: int, op: int) -> int:
    """Go up mpi4py's binomial tree. A leaf's `value` is what its payload has announced."""
    numbers = objects.numbers
    rank = numbers.rank
    if is_a_leaf(rank, numbers.size):
        own = payload_at(numbers.own)
        has_gone = own.kind != NOT_A_NUMBER or fits(own.value, numbers.payload_bytes)
        return value if has_gone else call_back(objects, objects.send, single(value))
    distance = 1
    while rank & distance == 0 and rank + distance < numbers.size and value != RAISED:
        value = apply_to_pair(op, value, operand_from(objects, rank + distance))
        distance *= 2
    return value if rank == 0 else call_back(objects, objects.send, single(dumps(objects, value)))


@compiled
def allreduce(objects: Objects, value: int, op: int) -> int:
    numbers = objects.numbers
    known_op = find_op(numbers, op)
    if known_op == UNKNOWN_OP or not wrap(numbers, value, numbers.own):
        if not objects.is_deferring:  # the tree calls back too often to start a thread each time
            drop(value)
            return hold(objects.declined)
        value = loads(objects, dumps(objects, value))  # an op may change its operands
        payload_at(numbers.own).kind = NOT_A_NUMBER
        if is_a_leaf(numbers.rank, numbers.size):
            value = pack(objects, value, numbers.own, numbers.payload_bytes)
    value = move(objects, NO_ROOT, numbers.own, numbers.payloads, numbers.payload_bytes, value)
    if value == RAISED:
        return RAISED
    if can_fold(numbers, known_op):
        drop(value)
        fold(numbers, known_op)
        return unwrap(numbers, 0)
    if are_all_numbers(numbers):
        drop(value)
        values = new_list(numbers.size)  # a signal's handler may reuse the payloads from now on
        for rank in range(numbers.size):
            set_list_item(values, rank, unwrap(numbers, rank))
        return apply_to_pair(objects.fold, hold(op), values)
    return broadcast(objects, reduce_to_first(objects, value, op), 0)


@compiled
def try_exchange(objects: Objects, given: ObjectArguments, is_deferring: bool) -> int:
    entry = entry_at(objects.entry)
    is_bcast = given.method == objects.bcast
    root = root_of(entry, given.root)
    is_ours = 0 <= root < objects.numbers.size if is_bcast else objects.reduces_by_tree != 0
    if not is_ours or engine_at(entry.engine).state == RETIRED:
        return hold(objects.declined)
    is_outermost = take_turn(objects.turns)
    objects.is_deferring = is_deferring
    value = hold(given.value)
    result = broadcast(objects, value, root) if is_bcast else allreduce(objects, value, given.op)
    if is_outermost:
        end_turn(objects.turns)
    return result


def exchange(bound_to: int, arguments: int, count: int) -> int:
    """exchange(method, value, op, root) returns the call's result, or else `Objects.declined`.

    One more argument says that the caller has deferred signals.
    """
    objects = objects_at(long_as_address(bound_to))
    return try_exchange(objects, arguments_at(arguments), count > PLAIN_ARGUMENTS)
