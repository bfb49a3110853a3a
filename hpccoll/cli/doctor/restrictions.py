"""What the system forbids a process, and which of those explains a failed probe."""

from collections.abc import Sequence
from typing import NamedTuple


class Restrictions(NamedTuple):
    can_read_itself: bool = True  # with process_vm_readv, which Yama never forbids
    has_seccomp_filter: bool = False
    yama_scope: int = 0
    namespaces: tuple[str, ...] = ()
    file_limit: int | None = None
    has_memfd: bool = True


class Diagnosis(NamedTuple):
    cause: str
    remedy: str


SEPARATE_CONTAINERS = Diagnosis(
    "the ranks of a node are in different PID or user namespaces",
    "Run a node's ranks in one container, or have their containers share those namespaces.",
)


def why_no_sharing(node: Sequence[Restrictions], nbytes: int) -> Diagnosis:
    if not all(rank.has_memfd for rank in node):
        return Diagnosis("this Python was built without os.memfd_create", "Use another build.")
    if _are_apart(node):
        return SEPARATE_CONTAINERS
    if any(rank.file_limit is not None and rank.file_limit < nbytes for rank in node):
        return Diagnosis("the limit on file sizes is too low", "Raise it: ulimit -f unlimited.")
    return Diagnosis(
        f"the ranks cannot reserve {nbytes:,} bytes, or cannot open them through /proc/PID/fd",
        "Check the job's memory limit, that /proc is mounted, and that memfd_create is allowed.",
    )


def why_no_single_copy(own: Restrictions, node: Sequence[Restrictions]) -> Diagnosis:
    if not own.can_read_itself and own.has_seccomp_filter:
        return Diagnosis(
            "a seccomp filter denies process_vm_readv",
            "Allow it in the container's profile; for Docker, pass --cap-add=SYS_PTRACE.",
        )
    if not own.can_read_itself:
        return Diagnosis(
            "the kernel lacks process_vm_readv", "Use a kernel with CONFIG_CROSS_MEMORY_ATTACH."
        )
    if _are_apart(node):
        return SEPARATE_CONTAINERS
    if own.yama_scope > 0:
        return Diagnosis(
            f"Yama's ptrace_scope is {own.yama_scope}",
            "Ask an administrator for sysctl kernel.yama.ptrace_scope=0.",
        )
    return Diagnosis(
        "the kernel does not let the ranks read each other's memory",
        "Run all ranks as one user, with no setuid wrapper, and check SELinux or AppArmor.",
    )


def _are_apart(node: Sequence[Restrictions]) -> bool:
    return len({rank.namespaces for rank in node}) > 1
