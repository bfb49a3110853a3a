"""The compile cache's key must cover all that compiled code is made from."""

import sys
from pathlib import Path

import hpccoll
from hpccoll.native import machine_code
from support import launch

ROOT = Path(hpccoll.__file__).parent


def test_compiled_code_imports_only_what_the_key_covers():
    covered = set()
    for source in machine_code.SOURCES:
        covered |= set(source.rglob("*.py")) if source.is_dir() else {source}
    compiled = [
        path.relative_to(ROOT.parent)
        for path in covered
        if "compiled" in str(path.relative_to(ROOT))
    ]
    program = "".join(f"import {'.'.join(path.with_suffix('').parts)}\n" for path in compiled)
    program += "import sys\nassert 'mpi4py.MPI' not in sys.modules\n"
    program += "for name, module in sys.modules.items():\n"
    program += "    if name.startswith('hpccoll.'): print(module.__file__)"
    job = launch.run([sys.executable, "-c", program])
    assert job.status == 0, job
    imported = {Path(line) for line in job.stdout.splitlines()}
    assert ROOT / "runtime" / "compiled" / "loop.py" in imported
    assert {path.name for path in imported - covered} <= {"__init__.py", "errors.py"}
