"""Two nodes on one machine, which MPI can join only through a network link.

Each has its own network namespace, host name, /etc/hosts, /dev/shm and half of the cores. Nothing
is changed outside the namespaces, so any number of rigs can be up at once.

    with two_nodes(shaped=True) as rig, rig.placing(ROUND_ROBIN):
        job = launch.mpiexec(ROUND_ROBIN.ranks, "program.py")
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from support import launch, node_keeper

SSH_STAND_IN = Path(__file__).with_name("enter_node")
PACKAGE_OF_TOOL = {
    "hostname": "hostname",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "taskset": "util-linux",
    "tc": "iproute2",
}
COMMAND_SECONDS = 30

INTERFACE = "v0"
ADDRESSES = ("10.0.0.1", "10.0.0.2")
PREFIX_BITS = 24
SHAPED_BITS_PER_SECOND = 10**9
SHAPING = f"tbf rate {SHAPED_BITS_PER_SECOND}bit burst 256kb latency 20ms"
# The kernel may take a second to report the link, and UCX ignores an interface until then.
WAIT_FOR_CARRIER = f"until grep -qx up /sys/class/net/{INTERFACE}/operstate; do sleep 0.02; done"
PRIVATE_FOLDER = "/dev/shm"  # goes with its node, so a job that is killed leaves no files


class RigUnavailableError(Exception):
    """This machine lacks the rights, the tools or the MPI. The message says which."""


class Placement(NamedTuple):
    """Ranks are dealt to the nodes in rounds, of which each node takes its share."""

    name: str
    shares: tuple[int, int]
    rounds: int = 1

    @property
    def node_of(self):
        """The node of each rank, in rank order."""
        first, second = self.shares
        return ([0] * first + [1] * second) * self.rounds

    @property
    def ranks(self):
        return len(self.node_of)


BLOCK = Placement("block", (2, 2))
ROUND_ROBIN = Placement("round-robin", (1, 1), rounds=2)
UNEVEN = Placement("uneven", (3, 1))


class Node(NamedTuple):
    keeper_pid: int
    address: str

    @property
    def name(self):
        return f"node-{self.keeper_pid}"

    def command(self, *words):
        """Return a command line that runs `words` here. What it starts ends with the rig."""
        return [str(SSH_STAND_IN), "--exec", self.name, *map(str, words)]

    def run(self, *words):
        return launch.run(self.command(*words), timeout=COMMAND_SECONDS)

    def processes(self):
        """Return the ids of all that is running here."""
        return node_keeper.processes_in(node_keeper.network_namespace(self.keeper_pid))


class Rig(NamedTuple):
    nodes: tuple[Node, Node]

    def placing(self, placement):
        """Return a context in which `support.launch` and `support.jobs` start jobs on the rig."""
        flags, environment = _launch_recipe()(self.nodes, placement)
        launcher = self.nodes[0].command("mpiexec", *flags)
        environment |= {"HPCCOLL_TEST_MPIEXEC": shlex.join(launcher), "TMPDIR": PRIVATE_FOLDER}
        return mock.patch.dict(os.environ, environment)

    def mpi_environment(self):
        """Return the variables that make MPI use the link, for jobs that are started otherwise."""
        _, environment = _launch_recipe()(self.nodes, BLOCK)
        return environment

    def bytes_sent(self):
        """Return what each node has sent to the other so far."""
        return bytes_on_link(self.nodes[0].keeper_pid)


def bytes_on_link(pid="self"):
    """Return the bytes sent and received by a process's node. Ranks may call it too."""
    received_column, sent_column = 0, 8
    for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines():
        interface, _, counters = line.partition(":")
        if interface.strip() == INTERFACE:
            columns = counters.split()
            return int(columns[sent_column]), int(columns[received_column])
    raise LookupError(f"process {pid} is not on a node of the rig")


