"""Finds, in a function's bytecode, the outer names that it reads."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
MOST_REMEMBERED = 1024

Path = tuple[str, ...]  # `a.b.c` is ("a", "b", "c")


class References(NamedTuple):
    globals: list[Path]
    cells: list[Path]
    attributes: list[str]  # of anything


@lru_cache(MOST_REMEMBERED)
def references_of(code: CodeType) -> References:
    paths: dict[str, list[list[str]]] = {"LOAD_GLOBAL": [], "LOAD_DEREF": []}
    attributes: list[str] = []
    path: list[str] = []
    for instruction in _instructions(code):
        if instruction.opname in ATTRIBUTE_LOADS:
            attributes.append(instruction.argval)
            path.append(instruction.argval)
        elif instruction.opname in paths:
            path = [instruction.argval]
            paths[instruction.opname].append(path)
        elif instruction.opname != "EXTENDED_ARG":
            path = []
    global_paths, cell_paths = (list(dict.fromkeys(map(tuple, each))) for each in paths.values())
    return References(global_paths, cell_paths, attributes)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Inner functions and comprehensions are included."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
