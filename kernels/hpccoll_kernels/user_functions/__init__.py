"""A user's function, as it is at one moment, and made ready for Numba later.

Numba reads globals and closures when it compiles, which is long after an op has been made.
"""
