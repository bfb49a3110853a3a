"""Sums and dot products without rounding, in fixed point, on the CPU and on CUDA GPUs.

A kernel adds its terms to a `tally`: integer limbs that span every exponent. Integer addition is
associative, so tallies can be added in any order, and the total is rounded once at the end.
"""
