"""These tests run on every rank, on a real GPU or with NUMBA_ENABLE_CUDASIM=1 on the stand-in."""

import pytest

import hpccoll
from device_support.backends import IS_SIMULATED, RealGpu, SimulatedGpu
from hpccoll.planning import device_program, planner

# So small that short arrays take several segments on every channel.
SHORT_SEGMENT_BYTES = 512
EAGERNESS = 0.5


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


@pytest.fixture(params=["ipc", "direct", "staged", "host"])
def route(request, gpu, monkeypatch):
    """Only on the last do short calls go through the host, as they do by default."""
    from hpccoll.transport import links

    if IS_SIMULATED:  # its memory is the host's, so any MPI can take it
        monkeypatch.setattr(links, "mpi_is_cuda_aware", lambda: True)
    if request.param == "direct" and not links.mpi_is_cuda_aware():
        pytest.skip("this MPI is not CUDA-aware")
    if request.param != "host":
        monkeypatch.setattr(planner, "THROUGH_HOST_BYTES", -1)
    return request.param


@pytest.fixture
def group(route):
    config = hpccoll.CollectiveConfig(
        cuda_aware=route == "direct", shared_memory=route in ("ipc", "host"), timeout=120
    )
    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        yield group


@pytest.fixture
def short_segments(monkeypatch):
    for name in ("GPU_SEGMENT_BYTES", "SMALLEST_SEGMENT_BYTES"):
        monkeypatch.setattr(device_program, name, SHORT_SEGMENT_BYTES)
