"""What only the stand-in driver can show: ordering, routes, contexts and planted faults."""

import ctypes
import gc
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpccoll
from device_support.backends import IS_SIMULATED
from device_support.values import total, whole_numbers
from hpccoll.bootstrap import launchers
from hpccoll.native.gpu_layout import GPU_RING_BYTES, MESSAGE_STREAM
from hpccoll.native.layout import Opcode
from hpccoll.planning import device_program
from hpccoll.transport import cuda_ipc, links
from support.calls import python_calls_in

pytestmark = [pytest.mark.mpi, pytest.mark.skipif(not IS_SIMULATED, reason="needs the stand-in")]

SLOW_SECONDS = 0.03
COUNT = 700


def on_routes(*routes):
    return pytest.mark.parametrize("route", routes, indirect=True)


def new_group(**settings):
    config = hpccoll.CollectiveConfig(**{"timeout": 60, **settings})
    return hpccoll.ProcessGroup(hpccoll.init().comm, config)


def gpu_of(group):
    return group._state.endpoint.gpu


def is_always_right(gpu, group):
    """Make calls of several segments and rounds on late input, with slow streams in turn."""
    driver, is_right = gpu.driver, True
    driver.eagerness = 0
    first, second, _ = (each.stream for each in gpu_of(group)._streams)
    slow = [(0, None), (group.size - 1, None), (0, first), (0, second)]
    for seed, (slow_rank, stream) in enumerate(slow, start=100):
        driver.slow_streams = {stream: SLOW_SECONDS * (group.rank == slow_rank)}
        own = whole_numbers(seed + group.rank, COUNT)
        expected = sum(whole_numbers(seed + rank, COUNT) for rank in range(group.size))
        for call, result in [
            (lambda x: group.all_reduce(x, algorithm="ring"), expected),
            (lambda x: group.all_reduce(x[:16], algorithm="one_shot"), expected[:16]),
            (lambda x: group.broadcast(x, algorithm="direct"), whole_numbers(seed, COUNT)),
        ]:
            x = gpu.put(np.zeros_like(own))
            with gpu.slowly_writing(x, own):
                is_right &= np.array_equal(gpu.get(call(x)), result)
            driver.slow_streams, slow_streams = {}, driver.slow_streams
            driver.synchronise()
            driver.slow_streams = slow_streams
    driver.slow_streams = {}
    return group.all_reduce(bool(is_right), "land")


# Each is an instruction, and the one that it comes right after.
INSTRUCTIONS = [
    ("ipc", Opcode.GPU_RECORD, Opcode.IPC_STAGE),
    ("ipc", Opcode.GPU_RECORD, Opcode.GPU_LAUNCH),
    ("ipc", Opcode.GPU_WAIT, Opcode.IPC_OPERAND),
    ("ipc", Opcode.GPU_WAIT, Opcode.IPC_RECLAIM),
    ("staged", Opcode.GPU_DRAIN, None),
    ("direct", Opcode.GPU_DRAIN, None),
]


def test_work_on_the_default_stream_comes_first(gpu, group):
    """Its handle is 0, which must not be taken for no stream."""
    gpu.driver.eagerness = 0
    for _ in range(3):
        x = gpu.put(np.zeros(8, np.float32))
        gpu.cupy.copyto(x, gpu.put(whole_numbers(group.rank, 8)))
        assert_array_equal(gpu.get(group.all_reduce(x)), total(group.size, 8))


def test_with_every_synchronisation_all_is_right(gpu, group, short_segments):
    assert is_always_right(gpu, group)


@pytest.mark.parametrize(("route", "removed", "after"), INSTRUCTIONS, indirect=["route"])
def test_every_instruction_that_orders_work_is_needed(
    gpu, group, short_segments, monkeypatch, removed, after
):
    add, added = device_program.DeviceAssembler.add, [None]

    def add_unless_removed(self, opcode, *arguments, **options):
        if opcode is removed and after in (None, added[-1]):
            return
        if opcode is not Opcode.OPERAND:
            added.append(opcode)
        add(self, opcode, *arguments, **options)

    monkeypatch.setattr(device_program.DeviceAssembler, "add", add_unless_removed)
    assert not is_always_right(gpu, group)


