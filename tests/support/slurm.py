"""A private SLURM cluster on the two nodes of `support.two_nodes`.

Its daemons and commands all run inside the nodes, whose only network is the link between them, and
keep their files in one scratch folder. No system service or configuration is used.

    with private_slurm() as cluster:
        job = cluster.sbatch("-N2", "script.sbatch")
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from support import launch
from support.two_nodes import PRIVATE_FOLDER, Rig, RigUnavailableError, two_nodes

PACKAGE_OF_TOOL = {
    "munged": "munge",
    "sbatch": "slurm-wlm",
    "slurmctld": "slurm-wlm",
    "slurmd": "slurm-wlm",
}
CPUS_PER_NODE = 4  # declared, whatever the machine has
KEY_BYTES = 128
START_SECONDS = 60
JOB_SECONDS = 180
POLL_SECONDS = 0.1

CONFIGURATION = """\
ClusterName=hpccoll
SlurmctldHost={controller.name}({controller.address})
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
TmpFS={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=5
{nodes}
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster(NamedTuple):
    rig: Rig
    folder: Path

    def run(self, *words, env=None, timeout=JOB_SECONDS):
        """Run a command on the first node, as if it were the login node."""
        command = self.rig.nodes[0].command(*words)
        return launch.run(command, env=self._environment() | (env or {}), timeout=timeout)

    def sbatch(self, *arguments, env=None):
        """Submit a job and wait for it. Return its status and the output files' text."""
        files = Path(tempfile.mkdtemp(dir=self.folder))
        stdout, stderr = files / "stdout", files / "stderr"
        options = ["--wait", f"--chdir={files}", f"--output={stdout}", f"--error={stderr}"]
        try:
            submission = self.run("sbatch", *options, *arguments, env=env)
        except launch.JobError as error:
            self.run("scancel", "--me")
            raise launch.JobError(f"{error}\n{_text(stdout)}\n{_text(stderr)}") from None
        return launch.job_of(submission.status, _text(stdout), _text(stderr) + submission.stderr)

    @contextlib.contextmanager
    def submitted(self, output, *arguments, env=None):
        """Submit a job without waiting, and yield its number. It is cancelled afterwards."""
        output.touch()
        submission = self.run("sbatch", "--parsable", f"--output={output}", *arguments, env=env)
        assert submission.status == 0, submission
        number = submission.stdout.strip()
        try:
            yield number
        finally:
            self.run("scancel", number)

    def state_of(self, number):
        options = ["--noheader", "--states=all", "--format=%T", f"--jobs={number}"]
        return self.run("squeue", *options).stdout.strip()

    def processes(self):
        return set().union(*(node.processes() for node in self.rig.nodes))

    def _environment(self):
        # Each node has fewer cores than tasks.
        mpi = launch.ALWAYS | launch.WHEN_OVERSUBSCRIBED | self.rig.mpi_environment()
        return mpi | {"SLURM_CONF": str(self.folder / "slurm.conf"), "TMPDIR": PRIVATE_FOLDER}


@contextlib.contextmanager
def private_slurm():
    """Yield a `Cluster` whose nodes are idle, or raise `RigUnavailableError`."""
    _require_tools()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster = Cluster(stack.enter_context(two_nodes()), folder)
        _write_configuration(cluster)
        first = cluster.rig.nodes[0]
        configuration = folder / "slurm.conf"

        stack.enter_context(_daemon(cluster, first, "munged", *_munged_options(folder)))
        _wait_until(cluster, (folder / "munge.socket").exists)
        stack.enter_context(_daemon(cluster, first, "slurmctld", "-D", "-f", configuration))
        for node in cluster.rig.nodes:
            options = ["-D", "-f", configuration, "-N", node.name]
            stack.enter_context(_daemon(cluster, node, "slurmd", *options))
        _wait_until(cluster, lambda: _is_idle(cluster))
        yield cluster


def _require_tools():
    for tool, package in PACKAGE_OF_TOOL.items():
        if shutil.which(tool) is None:
            raise RigUnavailableError(f"SLURM needs `{tool}`, from the package {package}")
    if os.geteuid() != 0:
        raise RigUnavailableError("SLURM's daemons need root")


def _write_configuration(cluster):
    folder, nodes = cluster.folder, cluster.rig.nodes
    lines = [f"NodeName={node.name} NodeAddr={node.address} CPUs={CPUS_PER_NODE}" for node in nodes]
    text = CONFIGURATION.format(controller=nodes[0], folder=folder, nodes="\n".join(lines))
    (folder / "slurm.conf").write_text(text)
    # No cgroup is made, but the plugin for version 2 would ask systemd for one.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(mode=0o600)
    (folder / "munge.key").write_bytes(os.urandom(KEY_BYTES))
    for name in ("state", *(node.name for node in nodes)):
        (folder / name).mkdir()


def _munged_options(folder):
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    # Forced, since it wants a socket that every user can reach, and the folder is root's alone.
    return ["--foreground", "--force", f"--socket={folder}/munge.socket", *files]


@contextlib.contextmanager
def _daemon(cluster, node, program, *options):
    with (cluster.folder / f"{program}-{node.name}.log").open("w") as log:
        daemon = subprocess.Popen(
            node.command(program, *options),
            env=os.environ | {"SLURM_CONF": str(cluster.folder / "slurm.conf")},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield
    finally:
        daemon.kill()  # it has nothing worth saving, and the rig ends what it has started
        daemon.wait()


def _is_idle(cluster):
    options = ["--Node", "--partition=all", "--format=%t"]
    states = cluster.run("sinfo", "--noheader", *options, timeout=START_SECONDS)
    return states.stdout.split() == ["idle"] * len(cluster.rig.nodes)


def _wait_until(cluster, is_ready):
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            logs = [f"--- {log.name}\n{_text(log)}" for log in cluster.folder.glob("*.log")]
            raise launch.JobError("\n".join(["SLURM did not start", *logs]))
        time.sleep(POLL_SECONDS)


def _text(path):
    return path.read_text(errors="replace") if path.exists() else ""
