import numpy as np
import pytest

from hpccoll.arrays.adapt import describe
from hpccoll.arrays.buffer import check_apart, check_writable
from support.layouts import LAYOUTS, plain


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_described_without_a_copy_and_only_one_is_plain(layout):
    values = np.arange(6.0).reshape(2, 3)
    x = layout(values)
    buffer = describe(x, "x")
    assert (buffer.address, buffer.strides, buffer.nbytes) == (x.ctypes.data, x.strides, 48)
    assert buffer.is_plain == (layout is plain)
    assert np.array_equal(buffer.owner, values)


def test_strides_of_axes_of_length_one_do_not_matter():
    assert describe(np.zeros((4, 3))[::4], "x").is_plain


def test_interleaved_views_may_be_x_and_out_but_a_transpose_may_not():
    square = np.zeros((2, 2))
    check_apart(describe(square[:, 0], "out"), describe(square[:, 1], "x"))
    with pytest.raises(ValueError, match="overlaps"):
        check_apart(describe(square.T, "out"), describe(square, "x"))


def test_repeated_elements_cannot_hold_a_result():
    repeated = np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,))
    with pytest.raises(ValueError, match="out repeats"):
        check_writable(describe(repeated, "out"), "out")


def test_bytes_are_read_only():
    with pytest.raises(ValueError, match="x is read-only"):
        check_writable(describe(b"abc", "x"), "x")
