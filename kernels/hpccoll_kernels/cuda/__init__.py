"""Reduction kernels for CUDA GPUs. Importing this needs neither CUDA nor Numba."""

from hpccoll_kernels.cuda.launch import check, load, reduce

__all__ = ["check", "load", "reduce"]
