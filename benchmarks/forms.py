"""Compares the ordinary forms of a call with what an mpi4py user would write for each.

mpiexec -n 2 python benchmarks/forms.py [--long]
"""

import argparse
import array
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from duel import Contender, calls_per_sample, duel
from mpi4py import MPI

import hpccoll
from hpccoll.bootstrap.launchers import library_name
from hpccoll.config.values import parse_size

SHORT_ELEMENTS = 32
LONG_SIZES = ("64K", "1M", "16M", "64M")

Form = tuple[str, Contender, list[Contender]]  # hpccoll's call, and the ways to make it in mpi4py


class Field(np.ndarray):
    pass


def random_array(*shape: int) -> np.ndarray:
    return np.random.default_rng(MPI.COMM_WORLD.rank).random(shape)


def reductions(group: hpccoll.ProcessGroup) -> Iterator[Form]:
    """They take the maximum, so that calls in place can be repeated."""
    comm, x, y = group.comm, random_array(SHORT_ELEMENTS), np.empty(SHORT_ELEMENTS)
    arrays: dict[str, Any] = {
        "an array": x,
        "a subclass": x.view(Field),
        "an `array.array`": array.array("d", x),
    }
    if importlib.util.find_spec("torch"):
        arrays["a tensor"] = importlib.import_module("torch").tensor(x)
    for name, a in arrays.items():
        yield (
            f"`all_reduce` of {name}",
            lambda _, a=a: group.all_reduce(a, "max"),
            [lambda _, a=a: comm.Allreduce(MPI.IN_PLACE, a, MPI.MAX)],
        )
    yield (
        "`all_reduce` of a float",
        lambda _: group.all_reduce(0.5),
        [lambda _: comm.allreduce(0.5)],
    )
    yield (
        "`all_reduce`, async",
        lambda _: group.all_reduce(x, "max", async_op=True).wait(),
        [lambda _: comm.Iallreduce(MPI.IN_PLACE, x, MPI.MAX).Wait()],
    )
    plan, request = group.plan("all_reduce", x, out=y), comm.Allreduce_init(x, y)
    yield (
        "`plan.start`",
        lambda _: plan.start().wait(),
        [lambda _: (request.Start(), request.Wait())],
    )
    yield (
        "`reduce`",
        lambda n: group.reduce(x, root=n % 2, out=y),
        [lambda n: comm.Reduce(x, y, root=n % 2)],
    )
    request.Free()
    parts = [random_array(SHORT_ELEMENTS) for _ in range(4)]

    def ours_queued(_: int) -> None:
        for work in [group.all_reduce(part, "max", async_op=True) for part in parts]:
            work.wait()

    def theirs_queued(_: int) -> None:
        MPI.Request.Waitall([comm.Iallreduce(MPI.IN_PLACE, part, MPI.MAX) for part in parts])

    yield "four of `all_reduce`, async", ours_queued, [theirs_queued]
    yield (
        "`all_reduce_many` of four",
        lambda _: group.all_reduce_many(parts, "max"),
        [lambda _: [comm.Allreduce(MPI.IN_PLACE, part, MPI.MAX) for part in parts]],
    )
    yield "`broadcast`", lambda n: group.broadcast(x, root=n % 2), [lambda n: comm.Bcast(x, n % 2)]
    yield "`scan`", lambda _: group.scan(x, out=y), [lambda _: comm.Scan(x, y)]
    yield "`barrier`", lambda _: group.barrier(), [lambda _: comm.Barrier()]


