"""Times the planning of one rank's call in a group of 100,000, in seconds of CPU. No launch:

python benchmarks/planning.py
"""

import time

from hpccoll.cli.explain import equal_nodes, float32_task, protocol_on
from hpccoll.config import CollectiveConfig
from hpccoll.planning.assembler import AssembledProgram, assemble
from hpccoll.planning.selection import Selector
from hpccoll.schedules.collectives import COLLECTIVES
from hpccoll.schedules.hierarchical.levels import Nodes
from hpccoll.schedules.steps import Position

RANKS = 100_000
RANKS_PER_NODE = (8, 1)
SIZES = (8, 2**20, 2**30)


def plan(collective: str, nbytes: int, nodes: Nodes, rank: int) -> AssembledProgram:
    """Selection, schedule, placement and assembly, with nothing remembered from earlier calls."""
    algorithm = Selector(CollectiveConfig(), nodes).select(collective, nbytes, on_device=False)
    task = float32_task(algorithm, Position(rank, len(nodes) * len(nodes[0])))
    node = nodes[rank // len(nodes[0])]
    edges = {peer: index for index, peer in enumerate(node) if peer != rank}
    return assemble(task, protocol_on(nodes, task), edges)


def seconds_to_plan(collective: str, nbytes: int, nodes: Nodes, rank: int) -> float:
    start = time.process_time()
    plan(collective, nbytes, nodes, rank)
    return time.process_time() - start


def main() -> None:
    layouts = [equal_nodes(RANKS // count, count) for count in RANKS_PER_NODE]
    print("Seconds of CPU under auto: the worst of the first and last rank, and of three sizes")
    print("| collective |", " | ".join(f"{len(n)} nodes of {len(n[0])}" for n in layouts), "|")
    print("|---" * (1 + len(layouts)) + "|")
    for collective in COLLECTIVES:
        plan(collective, 8, equal_nodes(2, 2), rank=0)  # loads the kernels
        sizes = [0] if collective == "all_to_all" else SIZES
        calls = [(nbytes, rank) for nbytes in sizes for rank in (0, RANKS - 1)]
        worst = [
            max(seconds_to_plan(collective, nbytes, nodes, rank) for nbytes, rank in calls)
            for nodes in layouts
        ]
        print(f"| {collective} |", " | ".join(f"{each:.3f}" for each in worst), "|", flush=True)


if __name__ == "__main__":
    main()
