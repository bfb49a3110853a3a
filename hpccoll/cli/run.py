"""`hpccoll run`: runs an unedited mpi4py program with an accelerated MPI.COMM_WORLD.

The program starts as the interpreter would start it, and COMM_WORLD is replaced as soon as there is
one. It may set variables that NumPy and MPI read, so nothing here imports those before it does.
"""

import argparse
import atexit
import builtins
import contextlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib.machinery import (
    BYTECODE_SUFFIXES,
    ModuleSpec,
    SourceFileLoader,
    SourcelessFileLoader,
)
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

import hpccoll
from hpccoll.bootstrap import launchers

Start = Callable[[list[str]], None]  # takes the program's arguments

# What the interpreter itself calls for -m.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]

Action = Callable[[ModuleType], None]

MPI_MODULE = "mpi4py.MPI"


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run an mpi4py program, unedited, with hpccoll's collectives",
        usage="%(prog)s [-h] [--report] (script | -m module) [args ...]",
        description="Run a program as `python` would, with MPI.COMM_WORLD accelerated. "
        "An uncaught exception ends the job.",
        allow_abbrev=False,
    )
    parser.set_defaults(command=partial(_run, parser))
    add = parser.add_argument
    add("--report", action="store_true", help="list all communication, and what was taken over")
    add("-m", dest="is_module", action="store_true", help="the program is a module, not a script")
    add(
        "words",
        metavar="script, args",
        nargs=argparse.REMAINDER,
        help="the program; all that follows it is the program's own",
    )


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        parser.error("name a script, or a module after -m")
    name, *arguments = words
    try:
        start = _module(name) if options.is_module else _script(name)
    except OSError as error:
        parser.error(f"cannot open {name!r}: {error.strerror}")
    _run_program(partial(start, arguments), with_report=options.report)
    return 0


def _run_program(start: Callable[[], None], *, with_report: bool) -> None:
    """Whatever the program raises goes on to the interpreter, which picks the exit status."""
    ending = _Ending(with_report)

    def take_over(mpi: Any) -> None:
        if with_report:
            from hpccoll.interop.mpi4py import report

            report.enable()
        mpi.COMM_WORLD = hpccoll.accelerate(mpi.COMM_WORLD)
        ending.watch(mpi)

    atexit.register(ending.finish)  # first, so that it runs after the program's own handlers
    _around_import(MPI_MODULE, launchers.check_before_start, take_over)
    try:
        start()
    except BaseException as error:
        ending.note(error)
        _hide_our_frames()
        raise


def _hide_our_frames() -> None:
    """Have the traceback begin in the program, whichever hook the program chose to print it."""
    print_exception = sys.excepthook

    def trim(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = print_exception
        trace = _after_our_frames(trace)
        print_exception(kind, error.with_traceback(trace), trace)

    sys.excepthook = trim


def _after_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and not _is_ours(trace):  # the console script, or runpy
        trace = trace.tb_next
    while trace is not None and _is_ours(trace):
        trace = trace.tb_next
    return trace


def _is_ours(trace: TracebackType) -> bool:
    return str(trace.tb_frame.f_globals.get("__name__")).startswith("hpccoll.cli")


def _module(name: str) -> Start:
    def start(arguments: list[str]) -> None:
        _become_main(["-m", *arguments], os.getcwd())
        _run_module_as_main(name)

    return start


def _script(name: str) -> Start:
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
    """Make a new `__main__` that stays, and return its namespace.

    runpy's public functions put `__main__` and `sys.argv` back when the program's last line has
    run, though its threads and exit handlers still need them.
    """
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[0] = first_on_path
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _around_import(name: str, check: Callable[[], None], action: Action) -> None:
    """Check before a module runs, and act before whoever imported it can see it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, check, action))


class _Finder:
    """Stays until the module has run: a program may look for a module without importing it."""

    def __init__(self, name: str, check: Callable[[], None], action: Action) -> None:
        self._name = name
        self._check = check
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _Loader(spec, self._check, self._finish)  # type: ignore[assignment]
                return spec
        return None

    def _finish(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._action(module)


class _Loader:
    def __init__(self, spec: ModuleSpec, check: Callable[[], None], action: Action) -> None:
        self._check = check
        self._spec = spec
        self._loader: Any = spec.loader
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._check()
        self._loader.exec_module(module)
        self._action(module)


class _Ending:
    """What follows the program: the report, and this rank's part in the end of the job."""

    def __init__(self, with_report: bool) -> None:
        self._with_report = with_report
        self._pid = os.getpid()
        self._mpi: Any = None
        self._rank: int | None = None

    def watch(self, mpi: Any) -> None:
        """Call it when the program has imported MPI, which may not have been started yet."""
        from hpccoll.bootstrap.ending import job_end, shutdown
        from hpccoll.config.collective import config_from_environment

        self._mpi = mpi
        job_end.take_charge()
        # The accelerated calls have no deadlines by default, but the exit has.
        job_end.config = config_from_environment(with_layout=False)
        shutdown.watch_for_the_exit()  # a C library may start MPI, unseen
        if mpi.Is_initialized():
            self._connect()
        else:
            mpi.Init = self._then_connect(mpi.Init)
            mpi.Init_thread = self._then_connect(mpi.Init_thread)

    def note(self, error: BaseException) -> None:
        if self._mpi is not None:
            from hpccoll.bootstrap.ending import job_end

            job_end.note(error)

    def finish(self) -> None:
        if os.getpid() != self._pid:  # a forked child speaks neither for the rank nor for the job
            return
        self._note_rank()
        if self._with_report and self._rank in (0, None):
            _say(self._report())

    def _then_connect(self, start_mpi: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start_mpi)
        def start_and_connect(*args: Any, **kwargs: Any) -> Any:
            thread_level = start_mpi(*args, **kwargs)
            self._connect()
            return thread_level

        return start_and_connect

    def _connect(self) -> None:
        from hpccoll.bootstrap.ending import job_end, shutdown

        self._note_rank()
        if job_end.is_in_charge():
            shutdown.watch_for_the_end()
            job_end.connect()
        elif not self._mpi.Is_finalized() and self._mpi.COMM_WORLD.size == 1:
            launchers.check_lone_process()

    def _note_rank(self) -> None:
        if self._mpi is not None and self._mpi.Is_initialized() and not self._mpi.Is_finalized():
            self._rank = self._mpi.COMM_WORLD.rank

    def _report(self) -> list[str]:
        if self._mpi is None:
            return [f"hpccoll: the program did not import {MPI_MODULE}"]
        from hpccoll.interop.mpi4py import report

        return ["hpccoll: rank 0's communication", *(f"  {line}" for line in report.lines())]


def _say(lines: list[str]) -> None:
    """In one write, since launchers interleave the ranks'. The program may have closed a stream."""
    for stream, text in ((sys.stdout, ""), (sys.stderr, "".join(f"{line}\n" for line in lines))):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(text)
            stream.flush()
