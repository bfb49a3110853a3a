"""The `hpccoll` command. Each subpackage is a subcommand, which its `options` module adds."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

import hpccoll
from hpccoll.cli.closed_pipe import ending_quietly


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hpccoll", description=hpccoll.__doc__)
    parser.add_argument("--version", action="version", version=f"hpccoll {hpccoll.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _subcommands_to_load(sys.argv[1:] if argv is None else argv):
        importlib.import_module(f"{__name__}.{name}.options").add_command(commands)
    with ending_quietly():
        arguments = parser.parse_args(argv)
        status: int = arguments.command(arguments)
    return status


def _subcommands_to_load(argv: Sequence[str]) -> list[str]:
    """Only the one named, if any: `run` must not import NumPy ahead of its program."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.ispkg]
    return [argv[0]] if argv and argv[0] in names else names
