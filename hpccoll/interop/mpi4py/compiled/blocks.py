"""The compiled entry of an accelerated communicator, and its calls on a block for each rank.

Each block becomes a box, which the loop packs straight into shared memory and unpacks from there.
It declines a datatype that Python has not made a `TypeMap` for, and whatever might be an error.
"""

import ctypes

from hpccoll.interop.mpi4py.compiled.buffers import (
    BOX_BYTES,
    NO_LIST,
    ON_ELEMENTS,
    REDUCE,
    UNKNOWN,
    apply_shielded,
    arguments_at,
    clear_error,
    element_at,
    find_op,
    has_gaps,
    interposition_at,
    is_free,
    is_in_place,
    is_instance,
    is_unsupported,
    item_of,
    keep_if_unfinished,
    known_op_at,
    length_of,
    move_packed,
    narrow,
    rank_of,
    read,
    read_array,
    read_memory,
    region_at,
    run,
    set_box,
    try_call,
    type_map_at,
    type_map_of,
    whole_number,
)
from hpccoll.interop.mpi4py.layout import (
    SCRATCH_BYTES,
    Blocks,
    Interposition,
    InterpositionArguments,
    Method,
    TypeMap,
)
from hpccoll.native import post_layout
from hpccoll.native.intrinsics import address_of, c_function, compiled, copy, load, store
from hpccoll.native.layout import WORD_BYTES, Cutting, Program
from hpccoll.native.post_layout import NO_ROOT
from hpccoll.native.references import (
    NO_KEYWORDS,
    RAISED,
    call_with_many,
    drop,
    has_succeeded,
    single,
)
from hpccoll.native.spans import DONE, box_at
from hpccoll.runtime.compiled.entry import (
    DECLINED,
    array_at,
    cached_program_at,
    entry_at,
    find_cached_program,
    list_item,
    long_as_address,
    mix,
    new_long,
)

REDUCE_SCATTER, REDUCE_SCATTER_BLOCK = (
    Method.Reduce_scatter.value,
    Method.Reduce_scatter_block.value,
)
GATHER, GATHERV = Method.Gather.value, Method.Gatherv.value
SCATTER, SCATTERV = Method.Scatter.value, Method.Scatterv.value
ALLGATHERV, ALLTOALLW = Method.Allgatherv.value, Method.Alltoallw.value
WINDOW = Cutting.WINDOW.value
PROGRAM_BYTES = ctypes.sizeof(Program)
ARGUMENTS = len(InterpositionArguments.__annotations__)

few_bits = compiled(post_layout.few_bits)
sequence_item = c_function("PySequence_GetItem")
sequence_size = c_function("PySequence_Size")


@compiled
def read_integers(interposition: Interposition, given: int, words: int) -> bool:
    """Read one for each rank. None may be negative."""
    is_ndarray = array_at(given).type == entry_at(interposition.entry).ndarray
    if length_of(interposition, given) == NO_LIST and not is_ndarray:
        return False
    is_read = sequence_size(given) == interposition.size
    for rank in range(interposition.size if is_read else 0):
        item = sequence_item(given, rank)
        store(words, rank, whole_number(item) if item != RAISED else UNKNOWN)
        drop(item)
        if load(words, rank) == UNKNOWN:
            is_read = False
            break
    if not is_read:
        clear_error()
    return is_read


@compiled
def read_series(interposition: Interposition, given: int, words: int, is_step: bool) -> bool:
    """In a vector's list, one integer is the count for all ranks, or the step between them."""
    if array_at(given).type != entry_at(interposition.entry).long:
        return read_integers(interposition, given, words)
    number = whole_number(given)
    for rank in range(interposition.size):
        store(words, rank, number * rank if is_step else number)
    return number != UNKNOWN


@compiled
def set_plain(blocks: Blocks, rank: int, address: int, nbytes: int) -> None:
    """Blocks must be set in rank order."""
    box = box_at(blocks.boxes, rank)
    box.address, box.run_bytes, box.loop_count = address, nbytes, 0
    store(blocks.bounds, rank + 1, load(blocks.bounds, rank) + nbytes)


@compiled
def set_block(blocks: Blocks, rank: int, address: int, count: int, type_map: TypeMap) -> None:
    set_plain(blocks, rank, address + type_map.box.address, count * type_map.size)
    if has_gaps(type_map, count):
        set_box(box_at(blocks.boxes, rank), address, count, type_map)


@compiled
def clear(interposition: Interposition, blocks: Blocks) -> None:
    for rank in range(interposition.size):
        set_plain(blocks, rank, 0, 0)


