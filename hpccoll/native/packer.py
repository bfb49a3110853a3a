"""Copies strided arrays: by a table of lines, by a walk through their axes, or in parts."""

from hpccoll.native.intrinsics import (
    accessor,
    address_of,
    call,
    compiled,
    copy,
    fence_streams,
    load,
    store,
    two_stack_words,
)
from hpccoll.native.layout import Box, Span
from hpccoll.native.message_layout import Line, Loop
from hpccoll.native.spans import box_at, copy_by_lines, copy_payload

LOOPS_OFFSET = Box.loops.offset
WORTHWHILE_RUN_BYTES = 1024  # finding a shorter run costs more than copying it twice
STREAMED_RUN_BYTES = 256  # a shorter run has too few whole lines

line_at = accessor(Line)
loop_at = accessor(Loop)


@compiled
def copy_elements(
    target: int, source: int, steps: tuple[int, int], count: int, itemsize: int
) -> None:
    for index in range(count):
        copy(target + index * steps[0], source + index * steps[1], itemsize)


@compiled
def copy_runs(
    target: int, source: int, steps: tuple[int, int], runs: int, run_bytes: int, past_cache: bool
) -> None:
    """`steps` are the target's and the source's. A constant length turns memcpy into one move."""
    if run_bytes == 1:
        copy_elements(target, source, steps, runs, 1)
    elif run_bytes == 2:
        copy_elements(target, source, steps, runs, 2)
    elif run_bytes == 4:
        copy_elements(target, source, steps, runs, 4)
    elif run_bytes == 8:
        copy_elements(target, source, steps, runs, 8)
    elif run_bytes == 16:
        copy_elements(target, source, steps, runs, 16)
    elif past_cache and run_bytes >= STREAMED_RUN_BYTES:
        for run in range(runs):
            copy_by_lines(target + run * steps[0], source + run * steps[1], run_bytes, True)
        fence_streams()
    else:
        for run in range(runs):
            copy_payload(target + run * steps[0], source + run * steps[1], run_bytes, False)


@compiled
def copy_line(line: Line) -> None:
    steps = line.target_step, line.source_step
    copy_runs(line.target, line.source, steps, line.runs, line.run_bytes, False)


@compiled
def address_of_run(box: Box, run: int) -> int:
    loops, address = address_of(box) + LOOPS_OFFSET, box.address
    for level in range(box.loop_count):
        run, index = divmod(run, load(loops, 2 * level))
        address += index * load(loops, 2 * level + 1)
    return address


