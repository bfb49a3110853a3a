import pytest
from mpi4py import MPI

from hpccoll import CollectiveConfig, ProcessGroup

SIZE = MPI.COMM_WORLD.size
TIMEOUT = 120.0  # a rank may have to wait while another compiles


def open_group(**settings):
    return ProcessGroup(MPI.COMM_WORLD, CollectiveConfig(timeout=TIMEOUT, **settings))


@pytest.fixture(autouse=True)
def _leave_together():
    """Keep a rank from running ahead, and hiding which test another has failed."""
    yield
    MPI.COMM_WORLD.Barrier()


@pytest.fixture(scope="session")
def new_group():
    return open_group


@pytest.fixture(scope="session")
def world():
    with open_group() as group:
        yield group


@pytest.fixture(scope="session", params=["shared", "mpi", "mixed"][: min(SIZE, 3)])
def group(request, world):
    """All ranks, over each kind of link that so many ranks can have."""
    if request.param == "shared":
        yield world
        return
    with open_group(shared_memory=False) if request.param == "mpi" else _on_two_nodes() as made:
        yield made


@pytest.fixture(scope="module")
def alone(world):
    """With no peer to be late, no wait is long enough for Python to take it over."""
    with world.split(world.rank) as group:
        yield group


def _on_two_nodes():
    if SIZE % 2 == 0:
        return open_group(num_nodes=2)
    # Declared nodes must be equal, so an odd group is told that it was dealt round two real ones.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hpccoll.bootstrap.setup._first_rank_on_node", lambda comm: comm.rank % 2)
        return open_group()
