"""Bounds on config and tuning files: far above any real one, and low enough to refuse quickly."""

import re

from hpccoll.errors import ConfigError

MOST_JSON_CHARACTERS = 4 * 2**20  # a tuning file takes a line of about 8 for each node
MOST_TOML_CHARACTERS = 256 * 2**10  # tomllib is slow
MOST_LEVELS = 16
MOST_ENTRIES = 20_000  # keys, lists and objects
MOST_INTEGER_BITS = 1024  # as in the largest float
MOST_DOTS_IN_A_LINE = 64

TOO_DEEP = f"the file is nested too deeply: it has over {MOST_LEVELS} levels"
NUMBER_TOO_LONG = "the file holds a number with too many digits"

# The closing quotes are optional, so that an open string is scanned only once.
_STRING_OR_COMMENT = re.compile(r"""["](?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*""")


def check_dotted_keys(toml: str) -> None:
    """Call it before tomllib, whose time and memory grow with the square of a key's parts."""
    lines = _STRING_OR_COMMENT.sub("", toml).split("\n")
    if any(line.count(".") > MOST_DOTS_IN_A_LINE for line in lines):
        raise ConfigError(TOO_DEEP)


def check_document(document: object) -> None:
    """Refuse what would be slow to examine, or impossible to quote in an error."""
    level, entries = [document], 0
    for _ in range(MOST_LEVELS):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict):
                entries += 1 + len(value)
                below += value.values()
            elif isinstance(value, list):
                entries += 1
                below += value
            elif isinstance(value, int) and value.bit_length() > MOST_INTEGER_BITS:
                raise ConfigError(NUMBER_TOO_LONG)
            if entries > MOST_ENTRIES:
                raise ConfigError(f"the file is too large: it has over {MOST_ENTRIES:,} entries")
        level = below
    if level:
        raise ConfigError(TOO_DEEP)
