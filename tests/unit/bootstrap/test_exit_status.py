"""An exit handler can tell an exception that ended the program from one that was handled."""

import sys

import pytest

from support import launch

PREAMBLE = """
import atexit, code, sys, threading
from hpccoll.bootstrap.ending import program_end
atexit.register(lambda: print(type(program_end.uncaught_exception()).__name__))
"""
CAUGHT = "try: 1 / 0\nexcept ZeroDivisionError: "
PROGRAMS = {
    "1 / 0": "ZeroDivisionError",
    "try: 1 / 0\nfinally: pass": "ZeroDivisionError",
    "sys.excepthook = lambda *_: sys.exit(4); 1 / 0": "ZeroDivisionError",
    "code.InteractiveInterpreter().runsource('[][0]'); 1 / 0": "ZeroDivisionError",
    "raise KeyboardInterrupt": "KeyboardInterrupt",
    "sys.exit(3)": "NoneType",
    "code.InteractiveInterpreter().runsource('1 / 0')": "NoneType",
    "code.InteractiveInterpreter().runsource('1 /'); sys.exit(1)": "NoneType",
    "threading.Thread(target=lambda: 1 / 0).start()": "NoneType",
    CAUGHT + "sys.excepthook(*sys.exc_info())": "NoneType",
    CAUGHT + "sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()": "NoneType",
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.splitlines()[-1])
def test_only_an_uncaught_exception_counts(program):
    job = launch.run([sys.executable, "-c", PREAMBLE + program])
    assert job.stdout.strip() == PROGRAMS[program], job


def test_a_module_that_raises_counts_too(tmp_path):
    (tmp_path / "raises.py").write_text(PREAMBLE + "1 / 0")
    job = launch.run([sys.executable, "-m", "raises"], env={"PYTHONPATH": _with(tmp_path)})
    assert job.stdout.strip() == "ZeroDivisionError", job


def _with(folder):
    return ":".join([str(folder), *sys.path])
