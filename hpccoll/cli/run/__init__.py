"""`hpccoll run`: runs an unedited mpi4py program with an accelerated MPI.COMM_WORLD."""
