"""The command line of `hpccoll run`."""

import argparse
from functools import partial
from typing import Any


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
    add("--report", action="store_true", help="list the calls taken over and those passed on")
    add("-m", dest="is_module", action="store_true", help="the program is a module, not a script")
    add(
        "words",
        metavar="script, args",
        nargs=argparse.REMAINDER,
        help="the program; all that follows it is the program's own",
    )


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    from hpccoll.cli.run import program
    from hpccoll.cli.run.run import run

    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        parser.error("name a script, or a module after -m")
    name, *arguments = words
    try:
        start = program.module(name) if options.is_module else program.script(name)
    except OSError as error:
        parser.error(f"cannot open {name!r}: {error.strerror}")
    run(partial(start, arguments), with_report=options.report)
    return 0
