"""Flat mappings as JSON and TOML text."""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpccoll.config import limits
from hpccoll.errors import ConfigError

# tomllib tells the place of an error only in its message.
_LINE_NUMBER = re.compile(r"\bline (\d+),? column")


@dataclass(frozen=True)
class Format:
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
            raise ConfigError(limits.TOO_DEEP) from None
        except ValueError:  # Python's own limit on the digits of an integer
            raise ConfigError(limits.NUMBER_TOO_LONG) from None
        limits.check_document(document)
        return document


def format_of(path: Path) -> Format:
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
    limits.check_dotted_keys(text)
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


_FORMATS = {
    ".json": Format(
        "JSON",
        _parse_json,
        _render_json,
        "JSON has no comments or trailing commas",
        limits.MOST_JSON_CHARACTERS,
    ),
    ".toml": Format(
        "TOML",
        _parse_toml,
        _render_toml,
        'quote text such as "30s"; give each key once',
        limits.MOST_TOML_CHARACTERS,
    ),
}