def skipping(group, what):
    """Return a test of the driver's calls for one of those that surround a program."""
    first, second, _ = gpu_of(group)._streams
    shared = {each.event for each in gpu_of(group)._streams}
    record, wait = "cuEventRecord", "cuStreamWaitEvent"
    return {
        "record of the caller's": lambda name, a, *_: name == record and a not in shared,
        "wait for the caller": lambda name, a, *b: (
            name == wait and a == first.stream and b[0] not in shared
        ),
        "fork": lambda name, *a: (name, *a[:2]) == (wait, second.stream, first.event),
        "join": lambda name, *a: (name, *a[:2]) == (wait, first.stream, second.event),
        "drain": lambda name, *a: (name, *a) == ("cuStreamQuery", first.stream),
    }[what]


@pytest.mark.parametrize(
    ("route", "what"),
    [
        *(
            ("staged", what)
            for what in ("record of the caller's", "wait for the caller", "fork", "join")
        ),
        ("ipc", "drain"),
        ("host", "wait for the caller"),
        ("host", "drain"),
    ],
    indirect=["route"],
)
def test_every_call_around_a_program_is_needed(gpu, group, short_segments, monkeypatch, what):
    monkeypatch.setattr(gpu.driver, "ignores", skipping(group, what))
    assert not is_always_right(gpu, group)


