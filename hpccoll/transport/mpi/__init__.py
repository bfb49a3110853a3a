"""The link over MPI's point-to-point calls."""
