"""How compiled code waits: it spins briefly, then keeps MPI moving and gives the core away."""

from hpccoll.engine.compiled import mpi_link
from hpccoll.engine.compiled.machine import compiled, pause
from hpccoll.engine.compiled.system import now, sched_yield
from hpccoll.engine.layout import Engine

ONLY_SPIN = 0  # in place of a deadline, for a caller that holds the GIL


@compiled
def deadline_after(patience: int) -> int:
    return now() + patience if patience > 0 else ONLY_SPIN


@compiled
def should_go_on(engine: Engine, fruitless: int, deadline: int) -> bool:
    """Pause as suits that many `fruitless` tries in a row, and return whether to make another."""
    if 0 < fruitless <= engine.spins:
        pause()
        return True
    if deadline == ONLY_SPIN:
        return fruitless == 0
    if fruitless > 0:
        mpi_link.keep_mpi_moving(engine)
    if now() > deadline:
        return False  # with the core, which a caller that is not waiting needs
    if fruitless > 0:
        sched_yield()
    return True
