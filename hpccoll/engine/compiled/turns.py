"""A reentrant lock for code that holds the GIL. A thread that is alone only counts."""

from hpccoll.engine.compiled.entry import acquire_gil, release_gil
from hpccoll.engine.compiled.machine import c_function, compiled
from hpccoll.engine.entry_layout import C_INT_MASK
from hpccoll.engine.takeover_layout import Turns

NOBODY = 0

this_thread = c_function("PyThread_get_thread_ident")
wait_for_semaphore = c_function("sem_wait")
post_semaphore = c_function("sem_post")


@compiled
def take_turn(turns: Turns) -> bool:
    """Return False if this thread has it already."""
    thread = this_thread()
    if turns.owner == thread:
        return False
    turns.contenders += 1
    if turns.contenders > 1:
        interpreter = release_gil()
        while wait_for_semaphore(turns.semaphore) & C_INT_MASK != 0:
            pass  # a signal came
        acquire_gil(interpreter)
    turns.owner = thread
    return True


@compiled
def end_turn(turns: Turns) -> None:
    turns.owner = NOBODY
    turns.contenders -= 1
    if turns.contenders > 0:
        post_semaphore(turns.semaphore)
