"""The `hpccoll` command. Each module or package here is a subcommand, with an `add_command`."""

import argparse
import contextlib
import importlib
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import hpccoll

Value = TypeVar("Value")

STDOUT = 1
KILLED_BY_SIGPIPE = 128 + signal.SIGPIPE  # as a shell reports it of other tools


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hpccoll", description=hpccoll.__doc__)
    parser.add_argument("--version", action="version", version=f"hpccoll {hpccoll.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _subcommands_to_load(sys.argv[1:] if argv is None else argv):
        importlib.import_module(f"{__name__}.{name}").add_command(commands)
    with _ending_quietly():
        arguments = parser.parse_args(argv)
        status: int = arguments.command(arguments)
    return status


def _subcommands_to_load(argv: Sequence[str]) -> list[str]:
    """Only the one named, if any: `run` must not import NumPy ahead of its program."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [argv[0]] if argv and argv[0] in names else names


def argument_type(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Have argparse show what `parse` objects to, since it hides a plain ValueError's message."""

    def parse_or_explain(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_or_explain


@contextlib.contextmanager
def exiting_on(parser: argparse.ArgumentParser, *kinds: type[Exception]) -> Iterator[None]:
    """End the command with the error's message, and without the usage or a traceback."""
    try:
        yield
    except BrokenPipeError:  # `_ending_quietly` deals with it
        raise
    except kinds as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")


@contextlib.contextmanager
def _ending_quietly() -> Iterator[None]:
    """End without a word when the output's reader has left, as `head` does."""
    try:
        with _flushing():
            yield
    except BrokenPipeError:
        if not _has_lost_its_reader(STDOUT):  # a program under `run` may have pipes of its own
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT)  # for the interpreter's last flush
        raise SystemExit(KILLED_BY_SIGPIPE) from None


@contextlib.contextmanager
def _flushing() -> Iterator[None]:
    """A short output is still in the buffer. After a crash, the traceback matters more."""
    try:
        yield
    except SystemExit:
        _flush()
        raise
    _flush()


def _flush() -> None:
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except (AttributeError, OSError, ValueError):
        pass  # these are the interpreter's to report, or to overlook


def _has_lost_its_reader(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
