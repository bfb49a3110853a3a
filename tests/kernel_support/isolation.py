"""Runs tests in a process of their own, for settings that Numba reads once, on import."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent


def run_isolated(selection, *options, timeout, **environment):
    """Run pytest on `selection`, a path under the tests' folder, and fail unless it passes."""
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", TESTS / selection, *options],
        env=os.environ | environment,
        timeout=timeout,
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