@contextlib.contextmanager
def two_nodes(*, shaped=False):
    """Yield a `Rig`, or raise `RigUnavailableError`. `shaped` limits each direction to 1 Gbit/s."""
    _require_tools()
    _launch_recipe()
    with contextlib.ExitStack() as stack:
        nodes = tuple(
            Node(stack.enter_context(_keeper(cores)), address)
            for cores, address in zip(_halves_of_cores(), ADDRESSES, strict=True)
        )
        first, second = nodes
        far_end = f"peer name {INTERFACE} netns {second.keeper_pid}"
        _set_up(first, [f"ip link add {INTERFACE} type veth {far_end}"])
        for node in nodes:
            _set_up(node, [*_identity_steps(node, nodes), *_network_steps(node, shaped)])
        for node in nodes:
            _set_up(node, [WAIT_FOR_CARRIER])
        yield Rig(nodes)


def _require_tools():
    for tool, package in PACKAGE_OF_TOOL.items():
        if shutil.which(tool) is None:
            raise RigUnavailableError(f"two nodes need `{tool}`, from the package {package}")


def _halves_of_cores():
    """Ranks see only their own node's ranks, so on shared cores they would not know to yield."""
    cores = sorted(os.sched_getaffinity(0))
    middle = len(cores) // 2
    return cores[:middle] or cores, cores[middle:]


@contextlib.contextmanager
def _keeper(cores):
    keeper = subprocess.Popen(
        [sys.executable, "-I", node_keeper.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # it must outlive a signal to its owner's process group
    )
    try:
        answer = keeper.stdout.readline().strip()
        if answer != node_keeper.READY:
            raise RigUnavailableError(answer)
        os.sched_setaffinity(keeper.pid, cores)
        yield keeper.pid
    finally:
        keeper.communicate(timeout=COMMAND_SECONDS)


def _identity_steps(node, nodes):
    hosts = ["127.0.0.1 localhost", *(f"{each.address} {each.name}" for each in nodes)]
    return [
        "mount --make-rprivate /",  # first, or the mounts below could spread to the machine
        "mount -t sysfs sysfs /sys",  # UCX finds the interfaces there
        f"mount -t tmpfs tmpfs {PRIVATE_FOLDER}",
        f"printf '%s\\n' {shlex.join(hosts)} > {PRIVATE_FOLDER}/hosts",
        f"mount --bind {PRIVATE_FOLDER}/hosts /etc/hosts",
        f"hostname {node.name}",
    ]


def _network_steps(node, shaped):
    steps = [
        "ip link set lo up",
        f"ip address add {node.address}/{PREFIX_BITS} dev {INTERFACE}",
        f"ip link set {INTERFACE} up",
    ]
    if shaped:
        steps.append(f"tc qdisc add dev {INTERFACE} root {SHAPING}")
    return steps


def _set_up(node, steps):
    outcome = node.run("sh", "-c", " && ".join(steps))
    if outcome.status != 0:
        raise RigUnavailableError(f"a node could not be set up: {outcome.stderr.strip()}")


@functools.cache
def _launch_recipe():
    try:
        version = launch.run(["mpiexec", "--version"], timeout=COMMAND_SECONDS).stdout
    except FileNotFoundError:
        version = ""
    if "HYDRA" in version:
        return _mpich_recipe
    if "Open MPI" in version:
        return _open_mpi_recipe
    raise RigUnavailableError("two nodes need the mpiexec of MPICH or Open MPI")


def _mpich_recipe(nodes, placement):
    # One round, which MPICH repeats: it would take a host that is named twice for two nodes.
    shares = zip(nodes, placement.shares, strict=True)
    hosts = ",".join(f"{node.name}:{share}" for node, share in shares)
    flags = ["-launcher", "rsh", "-launcher-exec", str(SSH_STAND_IN)]
    flags += ["-iface", INTERFACE, "-hosts", hosts]
    # UCX would otherwise find that the nodes share a kernel, and bypass the link.
    return flags, {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": INTERFACE}


def _open_mpi_recipe(nodes, placement):
    hosts = ",".join(nodes[node].name for node in placement.node_of)
    flags = ["--prtemca", "plm_ssh_agent", str(SSH_STAND_IN)]
    flags += ["--host", hosts, "--map-by", "seq", "--bind-to", "none"]
    environment = {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm,tcp",
        "OMPI_MCA_btl_tcp_if_include": INTERFACE,
    }
    return flags, environment
