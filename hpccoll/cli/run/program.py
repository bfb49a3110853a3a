"""Starts a script or a module the way the interpreter does.

runpy's public functions put `__main__` and `sys.argv` back when the program's last line has run,
though its threads and exit handlers still need them.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import BYTECODE_SUFFIXES, SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

Start = Callable[[list[str]], None]  # takes the program's arguments

# What the interpreter itself calls for -m.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def module(name: str) -> Start:
    def start(arguments: list[str]) -> None:
        _become_main(["-m", *arguments], os.getcwd())
        _run_module_as_main(name)

    return start


def script(name: str) -> Start:
    """Raises OSError if it cannot be read."""
    path = os.path.join(os.getcwd(), name)
    if pkgutil.get_importer(path) is not None:
        return _directory_or_archive(name, path)
    source = Path(path).read_bytes()

    def start(arguments: list[str]) -> None:
        namespace = _become_main([name, *arguments], os.path.dirname(os.path.realpath(path)))
        is_compiled = path.endswith(tuple(BYTECODE_SUFFIXES))
        loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        code = loader.get_code("__main__") if is_compiled else compile(source, path, "exec")
        assert code is not None
        exec(code, namespace)

    return start


def _directory_or_archive(name: str, path: str) -> Start:
    def start(arguments: list[str]) -> None:
        _become_main([name, *arguments], path)
        if sys.flags.safe_path:
            sys.path.insert(0, path)
        _run_module_as_main("__main__", alter_argv=False)

    return start


def _become_main(argv: list[str], first_on_path: str) -> dict[str, Any]:
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = first_on_path
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)
