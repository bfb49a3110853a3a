"""Finds out what a group has to move data with. What one rank lacks, all do without."""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.transport.mpi.library import mpi_is_cuda_aware
from hpccoll.transport.shm.fifos import Fifos, bytes_per_rank
from hpccoll.transport.shm.node import Node, share


class Links(NamedTuple):
    """The same on every rank."""

    shared_memory: bool
    single_copy: bool
    mpi: bool
    cuda_aware: bool
    largest_node: int = 1

    def describe(self, on_device: bool) -> str:
        if on_device:
            return "CUDA-aware MPI" if self.cuda_aware else "MPI, staged through pinned memory"
        shared = "shared memory with single copy" if self.single_copy else "shared memory"
        names = [shared] * self.shared_memory + ["MPI point-to-point"] * self.mpi
        return ", and ".join(names) or "none"


def connect(
    comm: MPI.Intracomm, node: Node, config: CollectiveConfig
) -> tuple[Fifos | None, Links]:
    local_size = len(node.ranks)
    is_alone = local_size == 1 or not config.shared_memory
    single_copy = config.shared_memory and node.allows_single_copy()
    cuda_aware = mpi_is_cuda_aware() if config.cuda_aware is None else config.cuda_aware
    facts = np.array([not is_alone, not single_copy, not cuda_aware, local_size])
    comm.Allreduce(MPI.IN_PLACE, facts, MPI.MAX)
    some_have_company, some_cannot_copy, some_are_unaware, largest_node = facts.tolist()
    cuda_aware = not some_are_unaware

    memory = share(comm, node, bytes_per_rank(local_size)) if some_have_company else None
    if memory is None:
        return None, Links(False, False, mpi=comm.size > 1, cuda_aware=cuda_aware)
    links = Links(True, not some_cannot_copy, local_size < comm.size, cuda_aware, largest_node)
    return Fifos(memory, node, comm.rank), links
