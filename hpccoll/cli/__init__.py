"""The `hpccoll` command."""

import argparse
from collections.abc import Sequence

import hpccoll
from hpccoll.cli.bench import options


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hpccoll", description=hpccoll.__doc__)
    parser.add_argument("--version", action="version", version=f"hpccoll {hpccoll.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    options.add_command(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.command(arguments)
    return status
