"""Copies strided arrays, by a table of lines or by a walk through their axes."""

from hpccoll.native.intrinsics import accessor, address_of, compiled, copy, load
from hpccoll.native.packer_layout import Line, Loop
from hpccoll.native.spans import copy_payload

line_at = accessor(Line)
loop_at = accessor(Loop)


@compiled
def copy_runs(line: Line) -> None:
    for run in range(line.runs):
        target, source = line.target + run * line.target_step, line.source + run * line.source_step
        copy_payload(target, source, line.run_bytes, False)


@compiled
def copy_elements(line: Line, itemsize: int) -> None:
    target, target_step = line.target, line.target_step
    source, source_step = line.source, line.source_step
    for _ in range(line.runs):
        copy(target, source, itemsize)
        target += target_step
        source += source_step


@compiled
def copy_lines(lines: int, count: int) -> None:
    for index in range(count):
        line = line_at(lines, index)
        # A constant length turns the call of memcpy into one move.
        if line.run_bytes == 1:
            copy_elements(line, 1)
        elif line.run_bytes == 2:
            copy_elements(line, 2)
        elif line.run_bytes == 4:
            copy_elements(line, 4)
        elif line.run_bytes == 8:
            copy_elements(line, 8)
        elif line.run_bytes == 16:
            copy_elements(line, 16)
        else:
            copy_runs(line)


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
        copy_lines(address_of(line), 1)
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
