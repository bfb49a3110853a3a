"""Reduction kernels for CUDA GPUs. Importing this needs neither CUDA nor Numba."""

from hpccoll_kernels.cuda.launch import load, reduce

__all__ = ["load", "reduce"]
