"""These tests run on every rank, on a real GPU or with NUMBA_ENABLE_CUDASIM=1 on the stand-in."""

import pytest

import hpccoll
from device_support.backends import IS_SIMULATED, RealGpu, SimulatedGpu
from hpccoll.planning import device_program

# So small that short arrays take several segments on every channel.
SHORT_SEGMENT_BYTES = 512


@pytest.fixture(scope="session")
def gpu():
    backend = SimulatedGpu() if IS_SIMULATED else RealGpu()
    hpccoll.init(device="cuda")
    return backend


@pytest.fixture(params=["direct", "staged"])
def route(request, gpu):
    from hpccoll.transport.mpi.library import mpi_is_cuda_aware

    # The stand-in's memory is the host's, so any MPI can take it.
    if request.param == "direct" and not (IS_SIMULATED or mpi_is_cuda_aware()):
        pytest.skip("this MPI is not CUDA-aware")
    return request.param


@pytest.fixture
def group(route):
    config = hpccoll.CollectiveConfig(cuda_aware=route == "direct", timeout=120)
    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        yield group


@pytest.fixture
def short_segments(monkeypatch):
    for name in ("DIRECT_SEGMENT_BYTES", "STAGED_SEGMENT_BYTES", "SMALLEST_SEGMENT_BYTES"):
        monkeypatch.setattr(device_program, name, SHORT_SEGMENT_BYTES)
