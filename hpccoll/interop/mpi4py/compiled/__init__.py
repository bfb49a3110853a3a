"""mpi4py's calling conventions, in Numba. Only the compile server imports this."""