@compiled
def move_part(
    box: Box, offset: int, nbytes: int, flat: int, is_packing: bool, past_cache: bool
) -> None:
    """Copy `nbytes` of a box, from `offset` in its packed form, to or from `flat`."""
    loops, end = address_of(box) + LOOPS_OFFSET, flat + nbytes
    inner_length, inner_stride = load(loops, 0), load(loops, 1)
    while flat < end:
        run, skipped = divmod(offset, box.run_bytes)
        address, runs = address_of_run(box, run) + skipped, inner_length - run % inner_length
        run_bytes = min(box.run_bytes - skipped, end - flat)
        runs = min(runs, (end - flat) // run_bytes) if run_bytes == box.run_bytes else 1
        if is_packing:
            copy_runs(flat, address, (run_bytes, inner_stride), runs, run_bytes, past_cache)
        else:
            copy_runs(address, flat, (inner_stride, run_bytes), runs, run_bytes, past_cache)
        flat += runs * run_bytes
        offset += runs * run_bytes


@compiled
def copy_from_box(span: Span, box: Box, offset: int, scratch: int, past_cache: bool) -> None:
    """Copy a box, from `offset` in its packed form, to a span that may be a part of one too."""
    if span.box == 0:
        move_part(box, offset, span.nbytes, span.address, True, past_cache)
        return
    # Each run of the box whose runs are longer is flat memory to the other.
    is_packing = box_at(span.box).run_bytes >= box.run_bytes
    coarse, fine = (box_at(span.box), box) if is_packing else (box, box_at(span.box))
    if coarse.run_bytes < WORTHWHILE_RUN_BYTES:
        move_part(box, offset, span.nbytes, scratch, True, False)
        write_span(span, scratch, past_cache)
        return
    in_coarse, in_fine = (span.box_offset, offset) if is_packing else (offset, span.box_offset)
    done = 0
    while done < span.nbytes:
        run, skipped = divmod(in_coarse + done, coarse.run_bytes)
        nbytes = min(coarse.run_bytes - skipped, span.nbytes - done)
        flat = address_of_run(coarse, run) + skipped
        move_part(fine, in_fine + done, nbytes, flat, is_packing, past_cache)
        done += nbytes


@compiled
def read_span(span: Span, target: int, past_cache: bool) -> None:
    if span.box == 0:
        copy_payload(target, span.address, span.nbytes, past_cache)
    else:
        move_part(box_at(span.box), span.box_offset, span.nbytes, target, True, past_cache)


@compiled
def write_span(span: Span, source: int, past_cache: bool) -> None:
    if span.box == 0:
        copy_payload(span.address, source, span.nbytes, past_cache)
    else:
        move_part(box_at(span.box), span.box_offset, span.nbytes, source, False, past_cache)


@compiled
def offset_of(offsets: int, step: int, run: int) -> int:
    return load(offsets, run) if offsets != 0 else run * step


@compiled
def copy_listed(line: Line, run_bytes: int) -> None:
    target, target_offsets, target_step = line.target, line.target_offsets, line.target_step
    source, source_offsets, source_step = line.source, line.source_offsets, line.source_step
    for run in range(line.runs):
        to = target + offset_of(target_offsets, target_step, run)
        copy(to, source + offset_of(source_offsets, source_step, run), run_bytes)


@compiled
def combine(line: Line) -> bool:
    """Runs that follow on from each other on both sides go to the kernel together."""
    operands, run = two_stack_words(), 0
    while run < line.runs:
        target = offset_of(line.target_offsets, line.target_step, run)
        source = offset_of(line.source_offsets, line.source_step, run)
        nbytes, run = line.run_bytes, run + 1
        while (
            run < line.runs
            and offset_of(line.target_offsets, line.target_step, run) == target + nbytes
            and offset_of(line.source_offsets, line.source_step, run) == source + nbytes
        ):
            nbytes, run = nbytes + line.run_bytes, run + 1
        store(operands, 0, line.target + target)
        store(operands, 1, line.source + source)
        sources, elements = 1 if line.divisor else 2, nbytes // line.itemsize
        if not call(line.kernel, operands, sources, operands, 1, elements, line.divisor):
            return False
    return True


@compiled
def run_table(lines: int, count: int) -> bool:
    """Return False if a user's op has raised."""
    for index in range(count):
        line = line_at(lines, index)
        if line.kernel != 0:
            if not combine(line):
                return False
        elif line.target_offsets == line.source_offsets == 0:
            copy_line(line)
        elif line.run_bytes == 4:
            copy_listed(line, 4)
        elif line.run_bytes == 8:
            copy_listed(line, 8)
        else:
            copy_listed(line, line.run_bytes)
    return True


@compiled
def plan_loops(loops: int, ndim: int, shape: int, strides: int, line: Line) -> int:
    """List the loops over a box, from the innermost, and return how many there are.

    Axes that follow on from each other become one, and the densest become `line.run_bytes`.
    """
    count = 0
    for axis in range(ndim - 1, -1, -1):
        length, stride = load(shape, axis), load(strides, axis)
        if length == 1:
            continue
        inner = loop_at(loops, max(count - 1, 0))
        if count == 0 and stride == line.run_bytes:
            line.run_bytes *= length
        elif count > 0 and stride == inner.stride * inner.length:
            inner.length *= length
        else:
            loop = loop_at(loops, count)
            loop.length, loop.stride, loop.index = length, stride, 0
            count += 1
    return count


@compiled
def copy_box(line: Line, loops: int, count: int, box: int, flat: int, is_packing: bool) -> int:
    """Copy a box that is not empty to or from its place in `flat`, and return where that ends."""
    innermost = loop_at(loops)
    line.runs, step = (innermost.length, innermost.stride) if count else (1, 0)
    line.source_step, line.target_step = (
        (step, line.run_bytes) if is_packing else (line.run_bytes, step)
    )
    while True:
        line.source, line.target = (box, flat) if is_packing else (flat, box)
        copy_line(line)
        flat += line.runs * line.run_bytes
        level = 1
        while level < count:
            loop = loop_at(loops, level)
            loop.index += 1
            box += loop.stride
            if loop.index < loop.length:
                break
            box -= loop.stride * loop.length
            loop.index = 0
            level += 1
        if level >= count:
            return flat
