"""An op keeps what its function referred to when it was made, and has a digest of just that."""

import collections
import copy
import ctypes
import enum
import math
import sys
import textwrap
import types

import numba
import numpy as np
import pytest
from numba import extending

import hpccoll
from hpccoll_kernels import cpu
from support import launch

FLOAT64 = np.dtype(float)
NAMES = {
    "collections": collections,
    "enum": enum,
    "extending": extending,
    "math": math,
    "np": np,
    "numba": numba,
    "types": types,
}

# Each defines `f`, for which f(1, 2) is 3 + N. `change()` adds 1 to N, in the place where it is.
HEAD = "def change():\n    global N\n    N += 1\n"
PROGRAMS = {
    "global": "def f(a, b): return a + b + N",
    "inner function": "def f(a, b): return a + b + (lambda: N)()",
    "closure": """
        def make(n):
            def change():
                nonlocal n
                n += 1
            return lambda a, b: a + b + n, change
        f, change = make(N)
    """,
    "array in a named tuple": """
        T = collections.namedtuple("T", "table")(np.array([0, N])),
        def f(a, b): return a + b + T[0].table[1]
        def change(): T[0].table[1] += 1
    """,
    "long strided array": """
        TABLE = np.full(400_000, N)[::2]
        def f(a, b): return a + b + TABLE[int(a)]
        def change(): TABLE[1] += 1
    """,
    "default": """
        def f(a, b, n=N): return a + b + n
        def change(): f.__defaults__ = (N + 1,)
    """,
    "module": """
        package = types.ModuleType("package")
        package.settings = types.ModuleType("settings")
        package.settings.n, package.settings.real = N, RANK
        def f(a, b): return a.real + b + package.settings.n
        def change(): package.settings.n += 1
    """,
    "module under another name": """
        settings = types.ModuleType("settings")
        settings.n, settings.rank = N, RANK
        def f(a, b):
            alias = settings
            return a + b + alias.n
        def change(): settings.n += 1
    """,
    "enum": """
        def change():
            global E
            E = enum.IntEnum("E", {"A": N + 1})
        E = enum.IntEnum("E", {"A": N})
        def f(a, b): return a + b + E.A.value
    """,
    "plain helper": """
        def helper(a): return a + N
        def f(a, b): return helper(a) + b
    """,
    "recursive helper that has been compiled": """
        @numba.njit
        def helper(depth): return N if depth == 0 else helper(depth - 1)
        helper(1)
        def f(a, b): return a + b + helper(3)
    """,
    "helper with a signature": """
        @numba.njit("int64(float64)")
        def helper(a): return a + N + 0.5
        def f(a, b): return helper(a) + b
    """,
    "jitable helper": """
        @extending.register_jitable
        def helper(a): return a + N
        def f(a, b): return helper(a) + b
    """,
    "overloaded helper": """
        def helper(a): raise NotImplementedError
        @extending.overload(helper)
        def choose(a):
            if isinstance(a, numba.types.Float):
                return lambda a: a + N
        def f(a, b): return helper(a) + b
    """,
    "vectorized helper": """
        @numba.vectorize
        def helper(a): return a + N
        def f(a, b): return helper(a) + b
    """,
    "jitted": "f = numba.njit(lambda a, b: a + b + N)",
}
every_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


def run(program, n=10, rank=0):
    namespace = NAMES | {"__name__": "__main__", "N": n, "RANK": rank, "real": rank}
    source = "\n" * rank + HEAD + textwrap.dedent(program)
    exec(compile(source, f"rank{rank}.py", "exec"), namespace)
    return types.SimpleNamespace(**namespace)


def of_one_and_two(op):
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(cpu.reduction_kernel(op, FLOAT64, FLOAT64))
    x = np.array([1.0, 2.0])
    addresses = np.array([x.ctypes.data, x.ctypes.data + x.itemsize])
    assert kernel(addresses.ctypes.data, 2, addresses.ctypes.data, 1, 1, 1) == 1
    return x[0]


def digest(program, **options):
    return hpccoll.reduction(run(program, **options).f).snapshot.digest


@every_program
def test_an_op_has_the_values_of_when_it_was_made(program):
    names = run(program)
    before = hpccoll.reduction(names.f)
    assert hpccoll.reduction(names.f) is before
    names.change()
    after = hpccoll.reduction(names.f)
    assert (of_one_and_two(before), of_one_and_two(after)) == (13, 14)


@every_program
def test_the_digest_covers_what_the_function_reads_and_nothing_else(program):
    assert digest(program) == digest(program, rank=1)
    assert digest(program) != digest(program, n=11)


def test_values_that_look_alike_have_different_digests():
    values = [1, 1.0, True, 1 + 0j, np.float32(1), np.ones(()), np.ones(1), (1,), "1", 0.0, -0.0]
    values += [math.sqrt, np.sqrt, numba.float32, numba.float64, np.float32, np.float64]
    assert len({digest(PROGRAMS["global"], n=value) for value in values}) == len(values)


def test_an_arrays_padding_and_layout_are_no_part_of_the_digest():
    padded = np.dtype("u1, f8", align=True)
    tables = [np.full(4 * padded.itemsize, filler, np.uint8).view(padded) for filler in (0, 1)]
    for table in tables:
        table["f0"], table["f1"] = 1, np.arange(4)
    first, second = (table.reshape(2, 2) for table in tables)
    program = PROGRAMS["global"]
    assert digest(program, n=first) == digest(program, n=np.asfortranarray(second))


def test_the_digest_is_the_same_in_another_process():
    program = """
import hpccoll, math, numpy
f = lambda a, b: math.hypot(a, numpy.abs(b)) if "a" in {"a", "b", "c", "d"} else max(a, b)
print(hpccoll.reduction(f).snapshot.digest, "numba" in __import__("sys").modules)
"""
    jobs = [launch.run([sys.executable, "-c", program], env={"PYTHONHASHSEED": s}) for s in "12"]
    assert jobs[0].stdout == jobs[1].stdout
    assert jobs[0].stdout.endswith("False\n"), jobs[0]


def test_a_new_function_with_the_same_code_and_data_needs_no_compiling():
    ops = [hpccoll.reduction(lambda a, b, n=n % 2: a + b + n) for n in range(6)]
    assert len(set(ops)) == 2
    assert copy.deepcopy(ops[0]) is ops[0]


@pytest.mark.parametrize("value", [[1], {0: 1}, types.SimpleNamespace()])
def test_data_that_cannot_be_kept_is_refused(value):
    op = hpccoll.reduction(run("def f(a, b): return a + b + N[0]", n=value).f)
    with pytest.raises(TypeError, match="Numba cannot compile"):
        of_one_and_two(op)


def test_a_name_that_is_defined_too_late_is_refused():
    op = hpccoll.reduction(lambda a, b: a + b + late)
    late = 1
    with pytest.raises(TypeError, match=r"(?s)Numba cannot compile.*late"):
        of_one_and_two(op)
