"""The reuse of host arrays between dispatches."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

from hpccoll.experts import memory

ROWS, WIDTH, FLOAT = 512, 1024, np.dtype(np.float32)


def torch_view(array):
    return pytest.importorskip("torch").from_numpy(array[1:])


VIEWS = [
    lambda array: array[1:].T,
    lambda array: array.view(np.recarray)[1:].view(np.ndarray)[1:],
    lambda array: np.frombuffer(array[1:].data, np.uint8)[1:],
    lambda array: np.from_dlpack(array)[1:],
    memoryview,
    torch_view,
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_block_is_reused_only_once_no_view_is_left(view):
    blocks = memory.Pool()
    array, address = blocks.empty(ROWS, WIDTH, FLOAT)[:2]
    assert array.ctypes.data == address
    assert address % memory.ALIGNMENT == 0
    survivor = view(array)
    del array
    other, other_address = blocks.empty(ROWS, WIDTH, FLOAT)[:2]
    assert other_address != address
    del survivor
    assert blocks.empty(ROWS + 1, WIDTH, FLOAT).address == address
    assert other.flags.writeable


def test_copies_do_not_return_the_block():
    blocks = memory.Pool()
    array, address = blocks.empty(ROWS, WIDTH, FLOAT)[:2]
    copy.deepcopy(array)
    pickle.loads(pickle.dumps(array))
    assert blocks.empty(ROWS, WIDTH, FLOAT).address != address


def test_results_that_are_kept_do_not_push_out_a_block_in_steady_use():
    blocks = memory.Pool()
    storage = blocks.empty(ROWS, WIDTH, FLOAT).array.base
    results = []
    for _ in range(2 * memory.MOST_KEPT_BLOCKS):
        message = blocks.empty(ROWS, WIDTH, FLOAT)
        assert message.array.base is storage
        results.append(blocks.empty(ROWS, WIDTH, FLOAT))
        del message
    assert len({rows.address for rows in results}) == len(results)


@pytest.mark.parametrize("nbytes", [4 << 20, 100 << 20, 300 << 20])
def test_little_is_kept(nbytes):
    blocks = memory.Pool()
    count = 12 if nbytes == 4 << 20 else 3
    tracemalloc.start()
    arrays = [blocks.empty(1, nbytes // FLOAT.itemsize, FLOAT) for _ in range(count)]
    del arrays
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept <= min(
        memory.MOST_KEPT_BYTES, (memory.MOST_KEPT_BLOCKS + 1) * nbytes * memory.HEADROOM
    )