@on_routes("ipc")
@pytest.mark.parametrize("skipped", [None, "cuEventRecord", "cuEventQuery", "cuStreamQuery"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_message_needs_each_record_and_wait_at_both_ends(
    gpu, group, monkeypatch, skipped, culprit
):
    stream = gpu_of(group)._streams[MESSAGE_STREAM].stream
    driver, is_right = gpu.driver, True
    peers_events = {handle for handle, event in driver.events.items() if event.is_imported}
    driver.eagerness = 0
    if group.rank == culprit:
        monkeypatch.setattr(
            driver,
            "ignores",
            lambda name, *a: name == skipped and (stream in a or a[0] in peers_events),
        )
    for slow_rank in (0, 1):
        monkeypatch.setattr(
            driver, "slow_streams", {stream: SLOW_SECONDS * (group.rank == slow_rank)}
        )
        for nbytes in (100, 3 * GPU_RING_BYTES):
            values = np.random.default_rng(nbytes + slow_rank).integers(
                256, size=nbytes, dtype=np.uint8
            )
            if group.rank == 0:
                x = gpu.put(values)
                group.send(x, 1)
                x.memory[:] = 0
            elif group.rank == 1:
                is_right &= np.array_equal(gpu.get(group.recv(None, 0)), values)
            group.barrier()
    assert group.all_reduce(bool(is_right), "land") == (skipped is None)


@pytest.fixture
def given_to_mpi(gpu, group):
    """Whether each buffer that the engine gives to MPI is a GPU's then. Addresses get reused."""
    mpi, on_device, kept = group._state.endpoint.host.state.mpi, [], []
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)
    originals = {name: getattr(mpi, name) for name in ("isend", "issend", "irecv")}
    for name, original in originals.items():

        def note(buffer, *rest, original=original):
            on_device.append(gpu.driver.device_of(buffer) is not None)
            return prototype(original)(buffer, *rest)

        kept.append(prototype(note))
        setattr(mpi, name, ctypes.cast(kept[-1], ctypes.c_void_p).value)
    yield on_device
    for name, original in originals.items():
        setattr(mpi, name, original)


def test_only_the_direct_route_gives_mpi_device_memory(gpu, group, route, given_to_mpi):
    x = group.all_reduce(gpu.put(np.ones(1000, np.float32)))
    y = group.sendrecv(x, (group.rank + 1) % group.size, None, (group.rank - 1) % group.size)
    assert (gpu.get(y) == group.size).all()
    on_device = set(given_to_mpi)
    assert group.all_reduce(True in on_device, "lor") == ("direct" in route)
    assert group.all_reduce(bool(on_device), "lor") == (route not in ("ipc", "host"))


@pytest.mark.parametrize("algorithm", ["ring", "rabenseifner", "double_tree", None])
def test_the_bits_do_not_depend_on_the_route(gpu, monkeypatch, algorithm):
    from hpccoll.planning import planner

    monkeypatch.setattr(links, "mpi_is_cuda_aware", lambda: True)
    own, results = np.random.default_rng(hpccoll.init().rank).random(333, np.float32), set()
    for through_host_bytes, shared_memory, cuda_aware in [
        (own.nbytes, True, False),
        (own.nbytes, False, False),
        (-1, True, False),
        (-1, False, False),
        (-1, False, True),
    ]:
        monkeypatch.setattr(planner, "THROUGH_HOST_BYTES", through_host_bytes)
        with new_group(shared_memory=shared_memory, cuda_aware=cuda_aware) as group:
            results.add(gpu.get(group.all_reduce(gpu.put(own), algorithm=algorithm)).tobytes())
    assert len(results) == 1


@on_routes("host")
def test_a_short_call_makes_eight_calls_of_the_driver_and_few_of_python(gpu, route):
    with hpccoll.init().split(hpccoll.init().rank) as alone:
        x = alone.all_reduce(alone.all_reduce(gpu.put(np.ones(4, np.float32))))
        alone.all_reduce(x)
        gpu.driver.calls.clear()
        _, functions = python_calls_in(lambda: alone.all_reduce(x))
        assert gpu.driver.calls.total() <= 8, gpu.driver.calls
    assert len(functions) <= 3


def test_scratch_is_reused_whatever_the_length(gpu, group, short_segments):
    group.all_reduce(gpu.put(np.ones(10, np.float32)), algorithm="ring")
    gpu.driver.calls.clear()
    for count in (5, 700, 3000):
        group.all_reduce(gpu.put(np.ones(count, np.float32)), algorithm="ring")
    assert not gpu.driver.calls.keys() & {"cuMemAlloc_v2", "cuMemHostAlloc"}


@on_routes("ipc")
def test_arrays_from_empty_are_read_where_they_lie(gpu, group, short_segments):
    x = group.empty(COUNT, np.float32, device="cuda")
    x[...] = gpu.put(whole_numbers(group.rank, COUNT))
    gpu.driver.calls.clear()
    group.all_reduce(x, algorithm="two_shot")
    assert_array_equal(gpu.get(x), total(group.size, COUNT))
    # Each segment's only copies fetch the peers' finished chunks.
    calls = gpu.driver.calls
    assert calls["cuMemcpyAsync"] <= 3 * (group.size - 1)


@on_routes("ipc")
def test_windows_are_freed_only_after_peers_have_closed_them(gpu, route):
    gc.collect()
    before = len(gpu.driver.allocations), len(gpu.driver.imports)
    with new_group() as group:
        kept = group.empty(4, np.float32, device="cuda")
        for _ in range(6):
            group.empty(100 * group.rank, np.int8, device="cuda")
        assert len(gpu.driver.allocations) <= before[0] + 4
    kept[...] = 3
    assert kept.get().tolist() == [3] * 4
    del kept, group
    gc.collect()
    assert (len(gpu.driver.allocations), len(gpu.driver.imports)) <= before


@on_routes("ipc")
def test_blocking_a_stream_does_not_wait_for_the_gpu(gpu, group, monkeypatch):
    for _ in range(2):
        group.all_reduce(gpu.put(np.ones(COUNT, np.float32)))
    x, started = gpu.put(np.zeros(COUNT, np.float32)), time.monotonic()
    gpu.driver.eagerness = 0
    monkeypatch.setattr(gpu.driver, "slow_streams", {gpu_of(group)._streams[0].stream: 60})
    with gpu.slowly_writing(x, whole_numbers(group.rank, COUNT)):
        work = group.all_reduce(x, async_op=True)
        assert work.block_current_stream() is x
        assert time.monotonic() - started < 30
        assert_array_equal(x.get(), total(group.size, COUNT))
    assert work.wait() is x
    monkeypatch.undo()


@on_routes("ipc")
@pytest.mark.parametrize("skipped", ["cuEventRecord", "cuStreamWaitEvent"])
def test_blocking_a_stream_needs_its_record_and_its_wait(gpu, group, monkeypatch, skipped):
    x = group.all_reduce(gpu.put(np.zeros(COUNT, np.float32)))
    block, first = gpu_of(group).block, gpu_of(group)._streams[0].stream

    def block_without_it(array):
        with monkeypatch.context() as patch:
            patch.setattr(gpu.driver, "ignores", lambda name, *_: name == skipped)
            return block(array)

    gpu.driver.eagerness = 0
    monkeypatch.setattr(gpu_of(group), "block", block_without_it)
    with monkeypatch.context() as patch, gpu.slowly_writing(x, whole_numbers(group.rank, COUNT)):
        patch.setattr(gpu.driver, "slow_streams", {first: 60})
        result = group.all_reduce(x, async_op=True).block_current_stream().get()
    gpu.driver.synchronise()  # before x is freed
    assert group.all_reduce(not np.array_equal(result, total(group.size, COUNT)), "lor")


def test_a_late_result_is_allocated_on_the_stream_of_its_call(gpu, group):
    x = group.all_reduce(gpu.put(np.ones(2 * group.size, np.float32)))
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    for _ in range(2):
        time.sleep(0.05 * (group.rank == 0))
        with gpu.cupy.cuda.Stream() as stream:
            works = [
                group.all_gather(x, counts="auto", async_op=True),
                group.all_gather(x[::2], counts="auto", async_op=True),
                group.all_to_all(x, async_op=True),
                group.scatter(x, async_op=True),
                group.sendrecv(x, after, None, before, async_op=True),
            ]
        with gpu.cupy.cuda.Stream():
            assert [work.wait().stream for work in works] == [stream.ptr] * len(works)


class Producer:
    """Shows hpccoll nothing but DLPack. It writes `values` on the stream of each export."""

    def __init__(self, gpu, array, is_read_only=False):
        self.array, self.values = array, None
        self._driver, self._on_host = gpu.driver, np.zeros(1)
        self._on_host.flags.writeable = not is_read_only

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, max_version=None):
        if self.values is not None and stream != -1:
            values, self.values = self.values, None
            self._driver.enqueue(stream, lambda: np.copyto(self.array.memory, values))
        return self._on_host.__dlpack__(max_version=(1, 0))


