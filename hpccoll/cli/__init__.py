"""The `hpccoll` command. Each subpackage is a subcommand, which its `options` module adds."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

import hpccoll


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hpccoll", description=hpccoll.__doc__)
    parser.add_argument("--version", action="version", version=f"hpccoll {hpccoll.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__, prefix=f"{__name__}."):
        if module.ispkg:
            importlib.import_module(f"{module.name}.options").add_command(commands)
    arguments = parser.parse_args(argv)
    status: int = arguments.command(arguments)
    return status
