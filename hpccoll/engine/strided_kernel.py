"""The compiled side of `strided.py`. It is cached apart from the engine, which does not use it."""

from hpccoll.engine.compiled.machine import accessor, compiled, copy
from hpccoll.engine.strided import Line

line_at = accessor(Line)


@compiled
def copy_runs(line: Line, run_bytes: int) -> None:
    target, target_step = line.target, line.target_step
    source, source_step = line.source, line.source_step
    for _ in range(line.runs):
        copy(target, source, run_bytes)
        target += target_step
        source += source_step


def copy_lines(lines: int, count: int) -> int:
    for index in range(count):
        line = line_at(lines, index)
        # A constant length turns the call of memcpy into one move.
        if line.run_bytes == 4:
            copy_runs(line, 4)
        elif line.run_bytes == 8:
            copy_runs(line, 8)
        elif line.run_bytes == 16:
            copy_runs(line, 16)
        else:
            copy_runs(line, line.run_bytes)
    return 0
