"""Groups and plans inside `@numba.njit`. It is imported when Numba first asks for one's type."""
