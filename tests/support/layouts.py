"""Ways to hold the same elements in memory. Each function returns a new array."""

import numpy as np


def plain(values):
    return values.copy()


def strided(values):
    return np.stack([values, values], axis=-1)[..., 1]


def reversed_axes(values):
    return np.flip(np.flip(values).copy())


def fortran(values):
    return values.copy(order="F")


def byte_swapped(values):
    if values.dtype.name == "bfloat16":  # it has no other byte order
        return values.copy()
    return values.astype(values.dtype.newbyteorder())


def unaligned(values):
    memory = np.empty(values.nbytes + 1, np.uint8)
    array = np.ndarray(values.shape, values.dtype, memory, offset=1)
    array[...] = values
    return array


LAYOUTS = (plain, strided, reversed_axes, fortran, byte_swapped, unaligned)
