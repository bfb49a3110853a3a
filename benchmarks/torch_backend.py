"""Compares `hpccoll.torch` with Gloo on loopback, both through torch.distributed.

mpiexec -n 2 python benchmarks/torch_backend.py

"collectives" gives speed-ups. "wrapper" sets an 8-byte call beside the same call on a backend that
does nothing. "ddp" gives the time that communication adds to a step, over a hook that does nothing.
"""

import argparse
import os

import torch
import torch.distributed as dist
from duel import calls_per_sample, duel, print_row
from speedups import SIZES, markdown_row, markdown_table
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

import hpccoll.torch
from hpccoll.config.values import parse_size

COLLECTIVES = (
    "all_reduce",
    "all_gather_single",
    "reduce_scatter_single",
    "all_gather",
    "reduce_scatter",
)
LAYERS = 8
WIDTH = 1024
ROWS = 32


class IdleGroup(dist.ProcessGroup):
    """It leaves only the time of torch's own wrappers."""

    def allreduce(self, *_arguments):
        return None

    all_gather_single = reduce_scatter_single = allgather = reduce_scatter = allreduce


class Case:
    """A collective whose whole, gathered or not yet scattered, has `nbytes`."""

    def __init__(self, name: str, nbytes: int) -> None:
        size = dist.get_world_size()
        block = max(nbytes // (size * torch.float32.itemsize), 1)
        whole, own = torch.empty(size * block), torch.empty(block)
        blocks = whole if name.endswith("_single") else list(whole.chunk(size))
        if name == "all_reduce":
            self.arguments, self.input, self.output = [whole], whole, whole
        elif name.startswith("all_gather"):
            self.arguments, self.input, self.output = [blocks, own], own, whole
        else:
            self.arguments, self.input, self.output = [own, blocks], whole, own
        self.call = getattr(dist, name)
        self.values = torch.randn_like(self.input)

    def refill(self) -> None:
        self.input.copy_(self.values)

    def on(self, group: dist.ProcessGroup | None):
        call, arguments = self.call, self.arguments
        return lambda _number: call(*arguments, group=group)

    def result_on(self, group: dist.ProcessGroup | None) -> torch.Tensor:
        self.output.zero_()
        self.refill()
        self.on(group)(0)
        return self.output.clone()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def time_collectives(gloo: dist.ProcessGroup, samples: int) -> None:
    say("\nSpeed-up over Gloo (hpccoll's microseconds)\n")
    say(markdown_table(["call", *SIZES, "mean", "worst"], []))
    for name in COLLECTIVES:
        pairs = []
        for nbytes in map(parse_size, SIZES):
            case, calls = Case(name, nbytes), calls_per_sample(nbytes)
            torch.testing.assert_close(case.result_on(None), case.result_on(gloo))
            contenders = [case.on(None), case.on(gloo)]
            pairs.append(duel(contenders, calls=calls, samples=samples, prepare=case.refill))
        print_row(name, pairs)


def time_wrapper(_gloo: dist.ProcessGroup, samples: int) -> None:
    say("\nAn 8-byte call\n")
    say(markdown_table(["8 B", "hpccoll us", "wrapper us", "x wrapper"], []))
    idle, nbytes = IdleGroup(dist.get_rank(), dist.get_world_size()), parse_size(SIZES[0])
    for name in COLLECTIVES:
        case, calls = Case(name, nbytes), calls_per_sample(nbytes)
        contenders = [case.on(dist.group.WORLD), case.on(idle)]
        ours, wrapper = duel(contenders, calls=calls, samples=samples, prepare=case.refill)
        figures = (ours * 1e6, wrapper * 1e6, ours / wrapper)
        say(markdown_row([f"{name} of 8 B", *(f"{figure:.2f}" for figure in figures)]))


def new_model(group: dist.ProcessGroup | None) -> DistributedDataParallel:
    torch.manual_seed(0)
    layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    return DistributedDataParallel(layers, process_group=group)


def time_ddp(gloo: dist.ProcessGroup, samples: int) -> None:
    inputs = torch.randn(ROWS, WIDTH)
    ours, theirs, silent = models = [new_model(None), new_model(gloo), new_model(None)]
    silent.register_comm_hook(None, noop_hook)

    def step_of(model: DistributedDataParallel):
        def step(_number: int) -> None:
            model.zero_grad(set_to_none=False)
            model(inputs).square().mean().backward()

        return step

    *steps, alone = duel(list(map(step_of, models)), samples=samples)
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)
    added, added_by_gloo = (seconds - alone for seconds in steps)
    figures = (alone * 1e3, added * 1e3, added_by_gloo * 1e3, added / added_by_gloo)
    heading = ["DDP", "step ms", "hpccoll adds ms", "Gloo adds ms", "of Gloo's"]
    row = [f"{LAYERS} layers of {WIDTH} x {WIDTH}", *(f"{figure:.2f}" for figure in figures)]
    say("\n" + markdown_table(heading, [row]))


CASES = {"collectives": time_collectives, "wrapper": time_wrapper, "ddp": time_ddp}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--samples", type=int, default=21)
    options = parser.parse_args()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun does
    hpccoll.torch.init_process_group()
    if hpccoll.torch.group_of().num_nodes != 1:
        raise SystemExit("this needs all ranks on one node")
    gloo = dist.new_group(backend="gloo")
    for name in options.cases:
        torch.manual_seed(dist.get_rank())
        CASES[name](gloo, options.samples)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
