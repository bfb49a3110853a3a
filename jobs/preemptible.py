"""A program that can be pre-empted at any moment, and resumes where it stopped. Copy it.

    sbatch -N2 --ntasks-per-node=4 jobs/preemptible.sbatch jobs/preemptible.py FOLDER

FOLDER is this run's own, on a file system that all nodes share.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import hpccoll

SAVE_EVERY_SECONDS = 600  # for an end that comes with no warning
ELEMENTS = 2**20

State = NDArray[np.float64]

is_signalled = False


def note_signal(*_: object) -> None:
    """Only take note: the state may be half updated, and the other ranks at another step."""
    global is_signalled
    is_signalled = True


def advance(world: hpccoll.ProcessGroup, state: State) -> None:
    """Your own step goes here."""
    state += world.all_reduce(np.ones_like(state))


def save(world: hpccoll.ProcessGroup, folder: Path, step: int, state: State) -> None:
    """Killed at any point, it leaves `latest.json` naming a step that every rank wrote whole."""
    new = folder / f"step-{step}"
    new.mkdir(parents=True, exist_ok=True)
    with (new / f"rank-{world.rank}.npy").open("wb") as file:
        np.save(file, state)
        file.flush()
        os.fsync(file.fileno())
    world.barrier()
    if world.rank == 0:
        draft = folder / "latest.draft"
        with draft.open("w") as record:
            json.dump({"step": step, "ranks": world.size}, record)
            record.flush()
            os.fsync(record.fileno())
        draft.replace(folder / "latest.json")
        for old in set(folder.glob("step-*")) - {new}:
            shutil.rmtree(old)
        print(f"saved step {step}", flush=True)
    world.barrier()  # a launcher may kill all ranks as soon as one has exited


def load(world: hpccoll.ProcessGroup, folder: Path) -> tuple[int, State]:
    record = folder / "latest.json"
    # One rank looks, since the nodes' views of a shared file system may lag.
    is_found = world.rank == 0 and record.exists()
    latest = world.broadcast_object(json.loads(record.read_text()) if is_found else None)
    if latest is None:
        return 0, np.full(ELEMENTS, float(world.rank))
    if latest["ranks"] != world.size:
        raise ValueError(f"{folder} was saved by {latest['ranks']} ranks, not {world.size}")
    return latest["step"], np.load(folder / f"step-{latest['step']}" / f"rank-{world.rank}.npy")


def requeue(world: hpccoll.ProcessGroup) -> None:
    """SLURM takes a job that exits in its grace time for finished, and would not run it again."""
    job = os.environ.get("SLURM_JOB_ID")
    if job and world.rank == 0:
        query = ["squeue", "--noheader", "--format=%T", f"--jobs={job}"]
        state = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if state.strip() in ("RUNNING", "SIGNALING"):  # not cancelled, nor already requeued
            subprocess.run(["scontrol", "requeue", job], check=False)
    world.barrier()


def main() -> int:
    parser = argparse.ArgumentParser(description="Runs steps until it is signalled, and resumes.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, note_signal)  # pre-emption, or scancel
    signal.signal(signal.SIGUSR1, note_signal)  # the time limit is near
    world = hpccoll.init()
    step, state = load(world, options.folder)
    if world.rank == 0:
        print(f"starting from step {step}", flush=True)

    next_save = time.monotonic() + SAVE_EVERY_SECONDS
    while step < options.steps:
        advance(world, state)
        step += 1
        # Signals and clocks differ between ranks, so they vote.
        votes = np.array([is_signalled, time.monotonic() > next_save])
        must_stop, is_due = world.all_reduce(votes, "lor")
        if must_stop or is_due or step == options.steps:
            save(world, options.folder, step, state)
            next_save = time.monotonic() + SAVE_EVERY_SECONDS
        if must_stop and step < options.steps:
            requeue(world)
            return os.EX_TEMPFAIL
    return os.EX_OK


if __name__ == "__main__":
    sys.exit(main())
