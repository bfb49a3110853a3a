"""Reads and writes config and tuning files, in JSON or TOML.

Errors do not name the file: callers add its path with `naming_source`.
"""

import json
import os
import re
import shutil
import stat
import tomllib
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hpccoll.config.values import to_positive_count
from hpccoll.errors import ConfigError

VERSION_KEY = "format_version"

# Limits: far above any real file, and low enough to refuse one quickly.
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
_CHARACTERS_AT_EACH_END = 400  # of a message that quotes a giant value

# tomllib tells the place of an error only in its message.
_LINE_NUMBER = re.compile(r"\bline (\d+),? column")


@contextmanager
def naming_source(source: object) -> Iterator[None]:
    """Start the message of any ConfigError with the file or variable that caused it."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{source}: {_abridge(str(error))}") from error.__cause__


def _abridge(message: str) -> str:
    if len(message) <= 2 * _CHARACTERS_AT_EACH_END:
        return message
    return f"{message[:_CHARACTERS_AT_EACH_END]} ... {message[-_CHARACTERS_AT_EACH_END:]}"


def check_version(given: object, latest: int) -> None:
    try:
        version = to_positive_count(given)
    except ValueError:
        raise ConfigError(f"{VERSION_KEY} must be {latest}; got {given!r}") from None
    if version > latest:
        raise ConfigError(
            f"{VERSION_KEY} {version} is newer than {latest}, "
            "the last that this hpccoll reads; upgrade hpccoll"
        )


def read_document(
    path: str | os.PathLike[str], example: str = '{"timeout": 60}'
) -> dict[str, object]:
    """Return the mapping in a .json or .toml file."""
    file = _expand_home(path)
    file_format = _format_of(file)
    try:
        text = _read_text(file, file_format.most_characters)
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from error
    except UnicodeDecodeError:
        raise ConfigError("cannot decode the file; save it as UTF-8") from None

    document = file_format.parse(text)
    if not isinstance(document, dict):
        raise ConfigError(f"the file must hold one object, such as {example}")
    return document


def write_document(path: str | os.PathLike[str], document: Mapping[str, object]) -> None:
    """Write a .json or .toml file, so that a reader sees all of the old one or all of the new."""
    file = _expand_home(path)
    text = _format_of(file).render(document)
    try:
        # Resolving keeps a symbolic link, and replaces the file that it points to.
        _replace_content(file.resolve(), text.encode())
    except OSError as error:
        raise ConfigError(f"cannot write the file: {error.strerror}") from error


def check_writable(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_document` would raise later, leaving any file there untouched."""
    try:
        file = _expand_home(path).resolve()
        if file.exists():
            file.open("r+b").close()
        temporary = _temporary_beside(file)
        temporary.touch(exist_ok=False)
        temporary.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write the file: {error.strerror}") from error


def _expand_home(path: str | os.PathLike[str]) -> Path:
    # Unlike Path.expanduser, this leaves an unknown user's ~name to fail as a missing file.
    return Path(os.path.expanduser(path))


def _read_text(file: Path, most_characters: int) -> str:
    if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe waits for a writer
        raise ConfigError("not a regular file")
    with file.open(encoding="utf-8-sig") as stream:
        text = stream.read(most_characters + 1)
    if len(text) > most_characters:
        raise ConfigError(f"the file is too large: it has over {most_characters:,} characters")
    return text


def _temporary_beside(file: Path) -> Path:
    # Every rank of a job may save at once, from hosts whose process ids collide.
    return file.with_name(f".hpccoll-{uuid.uuid4().hex}.tmp")


def _replace_content(file: Path, content: bytes) -> None:
    temporary = _temporary_beside(file)
    try:
        with temporary.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


@dataclass(frozen=True)
class _Format:
    """A file format, with a hint at the mistakes that people often make in it."""

    name: str
    loads: Callable[[str], object]
    render: Callable[[Mapping[str, object]], str]
    hint: str
    most_characters: int

    def parse(self, text: str) -> object:
        try:
            document = self.loads(text)
        except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
            cause = f"{error}{_quote_line(text, str(error))}"
            hint = f"{self.hint}; the file must be UTF-8"
            raise ConfigError(f"not valid {self.name}: {cause} ({hint})") from None
        except ConfigError:
            raise
        except RecursionError:
            raise ConfigError(TOO_DEEP) from None
        except ValueError:  # Python's own limit on the digits of an integer
            raise ConfigError(NUMBER_TOO_LONG) from None
        _check_document(document)
        return document


def _format_of(path: Path) -> _Format:
    """Return the format that the file's suffix stands for."""
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"the file's name must end in {' or '.join(_FORMATS)}")
    return _FORMATS[suffix]


def _quote_line(text: str, message: str) -> str:
    match = _LINE_NUMBER.search(message)
    if match is None:
        return ""
    # repr reveals what an editor hides, such as a no-break space pasted from a web page.
    line = text.split("\n")[int(match[1]) - 1]
    return f" in {line!r}"


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_dict_of_unique_keys)


def _parse_toml(text: str) -> object:
    _check_dotted_keys(text)
    return tomllib.loads(text)


def _dict_of_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise ConfigError(f"the key {key!r} is given twice")
        document[key] = value
    return document


def _render_json(document: Mapping[str, object]) -> str:
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _render_toml(document: Mapping[str, object]) -> str:
    return "".join(f"{key} = {_toml_literal(value)}\n" for key, value in document.items())


def _toml_literal(value: object) -> str:
    # TOML has no null, and leaving the key out would bring its default back.
    if value is None:
        value = "none"
    # JSON's scalars are TOML's too, except for surrogate-pair escapes and a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _check_dotted_keys(toml: str) -> None:
    """Call it before tomllib, whose time and memory grow with the square of a key's parts."""
    lines = _STRING_OR_COMMENT.sub("", toml).split("\n")
    if any(line.count(".") > MOST_DOTS_IN_A_LINE for line in lines):
        raise ConfigError(TOO_DEEP)


def _check_document(document: object) -> None:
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


_FORMATS = {
    ".json": _Format(
        "JSON",
        _parse_json,
        _render_json,
        "JSON has no comments or trailing commas",
        MOST_JSON_CHARACTERS,
    ),
    ".toml": _Format(
        "TOML",
        _parse_toml,
        _render_toml,
        'quote text such as "30s"; give each key once',
        MOST_TOML_CHARACTERS,
    ),
}
