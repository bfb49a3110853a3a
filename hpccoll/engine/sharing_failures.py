"""Why a rank cannot have shared memory, and what its user can do about that."""

import errno
from typing import NamedTuple


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


SEPARATE_CONTAINERS = Diagnosis(
    "the ranks of a node are in different PID or user namespaces",
    "Run a node's ranks in one container, or have their containers share those namespaces.",
)
NO_DESCRIPTORS = Diagnosis("a rank has too many open files", "Raise the limit: ulimit -n.")
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def of_creating(error: OSError) -> Diagnosis:
    if error.errno in _OUT_OF_DESCRIPTORS:
        return NO_DESCRIPTORS
    return Diagnosis(
        f"memfd_create failed ({error.strerror})",
        "Allow it in the container's seccomp profile; it needs Linux 3.17 and glibc 2.27.",
    )


def of_opening(error: OSError, *, is_in_other_namespaces: bool) -> Diagnosis:
    if error.errno in _OUT_OF_DESCRIPTORS:
        return NO_DESCRIPTORS
    if is_in_other_namespaces:
        return SEPARATE_CONTAINERS
    if isinstance(error, PermissionError):
        return Diagnosis(
            "the ranks may not open each other's files in /proc",
            "Run all ranks as one user and group, with no setuid or setcap program, "
            "and check SELinux or AppArmor.",
        )
    return Diagnosis(
        f"/proc does not show the ranks' files ({error.strerror})",
        "Mount /proc for the ranks' PID namespace, and run them as one user.",
    )


def of_reserving(error: OSError, nbytes: int) -> Diagnosis:
    if error.errno == errno.EFBIG:
        return Diagnosis(
            f"the limit on file sizes is below {nbytes:,} bytes", "Raise it: ulimit -f unlimited."
        )
    return Diagnosis(
        f"the ranks cannot reserve and map {nbytes:,} bytes ({error.strerror})",
        "Check the node's free memory, the job's memory limit, ulimit -v and vm.max_map_count.",
    )
