"""Numbers a communicator's processes as MPI.COMM_WORLD does. Local."""

from mpi4py import MPI


def world_ranks_of(comm: MPI.Comm) -> list[int]:
    """For an intercommunicator, those of its other side. Another job's are MPI.UNDEFINED."""
    group = comm.Get_remote_group() if isinstance(comm, MPI.Intercomm) else comm.Get_group()
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    group.Free()
    world.Free()
    return ranks