def test_a_plan_waits_for_a_dlpack_producer_in_every_run(gpu, group):
    x = Producer(gpu, gpu.put(np.zeros(8, np.float32)))
    plan, gpu.driver.eagerness = group.plan("all_reduce", x), 0
    for run in range(3):
        x.values = np.full(8, run + 1.0)
        with gpu.cupy.cuda.Stream():
            plan.run()
        assert (gpu.get(x.array) == (run + 1) * group.size).all()


def test_a_read_only_export_is_not_written(gpu, group):
    x = Producer(gpu, gpu.put(np.ones(8, np.float32)), is_read_only=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce(x)
        assert (gpu.get(group.all_reduce(x, out=gpu.cupy.empty(8, np.float32))) == group.size).all()
    assert (gpu.get(x.array) == 1).all()


def test_the_cuda_array_interface_names_its_stream(gpu, group):
    class Foreign:
        def __init__(self, array, stream):
            self.__cuda_array_interface__ = {**array.memory.__array_interface__, "stream": stream}

    gpu.driver.eagerness = 0
    for _ in range(3):
        x = gpu.put(np.zeros(8, np.float32))
        with gpu.slowly_writing(x, whole_numbers(group.rank, 8)):
            foreign = Foreign(x, gpu.cupy.cuda.get_current_stream().ptr)
        group.all_reduce(foreign)
        assert_array_equal(gpu.get(x), total(group.size, 8))


def test_a_call_makes_no_context_on_another_gpu(gpu, config, monkeypatch):
    """It runs in a thread that has selected none, for which the runtime would take GPU 0."""
    monkeypatch.setattr(gpu.driver, "contexts", set())
    monkeypatch.setattr(links.cuda, "is_selected", lambda: False)
    results = []

    def on(device):
        memory = gpu.driver.adopt(np.ones(2 * COUNT, np.float32), device)
        return gpu.cupy.asarray(gpu.cupy.reshape(memory, -1))

    def make_calls(group):
        for x in (on(3), on(3)[::2], on(3), on(2 + group.rank % 2)):
            results.append(gpu.get(group.all_gather(group.all_reduce(x))))

    with hpccoll.ProcessGroup(hpccoll.init().comm, config) as group:
        thread = threading.Thread(target=make_calls, args=[group])
        thread.start()
        thread.join()
    assert [(result == group.size).all() for result in results] == [True] * 4
    assert gpu.driver.contexts <= {2, 3}


@on_routes("ipc")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("cuIpcGetMemHandle", "rank 1 cannot export its memory: cuIpcGetMemHandle failed"),
        ("cuIpcOpenMemHandle_v2", "rank 1 cannot read the memory of rank 0"),
        ("cuIpcOpenEventHandle", "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"),
        ("dropped writes", "rank 1 does not see what rank 0 has written"),
        ("no answer", "within 0.2 s"),
    ],
)
def test_all_ranks_fall_back_if_one_pair_fails(gpu, route, monkeypatch, fault, reason):
    with monkeypatch.context() as patch:
        if hpccoll.init().rank == 1:
            patch.setattr(gpu.driver, "failing", {fault: "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"})
            patch.setattr(gpu.driver, "drops_peers_writes", fault == "dropped writes")
            if fault == "no answer":
                patch.setattr(cuda_ipc, "TEST_SECONDS", 0.2)
                patch.setattr(gpu.driver, "slow_streams", {None: 60})
                gpu.driver.eagerness = 0
        group = new_group(cuda_aware=False)
    with group:
        x = group.empty(COUNT, np.float32, device="cuda")
        x[...] = gpu.put(whole_numbers(group.rank, COUNT))
        assert_array_equal(gpu.get(group.all_reduce(x)), total(group.size, COUNT))
        assert reason in str(group.explain("all_reduce", x))


