"""Numba reduction kernels for CPUs and CUDA GPUs. They know nothing of MPI."""
