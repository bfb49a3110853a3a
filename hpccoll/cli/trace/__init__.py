"""`hpccoll trace`: merges what HPCCOLL_TRACE recorded. It needs no MPI."""
