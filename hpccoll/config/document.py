"""The flat mapping of keys to values that a dict or a file holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hpccoll.config.fields import FIELD_NAMES
from hpccoll.config.names import find_name, nearest_name
from hpccoll.config.values import to_positive_count
from hpccoll.errors import ConfigError

VERSION_KEY = "format_version"
FORMAT_VERSION = 1

_KEYS = (*FIELD_NAMES, VERSION_KEY)
_CHARACTERS_AT_EACH_END = 400  # of a message that quotes a giant value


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


def settings_in(document: Mapping[str, object]) -> dict[str, Any]:
    """Return the document's values under their fields' names, having checked its keys."""
    # The version comes first, as it explains the unknown keys of a newer file.
    for key, value in document.items():
        if find_name(str(key), _KEYS) == VERSION_KEY:
            check_version(value, FORMAT_VERSION)

    key_of: dict[str, str] = {}
    for key, value in document.items():
        name = find_name(str(key), _KEYS)
        if name is None:
            raise ConfigError(_describe_unknown(key, value))
        if name in key_of:
            raise ConfigError(f"{name} is given twice, as {key_of[name]!r} and as {key!r}")
        key_of[name] = key
    return {name: document[key] for name, key in key_of.items() if name != VERSION_KEY}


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


def _describe_unknown(key: str, value: object) -> str:
    if isinstance(value, Mapping):
        return f"unknown section {key!r}; settings go at the top level"
    return f"unknown key {key!r}; the nearest known key is {nearest_name(str(key), _KEYS)!r}"
