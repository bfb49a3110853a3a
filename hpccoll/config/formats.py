"""Flat mappings as JSON and TOML text."""

import json
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpccoll.errors import ConfigError


@dataclass(frozen=True)
class Format:
    """`parse` raises ValueError for bad syntax."""

    name: str
    parse: Callable[[str], object]
    render: Callable[[Mapping[str, object]], str]


def format_of(path: Path) -> Format:
    """Return the format that the file's suffix stands for."""
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise ConfigError(f"the file's name must end in {' or '.join(_FORMATS)}")
    return _FORMATS[suffix]


def _parse_json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_dict_of_unique_keys)


def _dict_of_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    document = {}
    for key, value in pairs:
        if key in document:
            raise ValueError(f"the key {key!r} is given twice")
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
    ".json": Format("JSON", _parse_json, _render_json),
    ".toml": Format("TOML", tomllib.loads, _render_toml),
}
