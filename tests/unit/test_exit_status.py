"""Exit handlers learn the status that the interpreter then exits with, however it was asked for."""

import sys

import pytest

from support import launch

PREAMBLE = """
import atexit, pickle, sys, threading
from sys import exit as early_exit
from hpccoll.engine import exit_status
atexit.register(lambda: print(exit_status.requested()))
def main(status=None):
    exit_status.observe()
    return status
"""
WRAP_EXIT = "sys.exit = lambda status: early_exit(status)"
CATCH_EXIT = """
main()
try:
    sys.exit(3)
except SystemExit as error:
    assert (type(error), error.args, error.code) == (SystemExit, (3,), 3)
    caught = error
"""
PROGRAMS = {
    "sys.exit(main(3))": 3,
    "sys.exit(main(0))": 0,
    "sys.exit(main())": 0,
    "sys.exit(main('why'))": 1,
    "main(); early_exit(4)": 4,
    "main(); pickle.loads(pickle.dumps(sys.exit))(2)": 2,
    "main(); raise SystemExit(5)": 5,
    "main(); raise SystemExit": 0,
    "main(); 1 / 0": 1,
    f"{WRAP_EXIT}; sys.exit(main(6))": 6,
    "main(); threading.Thread(target=sys.exit, args=[3]).start()": 0,
    "sys.last_value = KeyError('as after an xfail in pytest'); sys.exit(main())": 0,
    CATCH_EXIT: 0,
    CATCH_EXIT + "caught.code = 7; sys.exit(caught)": 7,
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.splitlines()[-1])
def test_the_status_is_known_at_the_exit(program):
    job = launch.run([sys.executable, "-c", PREAMBLE + program])
    assert job.status == int(job.stdout) == PROGRAMS[program], job


READ_IN_TEARDOWN = """
import os
class Finalizer:
    def __del__(self, write=os.write, error=SystemExit(3)):
        write(1, b"%d" % error.code)
main()
os.kept = exit_status, Finalizer()
"""


def test_the_code_can_be_read_once_modules_are_torn_down():
    job = launch.run([sys.executable, "-c", PREAMBLE + READ_IN_TEARDOWN])
    assert (job.stdout.split(), job.stderr) == (["0", "3"], ""), job