@compiled
def read_equal(
    interposition: Interposition, given: int, must_write: bool, ranks: tuple[int, int], parts: int
) -> bool:
    """Give each of the `ranks`, from and to, one of `parts` equal blocks, or all the same one."""
    region = region_at(interposition.sent)
    is_read, given_count, displacement = read_memory(interposition, given, must_write, region)
    found = type_map_of(interposition, region.datatype) if is_read else 0
    if found == 0:
        return False
    type_map = type_map_at(found)
    count = narrow(region, given_count, displacement, type_map.extent, parts)
    if count == UNKNOWN:
        return False
    blocks = interposition.incoming if must_write else interposition.outgoing
    for rank in range(interposition.size):
        address = region.address + (rank if parts > 1 else 0) * count * type_map.extent
        set_block(blocks, rank, address, count if ranks[0] <= rank < ranks[1] else 0, type_map)
    return True


@compiled
def read_vector(interposition: Interposition, given: int, must_write: bool) -> bool:
    region, size = region_at(interposition.sent), interposition.size
    is_read, counts, displacements = read_memory(interposition, given, must_write, region)
    found = type_map_of(interposition, region.datatype) if is_read else 0
    if found == 0:
        return False
    type_map = type_map_at(found)
    if counts:
        is_read = read_series(interposition, counts, interposition.counts, False)
    else:
        entries, left_over = divmod(region.nbytes, type_map.extent)
        is_read = left_over == 0
        for rank in range(size):
            store(interposition.counts, rank, entries // size + (entries % size > rank))
    if is_read and displacements:
        is_read = read_series(interposition, displacements, interposition.displacements, True)
    if not is_read:
        return False
    blocks, following = interposition.incoming if must_write else interposition.outgoing, 0
    for rank in range(size):
        first = load(interposition.displacements, rank) if displacements else following
        count = load(interposition.counts, rank)
        set_block(blocks, rank, region.address + first * type_map.extent, count, type_map)
        following += count
    return True


@compiled
def read_with_types(interposition: Interposition, given: int, must_write: bool) -> bool:
    """That of an `Alltoallw`, whose displacements are in bytes."""
    length, region = length_of(interposition, given), region_at(interposition.sent)
    if not 2 <= length <= 4:
        return False
    datatypes = item_of(interposition, given, length - 1)
    if length_of(interposition, datatypes) != interposition.size:
        return False
    if length > 2:
        pair, first = (given, 1) if length == 4 else (item_of(interposition, given, 1), 0)
        if length == 3 and length_of(interposition, pair) != 2:
            return False
        counts, offsets = (
            item_of(interposition, pair, first),
            item_of(interposition, pair, first + 1),
        )
        if not read_integers(interposition, counts, interposition.counts):
            return False
        if not read_integers(interposition, offsets, interposition.displacements):
            return False
    if not read_array(interposition, item_of(interposition, given, 0), must_write, region):
        return False
    blocks = interposition.incoming if must_write else interposition.outgoing
    for rank in range(interposition.size):
        datatype = item_of(interposition, datatypes, rank)
        is_datatype = is_instance(datatype, interposition.datatype_type)
        found = type_map_of(interposition, datatype) if is_datatype else 0
        if found == 0:
            return False
        count = load(interposition.counts, rank) if length > 2 else 1
        offset = load(interposition.displacements, rank) if length > 2 else 0
        set_block(blocks, rank, region.address + offset, count, type_map_at(found))
    return True


@compiled
def bytes_of(blocks: Blocks, rank: int) -> int:
    return load(blocks.bounds, rank + 1) - load(blocks.bounds, rank)


@compiled
def keep_in_place(interposition: Interposition, blocks: Blocks) -> None:
    """Take this rank's own block out."""
    own_bytes = bytes_of(blocks, interposition.rank)
    for rank in range(interposition.rank, interposition.size):
        store(blocks.bounds, rank + 1, load(blocks.bounds, rank + 1) - own_bytes)


@compiled
def read_rooted(
    interposition: Interposition, given: InterpositionArguments, method: int, root: int
) -> bool:
    is_gather, size = method in (GATHER, GATHERV), interposition.size
    own, whole = (given.sendbuf, given.recvbuf) if is_gather else (given.recvbuf, given.sendbuf)
    roots = interposition.incoming if is_gather else interposition.outgoing
    clear(interposition, interposition.incoming)
    clear(interposition, interposition.outgoing)
    if root == interposition.rank:
        if method in (GATHERV, SCATTERV):
            is_read = read_vector(interposition, whole, is_gather)
        else:
            is_read = read_equal(interposition, whole, is_gather, (0, size), size)
        if not is_read:
            return False
        if is_in_place(interposition, own):
            keep_in_place(interposition, roots)
            return True
    return read_equal(interposition, own, not is_gather, (root, root + 1), 1)


@compiled
def read_all_gather(interposition: Interposition, given: InterpositionArguments) -> bool:
    incoming, outgoing, own = interposition.incoming, interposition.outgoing, interposition.rank
    if not read_vector(interposition, given.recvbuf, True):
        return False
    if not is_in_place(interposition, given.sendbuf):
        return read_equal(interposition, given.sendbuf, False, (0, interposition.size), 1)
    for rank in range(interposition.size):
        set_plain(outgoing, rank, 0, bytes_of(incoming, own))
        copy(outgoing.boxes + rank * BOX_BYTES, incoming.boxes + own * BOX_BYTES, BOX_BYTES)
    keep_in_place(interposition, incoming)
    keep_in_place(interposition, outgoing)
    return True


@compiled
def send_from_scratch(interposition: Interposition) -> bool:
    """Make `outgoing` a copy of the blocks of `incoming`, if they are short and have no gaps."""
    incoming, outgoing = interposition.incoming, interposition.outgoing
    keep_in_place(interposition, incoming)
    if load(incoming.bounds, interposition.size) > SCRATCH_BYTES:
        return False
    for rank in range(interposition.size):
        box, nbytes = box_at(incoming.boxes, rank), bytes_of(incoming, rank)
        if box.loop_count != 0:
            return False
        address = interposition.scratch + load(incoming.bounds, rank)
        copy(address, box.address, nbytes)
        set_plain(outgoing, rank, address, nbytes)
    return True


@compiled
def read_side(interposition: Interposition, given: int, must_write: bool, method: int) -> bool:
    if method == ALLTOALLW:
        return read_with_types(interposition, given, must_write)
    return read_vector(interposition, given, must_write)


@compiled
def read_all_to_all(
    interposition: Interposition, given: InterpositionArguments, method: int
) -> bool:
    if not read_side(interposition, given.recvbuf, True, method):
        return False
    region = region_at(interposition.sent)
    target = region.address
    if length_of(interposition, given.sendbuf) == NO_LIST and is_in_place(
        interposition, given.sendbuf
    ):
        return send_from_scratch(interposition)
    # One buffer for both has to be copied first.
    return read_side(interposition, given.sendbuf, False, method) and region.address != target


@compiled
def copy_header(interposition: Interposition, found: int) -> Program:
    header = interposition.header
    copy(address_of(header), cached_program_at(found).program, PROGRAM_BYTES)
    header.input_bounds = interposition.outgoing.bounds
    header.output_bounds = interposition.incoming.bounds
    return header


@compiled
def exchange_blocks(interposition: Interposition, method: int, root: int) -> int:
    """Send `outgoing` and receive `incoming`. `method` is the object that the program is under."""
    entry, outgoing, incoming = (
        entry_at(interposition.entry),
        interposition.outgoing,
        interposition.incoming,
    )
    found = find_cached_program(entry, method, entry.none, root, entry.none, entry.none, 0)
    if found == 0 or bytes_of(outgoing, interposition.rank) != bytes_of(
        incoming, interposition.rank
    ):
        return DECLINED
    header, longest = copy_header(interposition, found), 0
    header.input_boxes, header.output_boxes = outgoing.boxes, incoming.boxes
    for rank in range(interposition.size):
        longest = max(longest, bytes_of(outgoing, rank), bytes_of(incoming, rank))
    return run(entry, address_of(header), 0, 0, longest)


@compiled
def try_blocks(interposition: Interposition, given: InterpositionArguments, method: int) -> int:
    is_rooted = method in (GATHER, GATHERV, SCATTER, SCATTERV)
    root = rank_of(interposition, given.root)
    if not interposition.is_one_node or (is_rooted and root < 0):
        return DECLINED
    if interposition.is_prepared:
        is_read = True
    elif is_rooted:
        is_read = read_rooted(interposition, given, method, root)
    elif method == ALLGATHERV:
        is_read = read_all_gather(interposition, given)
    else:
        is_read = read_all_to_all(interposition, given, method)
    return exchange_blocks(interposition, given.method, root) if is_read else DECLINED


@compiled
def read_reduce_scatter(
    interposition: Interposition, given: InterpositionArguments, method: int
) -> bool:
    """Fill in both regions, and the counts."""
    sent, received = region_at(interposition.sent), region_at(interposition.received)
    is_one_buffer, counts = is_in_place(interposition, given.sendbuf), interposition.counts
    whole = given.recvbuf if is_one_buffer else given.sendbuf
    parts = interposition.size if method == REDUCE_SCATTER_BLOCK else 1
    if not read(interposition, whole, is_one_buffer, parts, sent):
        return False
    if method == REDUCE_SCATTER and not read_integers(interposition, given.root, counts):
        return False
    total = 0
    for rank in range(interposition.size):
        if method == REDUCE_SCATTER_BLOCK:
            store(counts, rank, sent.nbytes // sent.itemsize)
        total += load(counts, rank) * sent.itemsize
    if total != sent.nbytes * parts or (is_one_buffer and total > SCRATCH_BYTES):
        return False
    if is_one_buffer:
        copy(interposition.scratch, sent.address, total)
        received.address, sent.address = sent.address, interposition.scratch
        return True
    if not read(interposition, given.recvbuf, True, 1, received):
        return False
    own_bytes = load(counts, interposition.rank) * sent.itemsize
    is_apart = own_bytes == 0 or not -own_bytes < received.address - sent.address < total
    return is_apart and received.nbytes == own_bytes and received.element == sent.element


@compiled
def try_reduce_scatter(
    interposition: Interposition, given: InterpositionArguments, method: int, op: int
) -> int:
    if not read_reduce_scatter(interposition, given, method):
        return DECLINED
    entry, bounds = entry_at(interposition.entry), interposition.outgoing.bounds
    detail, longest = 1, 0
    for rank in range(interposition.size):
        count = load(interposition.counts, rank)
        store(bounds, rank + 1, load(bounds, rank) + count)
        detail, longest = mix(detail, count), max(longest, count)
    sent, total = region_at(interposition.sent), load(bounds, interposition.size)
    if total == 0:
        return DONE
    datatype = element_at(interposition.elements, sent.element).datatype
    found = find_cached_program(entry, given.method, op, NO_ROOT, entry.none, datatype, total)
    if found == 0:
        return DECLINED
    header = copy_header(interposition, found)
    header.output_bounds, header.output_origin = bounds, load(bounds, interposition.rank)
    header.agreed_bytes = total * header.itemsize
    header.signature ^= few_bits(detail)
    header.detail ^= detail
    covered = total if header.cutting == WINDOW else longest
    target = region_at(interposition.received).address
    return run(entry, address_of(header), sent.address, target, covered)


@compiled
def pass_on(interposition: Interposition, given: InterpositionArguments, method: int) -> int:
    """The arguments from `comm` on are those of mpi4py's reductions."""
    function = list_item(interposition.originals, method)
    count = ARGUMENTS - (1 if method in (REDUCE, REDUCE_SCATTER) else 2)
    result = call_with_many(function, address_of(given) + WORD_BYTES, count, NO_KEYWORDS)
    return new_long(DONE) if has_succeeded(result) else RAISED


def take_over(bound_to: int, arguments: int, count: int) -> int:
    """take_over(method, comm, sendbuf, recvbuf, op, root) makes the whole call, or declines it.

    One more argument says that Python has made the buffers plain, or filled in the blocks.
    """
    interposition, given = interposition_at(long_as_address(bound_to)), arguments_at(arguments)
    entry, method, op = entry_at(interposition.entry), long_as_address(given.method), given.op
    is_reducing = method in ON_ELEMENTS or method in (REDUCE_SCATTER, REDUCE_SCATTER_BLOCK)
    if is_reducing:
        index = find_op(interposition, op)
        lacks_counts = method == REDUCE_SCATTER and given.root == entry.none
        if lacks_counts or is_unsupported(interposition, given, method, index):
            return pass_on(interposition, given, method)
        op = known_op_at(interposition.ops, index).op
    if not is_free(entry):
        return new_long(DECLINED)
    interposition.is_reducing, interposition.to_unpack = is_reducing, 0
    interposition.is_prepared = count > ARGUMENTS
    if method >= GATHER:
        status = try_blocks(interposition, given, method)
    elif method >= REDUCE_SCATTER:
        status = try_reduce_scatter(interposition, given, method, op)
    else:
        status = try_call(interposition, given, method, op)
    if status == DECLINED:
        return new_long(DECLINED)
    if status != DONE:
        keep_if_unfinished(entry, status, given.sendbuf, given.recvbuf)
        operands = single(new_long(status))
        outcome = apply_shielded(interposition.thread_function, interposition.finish, operands)
        if not has_succeeded(outcome):
            return RAISED
    if interposition.to_unpack != 0:
        move_packed(region_at(interposition.to_unpack), False)
    return new_long(DONE)
