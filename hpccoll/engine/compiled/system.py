"""What the engine asks of Linux."""

import time

from hpccoll.engine.compiled.machine import (
    accessor,
    address_of,
    c_function,
    compiled,
    two_stack_words,
)
from hpccoll.engine.layout import IoVector, Timespec

CLOCK_MONOTONIC = time.CLOCK_MONOTONIC
NANOSECONDS_PER_SECOND = 1_000_000_000

timespec_at = accessor(Timespec)
io_vector_at = accessor(IoVector)
clock_gettime = c_function("clock_gettime")
process_vm_readv = c_function("process_vm_readv")
sched_yield = c_function("sched_yield")


@compiled
def now() -> int:
    clock = timespec_at(two_stack_words())
    clock_gettime(CLOCK_MONOTONIC, address_of(clock))
    return clock.seconds * NANOSECONDS_PER_SECOND + clock.nanoseconds


@compiled
def read_across(pid: int, local: int, remote: int, nbytes: int) -> bool:
    """Have the kernel copy from another process. Return whether all of it was copied."""
    here = io_vector_at(two_stack_words())
    here.address = local
    here.nbytes = nbytes
    there = io_vector_at(two_stack_words())
    there.address = remote
    there.nbytes = nbytes
    return process_vm_readv(pid, address_of(here), 1, address_of(there), 1, 0) == nbytes
