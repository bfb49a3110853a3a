"""Where the compile cache is, and whether another user could have written to it."""

import contextlib
import grp
import os
import pwd
import stat
from collections.abc import Iterator
from pathlib import Path

DIRECTORY_VARIABLE = "HPCCOLL_CACHE_DIR"
PRIVATE_FOLDER = 0o700
ROOT = 0


class UntrustedError(Exception):
    """Another user could have put code there. The message says how."""


def directory() -> Path:
    if chosen := os.environ.get(DIRECTORY_VARIABLE):
        return Path(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "hpccoll")


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[int]:
    """Make `folder` if need be, and yield a descriptor of it, or raise `UntrustedError`.

    Files are reached through the descriptor, so the folder cannot be swapped after its check.
    """
    folder = folder.absolute()
    above_home = Path(os.path.expanduser("~")).parents
    for path in (*reversed(folder.parents), folder):
        _make_if_missing(path)
        # As for ssh's keys: whoever can replace the home folder has the account already.
        if path not in above_home:
            _check_step(path)
    for path in Path(os.path.realpath(folder)).parents:
        if path not in above_home:
            _check_step(path)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        check_private(folder, os.fstat(descriptor))
        yield descriptor
    finally:
        os.close(descriptor)


def check_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid not in (os.geteuid(), ROOT):
        raise UntrustedError(f"{path} belongs to another user")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UntrustedError(f"other users can write to {path}")


def _make_if_missing(path: Path) -> None:
    if not os.path.lexists(path):
        with contextlib.suppress(FileExistsError):  # another rank was first
            path.mkdir(PRIVATE_FOLDER)
            path.chmod(PRIVATE_FOLDER)  # whatever the umask


def _check_step(path: Path) -> None:
    """Check a folder or a link on the way to the cache."""
    status = path.lstat()
    # In a user namespace, root's folders have another number.
    if status.st_uid not in (os.geteuid(), ROOT, os.stat(path.root).st_uid):
        raise UntrustedError(f"{path} belongs to another user")
    if not stat.S_ISDIR(status.st_mode) or status.st_mode & stat.S_ISVTX:
        return  # in a sticky folder such as /tmp, nobody can replace another's entry
    is_shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if is_shared or status.st_mode & stat.S_IWOTH:
        raise UntrustedError(f"other users can write to {path}")


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of one, and a umask that lets it write."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    is_alone = group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
    return is_alone and number != ROOT  # containers put any user in root's group
