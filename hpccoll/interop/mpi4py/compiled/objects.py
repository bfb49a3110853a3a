"""The compiled entry for mpi4py's methods on objects.

Numbers travel as they are, in inline payloads. Python pickles other objects, and they travel as
bytes, within one call of this entry, so that no signal handler comes between their messages. If the
payloads of a reduction show that some rank has no number, all pass the call on to mpi4py.
See `native/references.py` for who owns an object.
"""

from hpccoll.interop.mpi4py import layout
from hpccoll.interop.mpi4py.compiled.blocks import exchange_blocks, set_plain
from hpccoll.interop.mpi4py.compiled.buffers import (
    apply_shielded,
    interposition_at,
    is_free,
    item_of,
    keep_if_unfinished,
    length_of,
    rank_of,
    run,
)
from hpccoll.interop.mpi4py.layout import (
    NOT_A_NUMBER,
    NUMBER_BYTES,
    OBJECT_HEADER_BYTES,
    PAYLOAD_BYTES,
    PAYLOAD_HEADER_BYTES,
    Fold,
    Numbers,
    ObjectArguments,
    Objects,
    Pickling,
    PythonKind,
    Turns,
)
from hpccoll.native.intrinsics import (
    accessor,
    address_of,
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
    NO_KEYWORDS,
    RAISED,
    apply_to_pair,
    call_with_many,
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
    list_append,
    list_item,
    list_size,
    long_as_address,
    long_as_long,
    new_long,
    release_gil,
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
    return numbers.payloads + rank * NUMBER_BYTES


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
REDUCE, BCAST = Pickling.reduce.value, Pickling.bcast.value
ALLGATHER, GATHER, SCATTER = Pickling.allgather.value, Pickling.gather.value, Pickling.scatter.value

this_thread = c_function("PyThread_get_thread_ident")
wait_for_semaphore = c_function("sem_wait")
post_semaphore = c_function("sem_post")

RETIRED = State.RETIRED.value
# Once so many reductions in a row have gone to mpi4py, only one in so many looks for numbers.
PATIENCE, RETRY_PERIOD = 4, 17
INLINE_PICKLE_BYTES = PAYLOAD_BYTES - PAYLOAD_HEADER_BYTES
UNFILLED = 0  # in place of the address of a new bytes object's content

arguments_at = accessor(ObjectArguments)
objects_at = accessor(Objects)
bytes_address = c_function("PyBytes_AsString")
bytes_length = c_function("PyBytes_Size")
new_bytes = c_function("PyBytes_FromStringAndSize")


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
def try_move(
    objects: Objects, method: int, root: int, source: int, target: int, nbytes: int
) -> int:
    entry = entry_at(objects.entry)
    if not is_free(entry):
        return DECLINED
    if method not in (objects.allgather, objects.bcast):
        return exchange_blocks(interposition_at(objects.interposition), method, root)
    found = find_cached_program(entry, method, entry.none, root, entry.none, entry.none, nbytes)
    if found == 0:
        return DECLINED
    cached = cached_program_at(found)
    return run(entry, cached.program, source, target, nbytes * cached.units_per_element)


@compiled
def move(
    objects: Objects, method: int, root: int, ends: tuple[int, int], nbytes: int, kept: int
) -> int:
    """`ends` are the source and the target. Return `kept`, which may own the memory."""
    if kept == RAISED:
        return RAISED
    status = try_move(objects, method, root, ends[0], ends[1], nbytes)
    if status == DECLINED:
        operands = pair(hold(method), pair(new_long(nbytes), new_long(root)))
        if not has_succeeded(apply_shielded(objects.thread_function, objects.prepare, operands)):
            return keep_if(False, kept)
        status = try_move(objects, method, root, ends[0], ends[1], nbytes)
    if status == DONE:
        return kept
    keep_if_unfinished(entry_at(objects.entry), status, kept, kept)
    outcome = apply_shielded(objects.thread_function, objects.finish, single(new_long(status)))
    return keep_if(has_succeeded(outcome), kept)


@compiled
def announce(content: int, address: int) -> None:
    payload_at(address).kind = NOT_A_NUMBER
    payload_at(address).value = bytes_length(content)


@compiled
def broadcast(objects: Objects, root: int, pickles: int) -> int:
    """Return the number, or the pickle. A short one travels inside its payload."""
    numbers, address = objects.numbers, objects.numbers.payloads
    inline = address + PAYLOAD_HEADER_BYTES
    if list_size(pickles) > 0:
        content = list_item(pickles, 0)
        announce(content, address)
        copy(inline, bytes_address(content), min(bytes_length(content), INLINE_PICKLE_BYTES))
    elif root == numbers.rank:
        copy(address, objects.outgoing, NUMBER_BYTES)
    if move(objects, objects.bcast, root, (address, address), PAYLOAD_BYTES, pickles) == RAISED:
        return RAISED

    payload = payload_at(address)
    is_pickle = payload.kind == NOT_A_NUMBER
    is_due = is_pickle and payload.value > INLINE_PICKLE_BYTES
    if not is_pickle:
        result = unwrap(numbers, 0)
    elif root == numbers.rank:
        result = hold(list_item(pickles, 0))
    else:
        result = new_bytes(UNFILLED if is_due else inline, payload.value)
    drop(pickles)
    if is_due and result != RAISED:
        memory = bytes_address(result)
        return move(objects, objects.bcast, root, (memory, memory), payload.value, result)
    return result


@compiled
def reduce_in_mpi(objects: Objects, given: ObjectArguments, is_rooted: bool) -> int:
    """The arguments from `comm` on are those of mpi4py's methods."""
    objects.passed_on += 1
    function, count = (objects.mpi_reduce, 4) if is_rooted else (objects.mpi_allreduce, 3)
    return call_with_many(function, address_of(given) + WORD_BYTES, count, NO_KEYWORDS)


@compiled
def reduce(objects: Objects, given: ObjectArguments, root: int) -> int:
    """With no root, it is an `allreduce`."""
    numbers, none = objects.numbers, entry_at(objects.entry).none
    if objects.passed_on >= PATIENCE and objects.passed_on % RETRY_PERIOD != 0:
        return reduce_in_mpi(objects, given, root != NO_ROOT)
    known_op = find_op(numbers, given.op)
    if known_op == UNKNOWN_OP or not wrap(numbers, given.value, numbers.own):
        payload_at(numbers.own).kind = NOT_A_NUMBER
    ends = numbers.own, numbers.payloads
    if not has_succeeded(move(objects, objects.allgather, NO_ROOT, ends, NUMBER_BYTES, hold(none))):
        return RAISED
    if not are_all_numbers(numbers):
        return reduce_in_mpi(objects, given, root != NO_ROOT)
    objects.passed_on = 0
    if root not in (NO_ROOT, numbers.rank):
        return hold(none)
    if can_fold(numbers, known_op):
        fold(numbers, known_op)
        return unwrap(numbers, 0)
    values = new_list(numbers.size)  # a signal's handler may reuse the payloads from now on
    for rank in range(numbers.size):
        set_list_item(values, rank, unwrap(numbers, rank))
    return apply_to_pair(objects.fold, hold(given.op), values)


@compiled
def wrap_for_ranks(objects: Objects, method: int, value: int, root: int) -> bool:
    """Fill in the payload for each rank, if all that this rank sends is numbers."""
    interposition = interposition_at(objects.interposition)
    if method in (BCAST, SCATTER) and root != interposition.rank:
        return True
    for rank in range(1 if method == BCAST else interposition.size):
        item = item_of(interposition, value, rank) if method == SCATTER else value
        if not wrap(objects.numbers, item, objects.outgoing + rank * NUMBER_BYTES):
            return False
    return True


@compiled
def is_sent(method: int, root: int, sender: int, receiver: int) -> bool:
    return root in (NO_ROOT, sender if method == SCATTER else receiver)


@compiled
def move_blocks(objects: Objects, method: int, root: int, kept: int) -> int:
    key = objects.gatherv if method == GATHER else objects.scatterv
    return move(objects, objects.allgatherv if method == ALLGATHER else key, root, (0, 0), 0, kept)


@compiled
def exchange_payloads(objects: Objects, method: int, root: int, pickles: int) -> int:
    """Each holds a number, or the length of a pickle. Return `pickles`."""
    interposition = interposition_at(objects.interposition)
    own = interposition.rank
    for rank in range(interposition.size):
        address = objects.outgoing + rank * NUMBER_BYTES
        if list_size(pickles) > 0:
            announce(list_item(pickles, rank), address)
        sent, received = is_sent(method, root, own, rank), is_sent(method, root, rank, own)
        set_plain(interposition.outgoing, rank, address, sent * NUMBER_BYTES)
        arriving = payload_of(objects.numbers, rank)
        set_plain(interposition.incoming, rank, arriving, received * NUMBER_BYTES)
    return move_blocks(objects, method, root, pickles)


@compiled
def exchange_pickles(objects: Objects, method: int, root: int, pickles: int) -> int:
    """Return a list of the numbers and pickles that have come. `pickles` is empty for numbers."""
    if exchange_payloads(objects, method, root, pickles) == RAISED:
        return RAISED
    interposition = interposition_at(objects.interposition)
    has_pickles, arrivals = list_size(pickles) > 0, new_list(0)
    is_due = method == GATHER  # there, only the root knows whether any rank has a pickle
    list_append(pickles, arrivals)  # so that one object keeps all the memory
    for rank in range(interposition.size):
        set_plain(interposition.outgoing, rank, 0, 0)
        set_plain(interposition.incoming, rank, 0, 0)
        if has_pickles and is_sent(method, root, interposition.rank, rank):
            content = list_item(pickles, rank)
            set_plain(interposition.outgoing, rank, bytes_address(content), bytes_length(content))
        if not is_sent(method, root, rank, interposition.rank):
            continue
        payload = payload_at(payload_of(objects.numbers, rank))
        is_pickle = payload.kind == NOT_A_NUMBER
        arrival = new_bytes(UNFILLED, payload.value) if is_pickle else unwrap(objects.numbers, rank)
        if arrival == RAISED:
            drop(pickles)
            return keep_if(False, arrivals)
        if is_pickle:
            set_plain(interposition.incoming, rank, bytes_address(arrival), payload.value)
            is_due = True
        list_append(arrivals, arrival)
        drop(arrival)
    outcome = move_blocks(objects, method, root, pickles) if is_due else pickles
    return keep_if(has_succeeded(outcome), arrivals)


@compiled
def deal_or_gather(objects: Objects, method: int, root: int, pickles: int) -> int:
    arrivals = exchange_pickles(objects, method, root, pickles)
    count = list_size(arrivals) if arrivals != RAISED else 0
    if arrivals == RAISED or (method != SCATTER and count > 0):
        return arrivals
    result = hold(list_item(arrivals, 0) if count else entry_at(objects.entry).none)
    drop(arrivals)
    return result


@compiled
def deliver(objects: Objects, given: ObjectArguments, method: int, root: int) -> int:
    """In place of an op there is None, or a list with the pickle for each rank."""
    is_pickled = given.op != entry_at(objects.entry).none
    if not (is_pickled or wrap_for_ranks(objects, method, given.value, root)):
        return hold(objects.to_pickle)
    pickles = hold(given.op) if is_pickled else new_list(0)
    if method == BCAST:
        return broadcast(objects, root, pickles)
    return deal_or_gather(objects, method, root, pickles)


@compiled
def is_ours(objects: Objects, given: ObjectArguments, method: int, root: int) -> bool:
    interposition = interposition_at(objects.interposition)
    has_root = method in (REDUCE, BCAST, GATHER, SCATTER)
    if engine_at(entry_at(objects.entry).engine).state == RETIRED:
        return False
    if has_root and root < 0:
        return False
    deals = method == SCATTER and root == interposition.rank
    if deals and length_of(interposition, given.value) != interposition.size:
        return False
    return method <= BCAST or interposition.is_one_node != 0


def exchange(bound_to: int, arguments: int, count: int) -> int:
    """exchange(method, comm, value, op, root) returns the call's result, or `Objects.declined`."""
    objects, given = objects_at(long_as_address(bound_to)), arguments_at(arguments)
    method = long_as_address(given.method)
    root = rank_of(interposition_at(objects.interposition), given.root)
    if not is_ours(objects, given, method, root):
        return hold(objects.declined)
    is_outermost = take_turn(objects.turns)
    if method <= REDUCE:
        result = reduce(objects, given, root)
    else:
        result = deliver(objects, given, method, root)
    if is_outermost:
        end_turn(objects.turns)
    return result
