"""Tests of the real launch path on a fake CUDA driver. `test_cuda_kernels.py` runs them."""

import ctypes
from types import SimpleNamespace

import pytest
from cuda.bindings import driver

from hpccoll_kernels import cuda
from hpccoll_kernels.rows import cuda as rows
from hpccoll_kernels.user_op import UserOp
from kernel_support.cases import FLOAT32

SUCCESS = driver.CUresult.CUDA_SUCCESS
SOURCES, TARGET, STREAM, DIVISOR = [0x1004, 0x2004, 0x3004], 0x4004, 0x77, 5


class FakeDriver:
    """Gives its current context's number to every module and function that it loads."""

    def __init__(self, context):
        self.context = context
        self.launch_status = SUCCESS
        self.parameter_count = 8 + 6  # a reduction's padded sources and its scalars
        self.cubins = []
        self.launches = []

    def functions(self):
        return {
            "cuDriverGetVersion": lambda: (SUCCESS, 13000),
            "cuCtxGetCurrent": lambda: (SUCCESS, driver.CUcontext(self.context)),
            "cuCtxGetDevice": lambda: (SUCCESS, driver.CUdevice(0)),
            "cuDeviceGetAttribute": lambda name, _: (SUCCESS, 9 if "MAJOR" in name.name else 0),
            "cuModuleLoadData": self.load_module,
            "cuModuleGetFunction": self.get_function,
            "cuLaunchKernel": self.launch,
        }

    def load_module(self, cubin):
        self.cubins.append(cubin)
        return SUCCESS, self.context

    def get_function(self, module, name):
        assert b".text." + name + b"\0" in self.cubins[-1]
        return SUCCESS, module

    def launch(self, function, *arguments):
        blocks, _, _, threads_per_block, _, _, _, stream, pointer_array, _ = arguments
        pointer_list = ctypes.POINTER(ctypes.c_int64) * self.parameter_count
        pointers = pointer_list.from_address(pointer_array)
        self.launches.append(
            SimpleNamespace(
                function=function,
                threads=blocks * threads_per_block,
                stream=stream,
                parameters=[pointer.contents.value for pointer in pointers],
            )
        )
        return (self.launch_status,)


@pytest.fixture
def fake(monkeypatch, request):
    fake = FakeDriver(context=id(request.node))  # functions stay loaded, so each test has its own
    for name, function in fake.functions().items():
        monkeypatch.setattr(driver, name, function)
    return fake


def reduce(count):
    cuda.reduce("sum", FLOAT32, FLOAT32, SOURCES, TARGET, count, DIVISOR, STREAM)


def test_launch_gives_each_pack_a_thread_and_passes_64_bit_parameters(fake):
    head, packs, tail = 3, 2**32, 2
    body_stop = head + 4 * packs
    reduce(body_stop + tail)
    [launch] = fake.launches
    assert (launch.threads, launch.stream) == (packs, STREAM)
    scalars = [len(SOURCES), TARGET, body_stop + tail, head, body_stop, DIVISOR]
    assert launch.parameters == [*SOURCES, 0, 0, 0, 0, 0, *scalars]


def test_a_users_op_is_compiled_and_launched(fake):
    op = UserOp(lambda a, b: max(a, b))
    cuda.reduce(op, FLOAT32, FLOAT32, SOURCES, TARGET, 1, DIVISOR, STREAM)
    assert len(fake.launches) == len(fake.cubins) == 1


def test_nothing_is_launched_for_no_elements(fake):
    reduce(0)
    assert fake.launches == []


def test_each_context_loads_the_kernel_once(fake):
    contexts = [fake.context, fake.context + 1] * 2
    for fake.context in contexts:
        reduce(1)
    assert [launch.function for launch in fake.launches] == contexts
    assert len(fake.cubins) == 2


def test_a_missing_context_is_explained(fake):
    fake.context = 0
    with pytest.raises(RuntimeError, match="no current CUDA context"):
        reduce(1)


def test_a_failed_launch_raises(fake):
    fake.launch_status = driver.CUresult.CUDA_ERROR_INVALID_HANDLE
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_HANDLE"):
        reduce(1)


def test_a_row_kernel_gives_each_pack_a_thread(fake):
    starts, sources, weights, count, width = 0x1000, 0x2000, 0x3000, 2**24, 1024
    team_bits = 8
    parameters = [TARGET, starts, sources, weights, count, width, team_bits]
    fake.parameter_count = len(parameters)
    rows.weighted_sum(TARGET, FLOAT32, starts, sources, weights, FLOAT32, count, width, STREAM)
    [launch] = fake.launches
    assert (launch.threads, launch.stream) == (count * width // 4, STREAM)
    assert launch.parameters == parameters
