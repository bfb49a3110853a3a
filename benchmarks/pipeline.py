"""Times a step of each schedule against its ideal, with stages that sleep.

mpiexec -n 4 python benchmarks/pipeline.py

With m microbatches and c chunks on each of p ranks, a rank is busy for 2mc passes, and the ideal
step adds (p - 1) / mc of that. A sleep lasts a little longer than it is asked to, which counts
against the pipeline here.
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import hpccoll
from hpccoll.pipeline import Pipeline

PASS_SECONDS = 0.010
CHUNKS = {"gpipe": 1, "1f1b": 1, "interleaved": 2}


class Sleeper:
    def forward(self, x: Any) -> tuple[Any, None]:
        time.sleep(PASS_SECONDS)
        return x, None

    def backward(self, saved: None, grad_y: Any) -> Any:
        time.sleep(PASS_SECONDS)
        return grad_y


def step_seconds(world: hpccoll.ProcessGroup, pipeline: Pipeline, batch: Any) -> float:
    world.barrier()
    start = time.perf_counter()
    pipeline.step(batch, batch)
    return world.all_reduce(time.perf_counter() - start, "max")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--microbatches", type=int, nargs="+", default=[4, 8, 10, 16])
    parser.add_argument("--bytes", type=int, default=65536, help="of one activation")
    parser.add_argument("--steps", type=int, default=5, help="to take the median of")
    arguments = parser.parse_args()
    world = hpccoll.init()
    if world.rank == 0:
        print(f"{world.size} ranks, activations of {arguments.bytes} B")
        print("schedule     chunks  microbatches  ideal ms  step ms  over ideal")

    for name, chunks in CHUNKS.items():
        for microbatches in arguments.microbatches:
            batch = np.ones((microbatches, arguments.bytes // 4), np.float32)
            stages = [Sleeper() for _ in range(chunks)]
            with Pipeline(
                stages, world, microbatches=microbatches, schedule=name, loss=lambda y, _: (0.0, y)
            ) as pipeline:
                pipeline.step(batch, batch)  # compiles, and builds the schedule
                samples = [step_seconds(world, pipeline, batch) for _ in range(arguments.steps)]
            busy = 2 * microbatches * chunks * PASS_SECONDS
            ideal = busy * (1 + (world.size - 1) / (microbatches * chunks))
            seconds = statistics.median(samples)
            if world.rank == 0:
                print(
                    f"{name:12} {chunks:6} {microbatches:13} {ideal * 1e3:9.1f} "
                    f"{seconds * 1e3:8.1f} {seconds / ideal - 1:11.1%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
