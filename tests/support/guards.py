"""Arrays with known bytes either side, which show a write that strays outside them."""

import numpy as np

GUARD_BYTES = 256
FILLER = 0xA5


class _Arena(bytearray):
    pass


def guarded(values):
    arena = _Arena(bytes([FILLER]) * (values.nbytes + 2 * GUARD_BYTES))
    array = np.ndarray(values.shape, values.dtype, arena, offset=GUARD_BYTES)
    array[...] = values
    return array


def assert_guards_intact(*arrays):
    """Arrays that `guarded` did not make are passed over."""
    for array in arrays:
        arena = getattr(array, "base", None)
        if isinstance(arena, _Arena):
            assert set(arena[:GUARD_BYTES] + arena[-GUARD_BYTES:]) == {FILLER}
