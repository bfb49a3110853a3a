"""How mpi4py pickles and reduces objects. It reads these as it is imported, and never again."""

import mpi4py
from mpi4py import MPI

PICKLE = MPI.pickle
REDUCES_BY_TREE = bool(mpi4py.rc.fast_reduce)

NO_RESULT = object()  # what the compiled entry returns for a call that it declines


def can_pickle(obj: object) -> bool:
    try:
        return isinstance(PICKLE.dumps(obj), bytes)
    except Exception:
        return False
