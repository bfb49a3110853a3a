"""Finds out what a group has to move data with. What one rank lacks, all do without."""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.errors import ConfigError
from hpccoll.native import cuda, linux
from hpccoll.transport.mpi.library import mpi_is_cuda_aware
from hpccoll.transport.shm.node import Fifos, Node, bytes_per_rank, share


class Links(NamedTuple):
    """The same on every rank."""

    shared_memory: bool
    single_copy: bool
    mpi: bool
    cuda_aware: bool
    largest_node: int = 1
    all_have_gpus: bool = False  # every rank has asked `init` for one
    prefers_single_copy: bool = False  # to two copies through a staging buffer, for long blocks

    def describe(self) -> str:
        shared = "shared memory (single copy allowed)" if self.single_copy else "shared memory"
        names = [shared] * self.shared_memory + ["MPI point-to-point"] * self.mpi
        return ", and ".join(names) or "none"


def connect(
    comm: MPI.Intracomm, node: Node, config: CollectiveConfig
) -> tuple[Fifos | None, Links]:
    local_size = len(node.ranks)
    is_alone = local_size == 1 or not config.shared_memory
    single_copy = config.shared_memory and node.allows_single_copy()
    is_aware = mpi_is_cuda_aware()
    lacks = [not single_copy, not is_aware, is_aware is False, not cuda.is_selected()]
    # Where cores share their cache in clusters, streaming stores beat the kernel's copy. Where all
    # share one, each line of a staging buffer crosses the chip twice, and the kernel's wins.
    prefers_staging = linux.has_split_last_level_cache()
    facts = np.array([local_size, not is_alone, prefers_staging, *lacks])
    comm.Allreduce(MPI.IN_PLACE, facts, MPI.MAX)
    largest_node, some_have_company, any_stages, *lacks = facts.tolist()
    some_cannot_copy, some_are_unaware, some_deny_awareness, some_have_no_gpu = lacks
    if config.cuda_aware and some_deny_awareness:
        raise ConfigError(
            "cuda_aware is true, but this MPI says that it cannot take GPU memory, and would "
            "crash. Leave the setting out, or switch on the MPI's own support"
        )
    cuda_aware = not some_are_unaware if config.cuda_aware is None else config.cuda_aware
    gpus = {"cuda_aware": cuda_aware, "all_have_gpus": not some_have_no_gpu}

    memory = share(comm, node, bytes_per_rank(local_size)) if some_have_company else None
    if memory is None:
        return None, Links(False, False, mpi=comm.size > 1, **gpus)
    spans_nodes = local_size < comm.size
    links = Links(True, not some_cannot_copy, spans_nodes, largest_node=largest_node, **gpus)
    return Fifos(memory, node, comm.rank), links._replace(prefers_single_copy=not any_stages)
