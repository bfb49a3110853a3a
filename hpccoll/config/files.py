"""Reading and writing configuration files. Callers add the path to error messages."""

import os
import shutil
import stat
import uuid
from collections.abc import Mapping
from pathlib import Path

from hpccoll.config.formats import format_of
from hpccoll.errors import ConfigError


def read_document(
    path: str | os.PathLike[str], example: str = '{"timeout": 60}'
) -> dict[str, object]:
    """Return the mapping in a .json or .toml file."""
    file = _expand_home(path)
    file_format = format_of(file)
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


def _read_text(file: Path, most_characters: int) -> str:
    if not stat.S_ISREG(file.stat().st_mode):  # opening a pipe waits for a writer
        raise ConfigError("not a regular file")
    with file.open(encoding="utf-8-sig") as stream:
        text = stream.read(most_characters + 1)
    if len(text) > most_characters:
        raise ConfigError(f"the file is too large: it has over {most_characters:,} characters")
    return text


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
