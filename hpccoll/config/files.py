"""Reading and writing configuration files. Callers add the path to error messages."""

import codecs
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from hpccoll.config.formats import format_of
from hpccoll.errors import ConfigError

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_document(
    path: str | os.PathLike[str], example: str = '{"timeout": 60}'
) -> dict[str, object]:
    """Return the mapping in a .json or .toml file."""
    file = _expand_home(path)
    file_format = format_of(file)
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from error

    document = file_format.parse(_decode(content))
    if not isinstance(document, dict):
        raise ConfigError(f"the file must hold one object, such as {example}")
    return document


def write_document(path: str | os.PathLike[str], document: Mapping[str, object]) -> None:
    """Write a .json or .toml file, so that a reader sees all of the old one or all of the new."""
    file = _expand_home(path)
    text = format_of(file).render(document)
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
        draft = _draft_beside(file)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise ConfigError(f"cannot write the file: {error.strerror}") from error


def _expand_home(path: str | os.PathLike[str]) -> Path:
    # Unlike Path.expanduser, this leaves an unknown user's ~name to fail as a missing file.
    return Path(os.path.expanduser(path))


def _decode(content: bytes) -> str:
    encoding = "utf-16" if content.startswith(_UTF16_MARKS) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot decode byte {error.start}; save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError("the file holds NUL characters; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _draft_beside(file: Path) -> Path:
    # Every rank of a job may save at once, from hosts whose process ids collide.
    return file.with_name(f".hpccoll-{uuid.uuid4().hex}.tmp")


def _replace_content(file: Path, content: bytes) -> None:
    draft = _draft_beside(file)
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
