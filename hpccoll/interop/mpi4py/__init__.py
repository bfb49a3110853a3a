"""Interposes on mpi4py's collectives."""
