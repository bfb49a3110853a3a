"""Take the 3-D Fourier transform of a grid that is divided into slabs, and invert it.

    mpiexec -n 3 python examples/fft.py

Each rank transforms the two axes that it holds whole. A distributed transpose then makes the third
axis whole. It fails unless the result is that of `numpy.fft.fftn`.
"""

import sys

import numpy as np

import hpccoll

GRID = (23, 17, 10)  # few numbers of ranks divide the first two evenly
TOLERANCE = 1e-10


def forward(slab, world):
    """Take a slab of axis 0, and return the spectrum's slab of axis 1."""
    planes = np.fft.fftn(slab, axes=(1, 2))
    return np.fft.fft(world.all_to_all(planes, split_axis=1, concat_axis=0), axis=0)


def backward(spectrum, world):
    lines = np.fft.ifft(spectrum, axis=0)
    return np.fft.ifftn(world.all_to_all(lines, split_axis=0, concat_axis=1), axes=(1, 2))


def main():
    world = hpccoll.init()
    real, imaginary = np.random.default_rng(0).normal(size=(2, *GRID))
    whole = real + 1j * imaginary  # only to check against: the transform needs just the slab
    slab = np.array_split(whole, world.size)[world.rank]
    expected = np.array_split(np.fft.fftn(whole), world.size, axis=1)[world.rank]

    spectrum = forward(slab, world)
    differences = (spectrum - expected, backward(spectrum, world) - slab)
    errors = world.all_reduce(np.array([np.abs(d).max(initial=0) for d in differences]), "max")
    if world.rank == 0:
        print(f"error {errors[0]:.1e} against numpy.fft.fftn, and {errors[1]:.1e} after inverting")
    if not errors.max() <= TOLERANCE:
        sys.exit("the transform is wrong")


if __name__ == "__main__":
    main()
