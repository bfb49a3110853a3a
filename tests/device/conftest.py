"""These tests run on every rank, on a real GPU or with NUMBA_ENABLE_CUDASIM=1 on the stand-in."""

import pytest

import hpccoll
from device_support.backends import IS_SIMULATED, RealGpu, SimulatedGpu
from hpccoll.planning import device_program

# So small that short arrays take several segments on every channel.
SHORT_SEGMENT_BYTES = 512
EAGERNESS = 0.5
ON_ONE_NODE = ["ipc", "direct", "staged", "host"]
ON_TWO_NODES = ["ipc+direct", "ipc+staged", "host+staged"]  # inside nodes of two, and between them


@pytest.fixture(scope="session")
def gpu():
    backend = SimulatedGpu() if IS_SIMULATED else RealGpu()
    hpccoll.init(device="cuda")
    return backend


@pytest.fixture(autouse=True)
def _checked_driver(request, gpu):
    """Each test has its own order of streams, and must leave none waiting."""
    if not IS_SIMULATED:
        yield
        return
    gpu.driver.dice.seed(f"{request.node.name} {gpu.driver.rank}")
    gpu.driver.eagerness = gpu.driver.dice.choice([0.0, EAGERNESS])
    yield
    gpu.driver.synchronise()
    assert not gpu.driver.faults


@pytest.fixture(params=ON_ONE_NODE + ON_TWO_NODES)
def route(request, gpu, monkeypatch):
    """Only where it says "host" do short calls go through the host, as they do by default."""
    # These start MPI, which must come after a real GPU's context.
    from hpccoll.bootstrap import setup
    from hpccoll.planning import planner
    from hpccoll.transport import links

    inside, _, between = request.param.partition("+")
    if between and hpccoll.init().size < 3:
        pytest.skip("needs two nodes, one of them with two ranks")
    if IS_SIMULATED:  # its memory is the host's, so any MPI can take it
        monkeypatch.setattr(links, "mpi_is_cuda_aware", lambda: True)
    if "direct" in request.param and not links.mpi_is_cuda_aware():
        pytest.skip("this MPI is not CUDA-aware")
    if inside != "host":
        monkeypatch.setattr(planner, "THROUGH_HOST_BYTES", -1)
    if between:
        monkeypatch.setattr(setup, "_first_rank_on_node", lambda comm: comm.rank // 2 * 2)
    return request.param


@pytest.fixture
def config(route):
    return hpccoll.CollectiveConfig(
        cuda_aware="direct" in route, shared_memory=route not in ("direct", "staged"), timeout=120
    )


@pytest.fixture
def group(config):
    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        yield group


@pytest.fixture
def short_segments(monkeypatch):
    for name in ("GPU_SEGMENT_BYTES", "SMALLEST_SEGMENT_BYTES"):
        monkeypatch.setattr(device_program, name, SHORT_SEGMENT_BYTES)