def rows(group: hpccoll.ProcessGroup) -> Iterator[Form]:
    comm, rank, counts = group.comm, group.rank, [20, 12]
    whole, out = random_array(sum(counts)), np.empty(sum(counts))
    own, half = random_array(counts[rank]), random_array(sum(counts) // 2)

    def gather_unknown(_: int) -> None:
        lengths = np.empty(2, np.int64)
        comm.Allgather(np.array([len(own)]), lengths)
        comm.Allgatherv(own, [np.empty(lengths.sum()), lengths])

    yield (
        "`all_gather`",
        lambda _: group.all_gather(half),
        [lambda _: comm.Allgather(half, np.empty(32))],
    )
    yield (
        "`all_gather` with counts",
        lambda _: group.all_gather(own, counts=counts, out=out),
        [lambda _: comm.Allgatherv(own, [out, counts])],
    )
    yield (
        '`all_gather` with `"auto"`',
        lambda _: group.all_gather(own, counts="auto"),
        [gather_unknown],
    )
    yield (
        "`all_gather`, async",
        lambda _: group.all_gather(half, out=out, async_op=True).wait(),
        [lambda _: comm.Iallgather(half, out).Wait()],
    )
    yield (
        "`gather` with counts",
        lambda n: group.gather(own, root=n % 2, counts=counts, out=out),
        [lambda n: comm.Gatherv(own, [out, counts], n % 2)],
    )
    yield (
        "`scatter`",
        lambda n: group.scatter(whole, root=n % 2, out=half),
        [lambda n: comm.Scatter(whole, half, n % 2)],
    )
    yield (
        "`reduce_scatter` with counts",
        lambda _: group.reduce_scatter(whole, counts=counts, out=own),
        [lambda _: comm.Reduce_scatter(whole, own, counts)],
    )
    received = [counts[rank]] * 2
    pieces = np.empty(sum(received))
    yield (
        "`all_to_all` with counts",
        lambda _: group.all_to_all(whole, send_counts=counts, recv_counts=received, out=pieces),
        [lambda _: comm.Alltoallv([whole, counts], [pieces, received])],
    )


def objects(group: hpccoll.ProcessGroup) -> Iterator[Form]:
    comm, state = group.comm, {"step": 3, "losses": [0.5] * 20}
    yield (
        "`broadcast_object`",
        lambda n: group.broadcast_object(state, root=n % 2),
        [lambda n: comm.bcast(state, n % 2)],
    )
    yield (
        "`all_gather_object`",
        lambda _: group.all_gather_object(state),
        [lambda _: comm.allgather(state)],
    )


def messages(group: hpccoll.ProcessGroup) -> Iterator[Form]:
    comm, peer, x, y = (
        group.comm,
        1 - group.rank,
        random_array(SHORT_ELEMENTS),
        np.empty(SHORT_ELEMENTS),
    )
    column = random_array(SHORT_ELEMENTS, 2)[:, 0]

    def ours_started(_: int) -> None:
        for work in (group.recv(y, peer, async_op=True), group.send(x, peer, async_op=True)):
            work.wait()

    yield (
        "`sendrecv`",
        lambda _: group.sendrecv(x, peer, y, peer),
        [lambda _: comm.Sendrecv(x, peer, recvbuf=y, source=peer)],
    )
    yield (
        "`sendrecv` of a column",
        lambda _: group.sendrecv(column, peer, y, peer),
        [lambda _: comm.Sendrecv(column.copy(), peer, recvbuf=y, source=peer)],
    )
    yield (
        "`sendrecv` into a new array",
        lambda _: group.sendrecv(x, peer, None, peer),
        [lambda _: comm.sendrecv(x, peer, source=peer)],
    )
    yield (
        "`recv` and `send`, async",
        ours_started,
        [lambda _: MPI.Request.Waitall([comm.Irecv(y, peer), comm.Isend(x, peer)])],
    )


def strided(group: hpccoll.ProcessGroup, elements: int) -> Iterator[Form]:
    comm, column = group.comm, random_array(elements, 2)[:, 0]

    def reduce_packed(_: int) -> None:
        packed = column.copy()
        comm.Allreduce(MPI.IN_PLACE, packed, MPI.MAX)
        column[:] = packed

    yield "`all_reduce` of a column", lambda _: group.all_reduce(column, "max"), [reduce_packed]

    height = 2 ** (elements.bit_length() // 2)
    width = elements // height
    x, out = random_array(height, width), np.empty((2 * height, width // 2))
    halves = [
        MPI.DOUBLE.Create_subarray(x.shape, (height, width // 2), (0, start)).Commit()
        for start in (0, width // 2)
    ]
    sent = [x, ([1, 1], [0, 0]), halves]
    received = [out, ([elements // 2] * 2, [0, out.nbytes // 2]), [MPI.DOUBLE] * 2]
    yield (
        "a transpose",
        lambda _: group.all_to_all(x, split_axis=1, concat_axis=0, out=out),
        [
            lambda _: comm.Alltoall(x.reshape(height, 2, -1).swapaxes(0, 1).copy(), out),
            lambda _: comm.Alltoallw(sent, received),
        ],
    )


def report(forms: Iterator[Form], nbytes: int, suffix: str, speedups: list[float]) -> None:
    for name, ours, peers in forms:
        seconds, *others = duel([ours, *peers], calls=calls_per_sample(nbytes))
        speedups.append(min(others) / seconds)
        say(f"| {name}{suffix} | {speedups[-1]:.2f} ({seconds * 1e6:.2f}) |")


def say(line: str) -> None:
    if MPI.COMM_WORLD.rank == 0:
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="strided arrays of up to 64 MiB")
    is_long, group, speedups = parser.parse_args().long, hpccoll.init(), list[float]()
    say(f"{library_name()}: speed-up (hpccoll's microseconds)\n| form | speed-up |")
    if is_long:
        for size in LONG_SIZES:
            nbytes = parse_size(size)
            report(strided(group, nbytes // np.float64().nbytes), nbytes, f", {size}", speedups)
    else:
        kinds: list[Callable[[hpccoll.ProcessGroup], Iterator[Form]]] = [
            reductions,
            rows,
            objects,
            messages,
        ]
        for forms in [*(kind(group) for kind in kinds), strided(group, SHORT_ELEMENTS)]:
            report(forms, SHORT_ELEMENTS * np.float64().nbytes, "", speedups)
    say(f"| mean | {statistics.geometric_mean(speedups):.2f} |\n| worst | {min(speedups):.2f} |")


if __name__ == "__main__":
    main()
