"""What the system forbids a process, and which of those explains the lack of single copy."""

from collections.abc import Sequence
from typing import NamedTuple

from hpccoll.transport.shm.node import SEPARATE_CONTAINERS, Diagnosis


class Restrictions(NamedTuple):
    can_read_itself: bool = True  # with process_vm_readv, which Yama never forbids
    has_seccomp_filter: bool = False
    yama_scope: int = 0
    namespaces: tuple[str, ...] = ()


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
    if len({rank.namespaces for rank in node}) > 1:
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
