"""Diffuse a field in a periodic box with mpi4py-fft, which transposes it by `Alltoallw`.

    mpiexec -n 4 python examples/pencil_fft.py --points 64

It fails unless the result is what `numpy.fft` gives on one process.
"""

import argparse
import hashlib
import sys

import numpy as np
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray

DIFFUSION = 1e-4  # times the length of a step
TOLERANCE = 1e-10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=32, help="along each edge")
    parser.add_argument("--steps", type=int, default=100)
    settings = parser.parse_args()
    world, shape = MPI.COMM_WORLD, (settings.points,) * 3

    start = np.random.default_rng(0).normal(size=shape).astype(complex)
    waves = np.fft.fftfreq(settings.points, 1 / settings.points)
    decay = np.exp(-DIFFUSION * sum(k**2 for k in np.ix_(waves, waves, waves)))

    # Plans that FFTW has timed would round differently from run to run.
    fft = PFFT(world, shape, dtype=complex, planner_effort="FFTW_ESTIMATE")
    own, own_decay = fft.local_slice(False), decay[fft.local_slice(True)]
    field = newDistArray(fft, False)
    field[...] = start[own]
    for _ in range(settings.steps):
        fft.backward(fft.forward(field) * own_decay, field)
    fft.destroy()

    expected = np.fft.ifftn(np.fft.fftn(start) * decay**settings.steps)[own]
    error = world.allreduce(np.abs(field - expected).max(), MPI.MAX)
    digests = world.gather(hashlib.sha256(field.tobytes()).digest())
    if world.rank == 0:
        print(f"error {error:.1e}, digest {hashlib.sha256(b''.join(digests)).hexdigest()[:16]}")
    if not error < TOLERANCE:
        sys.exit("that is not NumPy's result")


if __name__ == "__main__":
    main()
