import subprocess
import sys

import pytest

HEAVY = {"torch", "numba", "cupy", "mpi4py.MPI"}


@pytest.mark.parametrize("module", ["", ".experts", ".parallel", ".pipeline"])
def test_importing_all_public_names_loads_nothing_heavy(module):
    program = f"import sys; from hpccoll{module} import *; print({HEAVY} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"set()\n"