@on_routes("ipc")
def test_a_window_that_will_not_open_is_staged(gpu, group, monkeypatch):
    if group.rank == 1:
        monkeypatch.setattr(gpu.driver, "failing", {"cuIpcOpenMemHandle_v2": "CUDA_ERROR_UNKNOWN"})
    x = group.empty(COUNT, np.float32, device="cuda")
    x[...] = gpu.put(whole_numbers(group.rank, COUNT))
    assert_array_equal(gpu.get(group.all_reduce(x, algorithm="two_shot")), total(group.size, COUNT))


@on_routes("ipc", "staged")
def test_a_failure_of_the_driver_is_named_on_all_ranks(gpu, route, monkeypatch):
    group = new_group(shared_memory=route == "ipc", cuda_aware=False)
    x = group.all_reduce(gpu.put(np.ones(COUNT, np.float32)), algorithm="ring")
    if group.rank == 1:
        monkeypatch.setattr(gpu.driver, "failing", {"cuLaunchKernel": "CUDA_ERROR_LAUNCH_FAILED"})
    with pytest.raises(hpccoll.GroupBrokenError, match="CUDA_ERROR_LAUNCH_FAILED on rank 1"):
        group.all_reduce(x, algorithm="ring")
    hpccoll.init().barrier()


def test_one_unaware_rank_makes_all_stage(gpu, monkeypatch):
    world = hpccoll.init()
    x = gpu.put(np.ones(4, np.float32))
    for unaware_rank, route in ((None, "CUDA-aware MPI"), (1, "pinned memory")):
        monkeypatch.setattr(links, "mpi_is_cuda_aware", lambda r=unaware_rank: world.rank != r)
        with new_group(shared_memory=False) as group:
            assert route in str(group.explain("all_reduce", x))
    with pytest.raises(hpccoll.ConfigError, match="cuda_aware is true, but this MPI says"):
        new_group(cuda_aware=True)


@pytest.mark.parametrize("visible", [1, 2, 8])
def test_each_rank_takes_its_own_gpu(gpu, monkeypatch, visible):
    monkeypatch.setattr(gpu.driver, "device_count", visible)
    world = hpccoll.init(device="cuda")
    assert launchers.launcher_local_rank() == world.local_rank
    assert gpu.driver.current_device() == world.local_rank % visible
    monkeypatch.undo()
    hpccoll.init(device="cuda")
