"""The checks of a running MPI job, in order. All ranks take part, and rank 0 prints."""

import socket
from collections.abc import Iterable
from dataclasses import replace

from mpi4py import MPI

from hpccoll.bootstrap import topology
from hpccoll.cli.doctor import all_reduce, gpus, library, memory, placement, settings
from hpccoll.cli.doctor.deadline import deadline
from hpccoll.cli.doctor.findings import Finding, Findings, describe_error, failure, ok
from hpccoll.cli.doctor.report import Host, Report
from hpccoll.config import CollectiveConfig
from hpccoll.errors import ConfigError
from hpccoll.runtime import scheduler
from hpccoll.transport.shm.node import is_true_anywhere

STUCK_REMEDY = (
    "Look for a node that is down, a firewall between the nodes, or an MPI that picked the wrong "
    "network interface. On a slow or crowded machine, raise --timeout."
)
ERROR_REMEDY = "Mend what the error names. If a package is at fault, reinstall it."


class Examination:
    def __init__(self, report: Report, seconds: float) -> None:
        self._report = report
        self._seconds = seconds
        self._comm = MPI.COMM_WORLD
        self._config = CollectiveConfig()

    def run(self, software: Findings, bad_launch: Finding | None) -> int:
        self._step("launch", self._meet(bad_launch))
        self._step("software", software)
        self._step("MPI", library.check_library())
        self._step("threads", library.check_threads())
        self._step("nodes", placement.check_nodes(self._report.hosts))
        self._step("placement", placement.check_cores(self._node_cores))
        self._step("config", self._check_config())
        self._step("shared memory", memory.check_sharing(self._node_comm, self._config))
        self._step("single copy", memory.check_single_copy(self._node_comm, self._config))
        self._step("CUDA-aware", library.check_cuda_awareness(self._config))
        self._step("GPUs", self._check_gpus())
        self._step("compile cache", settings.check_cache())
        # The group gives up before the doctor does, because it can say who is missing.
        config = replace(self._config, timeout=self._seconds / 2, warn_after=None)
        self._step("all-reduce", all_reduce.check(self._comm, config))
        self._node_comm.Free()
        return self._report.finish() if self._comm.rank == 0 else 0

    def _step(self, topic: str, check: Iterable[Finding]) -> None:
        """Checks are generators, so their work happens here, under the deadline."""
        findings: list[Finding] = []

        def say_it_is_stuck() -> None:
            text = f"rank {self._comm.rank} could not finish this step in {self._seconds:g} s"
            self._report.add(topic, [[*findings, failure(text, STUCK_REMEDY)]])
            self._report.finish()

        with deadline(self._seconds, self._comm.rank, say_it_is_stuck):
            try:
                findings.extend(check)
            except Exception as error:
                findings.append(failure(describe_error(error), ERROR_REMEDY))
            everyones = self._comm.gather(findings)
            if everyones is not None:
                self._report.add(topic, everyones)
            self._comm.Barrier()  # the next deadline then starts at the same time everywhere

    def _meet(self, bad_launch: Finding | None) -> Findings:
        if bad_launch:
            yield bad_launch
        comm = self._comm
        member = topology.introduce(comm, None, 0)
        names, self._members = zip(*comm.allgather((socket.gethostname(), member)), strict=True)
        real = topology.arrange(self._members, comm.rank, CollectiveConfig(), None)
        self._report.hosts = [Host(names[ranks[0]], ranks) for ranks in real.nodes]
        self._node_cores = [self._members[rank].cores for rank in real.local.ranks]
        self._node_comm = MPI.Intracomm(comm.Split(real.node_of[comm.rank], comm.rank))

    def _check_config(self) -> Findings:
        config, findings = settings.read_config()
        yield from findings
        problems = list(self._misfits(config, self._comm.bcast(config)))
        yield from problems
        if not is_true_anywhere(self._comm, config is None or bool(problems)) and config:
            self._config = config
        else:
            yield ok("the checks below use the defaults instead")

    def _misfits(self, own: CollectiveConfig | None, first: CollectiveConfig | None) -> Findings:
        if own is None:
            return
        if first is not None and own != first:
            yield settings.disagreement(own, first)
        if own.progress_thread and not scheduler.allows_threads():
            remedy = "Turn progress_thread off, or see the remedy under threads."
            yield failure("progress_thread needs MPI_THREAD_MULTIPLE", remedy)
        try:
            topology.arrange(self._members, self._comm.rank, own, None)
        except ConfigError as error:
            yield failure(str(error), "Unset num_devices and num_nodes, or launch that layout.")

    def _check_gpus(self) -> Findings:
        sight = gpus.look()
        yield from gpus.check(sight, self._node_comm.allgather(sight))
