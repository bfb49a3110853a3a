"""Times `exact_sum` and `exact_dot` against NumPy's rounded ones, which it does not all-reduce.

    mpiexec -n 2 python benchmarks/exact.py

Each cell is our time over NumPy's, so lower is better, and then our microseconds.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from typing import Any

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each rank has one core

import numpy as np
from duel import calls_per_sample, duel
from numpy.typing import NDArray

import hpccoll

SOLVER_LENGTHS = (1, 1000, 4000)


def distributions(length: int, seed: int) -> Iterator[tuple[str, NDArray[Any]]]:
    rng = np.random.default_rng(seed)
    yield "ones", np.ones(length)
    yield "uniform", rng.random(length)
    yield "normal", rng.standard_normal(length)
    yield "half zeros", np.maximum(rng.standard_normal(length), 0)
    for decades in (30, 300):
        scales = 10.0 ** rng.uniform(-decades / 2, decades / 2, length)
        yield f"{decades} decades", rng.standard_normal(length) * scales
    side = round(length ** (1 / 3))
    yield "3-D interior", rng.standard_normal((side + 2,) * 3)[1:-1, 1:-1, 1:-1]
    yield "float32", rng.standard_normal(length, np.float32)
    for short in SOLVER_LENGTHS:
        yield "normal", rng.standard_normal(short)


def cell(
    ours: Callable[..., object], theirs: Callable[..., object], arrays: list[Any], samples: int
) -> str:
    contenders = [lambda _: ours(*arrays), lambda _: theirs(*arrays)]
    exact, rounded = duel(contenders, calls=calls_per_sample(arrays[0].nbytes), samples=samples)
    return f"{exact / rounded:.2f} ({exact * 1e6:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=10**7, help="elements on each rank")
    parser.add_argument("--samples", type=int, default=21)
    options = parser.parse_args()
    world = hpccoll.init()
    if world.rank == 0:
        print("| Data | Elements | `exact_sum` / `np.sum` | `exact_dot` / `np.vdot` |")
        print("|---|---|---|---|")
    xs, ys = (distributions(options.length, 2 * world.rank + offset) for offset in (0, 1))
    for (name, x), (_, y) in zip(xs, ys, strict=True):
        sums = cell(world.exact_sum, np.sum, [x], options.samples)
        dots = cell(world.exact_dot, np.vdot, [x, y], options.samples)
        if world.rank == 0:
            print(f"| {name} | {x.size} | {sums} | {dots} |", flush=True)


if __name__ == "__main__":
    main()
