"""Every published figure: the job that makes it, and its targets."""

from typing import NamedTuple

MPIS = {"mpich": "MPICH", "openmpi": "Open MPI", "impi": "Intel MPI"}
FIRST = ("mpich",)  # for figures that do not depend on the MPI


class Target(NamedTuple):
    """For the cells of a script's own table."""

    row: str  # a pattern for the start of the row, as the script prints it
    column: str
    least: float = -float("inf")
    most: float = float("inf")


class Figure(NamedTuple):
    command: str  # a script and its arguments
    ranks: int | None = 2  # None: it needs no launcher, or starts its own jobs
    mpis: tuple[str, ...] = tuple(MPIS)
    sampling_share: float | None = None  # of --seconds, if it saves samples by way of rounds.py
    targets: tuple[Target, ...] = ()
    heading: str = ""  # of its table, if it prints none
    cores: int | None = None  # it is held to this many, and left out if there are fewer
    needs_gpu: bool = False


class Case(NamedTuple):
    """A series of samples, with targets for its speed-up."""

    title: str
    mean: float | None = None
    worst: float | None = None


REDUCING = ("all_reduce", "reduce", "reduce_scatter", "scan")
ONLY_MOVING = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
CASES = {
    "all_reduce": Case("`all_reduce`", 2.7, 1.3),
    "reduce": Case("`reduce`", 2.7, 1.3),
    **{name: Case(f"`{name}`", 2.2, 1.2) for name in ("reduce_scatter", "scan")},
    **{name: Case(f"`{name}`", 1.6, 0.95) for name in ONLY_MOVING},
    "all_reduce_empty": Case("`all_reduce` on `empty()` arrays, from 64 KiB", 4.5, 3.0),
    **{f"{name}_empty": Case(f"`{name}` on those", 1.5, 1.0) for name in ONLY_MOVING},
    "all_reduce_no_shm": Case("`all_reduce` with `shared_memory=False`", 1.2, 0.8),
    "all_reduce_many": Case("`all_reduce_many` on 200 arrays of 1 KiB, against a loop", 5),
    "np.add": Case("`all_reduce` on `empty()` arrays against `np.add`", worst=1 / 1.1),
    "open_mpi_best": Case("`all_reduce` against Open MPI at its best", 1.5),
}
CASES_ON_SHARED_CORES = {"all_reduce": Case("`all_reduce`, six ranks on two cores", 1.0)}

_OUR_ALL_REDUCE = r"\| \S+ \| all_reduce \|"

FIGURES = {
    "host": Figure("host.py --by-distance", sampling_share=1),
    "add": Figure("peers.py --by-distance --cases np.add", mpis=FIRST, sampling_share=0.2),
    "open_mpi_best": Figure(
        "peers.py --by-distance --cases open_mpi_best", mpis=("openmpi",), sampling_share=0.5
    ),
    "six_ranks": Figure("host.py --cases all_reduce", ranks=6, sampling_share=0.1, cores=2),
    "accelerate": Figure(
        "accelerate.py",
        targets=(
            Target(r"\| Allreduce", "mean", 1.8),
            Target(r"\| (Reduce|Bcast|Allgather|Alltoall|Barrier|bcast) ", "mean", 0.9),
            Target(
                r"\| (Scan|Exscan|Reduce_scatter|Gather|Scatter|Allgatherv|Alltoallv|MINLOC)",
                "mean",
                1.5,
            ),
            Target(r"\| Alltoallw", "worst", 1.3),
            Target(r"\| allreduce", "float", 4),
            Target(r"\| allreduce", "float64", 4),
            Target(r"\| (reduce|allgather|gather|scatter)", "float", 2),
            Target(r"\| (reduce|allgather|gather|scatter)", "mean", 1.0),
            Target(r"\| (any buffer|passed on)", "worst", 0.9),
        ),
    ),
    "programs": Figure("programs.py", ranks=None, mpis=FIRST, targets=(Target("", "Speed-up", 1),)),
    "compiled": Figure(
        "compiled.py", heading="| library | 8 B | mean | worst |", targets=(Target("", "mean", 4),)
    ),
    "forms": Figure(
        "forms.py",
        targets=(Target(r"\| mean", "speed-up", 1.5), Target(r"\| worst", "speed-up", 0.8)),
    ),
    "long_forms": Figure(
        "forms.py --long",
        targets=(Target(r"\| mean", "speed-up", 1.5), Target(r"\| worst", "speed-up", 1)),
    ),
    "outstanding": Figure("outstanding.py"),
    "halo": Figure("halo.py", targets=(Target("", "worst", 1),)),
    "ghosts": Figure("ghosts.py", targets=(Target("", "mean", 1.5), Target("", "worst", 1))),
    "ghosts_set_up": Figure("ghosts.py --set-up", mpis=FIRST),
    "transfers": Figure("transfers.py", targets=(Target(r"\| shared memory", "mean", 1),)),
    "torch": Figure(
        "torch_backend.py",
        mpis=FIRST,
        targets=(
            Target(r"\| \w+ \|", "mean", 10),
            Target(r"\| \w+ \|", "worst", 2.5),
            Target(r"\| (all_reduce|\w+_single) of 8 B", "x wrapper", most=2),
            Target(r"\| 8 layers", "of Gloo's", most=0.25),
        ),
    ),
    "experts": Figure("experts.py --samples 9", targets=(Target("", "worst", 2.5),)),
    "exact": Figure(
        "exact.py --samples 9",
        mpis=FIRST,
        targets=(Target(r"\| (?!float32)[^|]+ \| \d{7,}", "`exact_sum` / `np.sum`", most=2.5),),
    ),
    "pipeline": Figure(
        "pipeline.py --steps 3", ranks=4, mpis=FIRST, targets=(Target("", "over ideal", most=10),)
    ),
    "startup": Figure("startup.py", ranks=None, mpis=FIRST),
    "two_nodes": Figure(
        "two_nodes.py --repeats 5",
        ranks=None,
        mpis=("mpich", "openmpi"),
        targets=(
            Target(_OUR_ALL_REDUCE, "x floor", most=1.12),
            Target(_OUR_ALL_REDUCE, "wire out", most=1.03),
            Target(_OUR_ALL_REDUCE, "wire back", most=1.03),
            Target(".*async", "hidden", 80),
        ),
    ),
    "pricing_error": Figure("pricing_error.py", ranks=None, mpis=FIRST),
    "auto_at_scale": Figure("auto_at_scale.py", ranks=None, mpis=FIRST),
    "planning": Figure("planning.py", ranks=None, mpis=FIRST),
    "gpu_host_cost": Figure(
        "gpu_host_cost.py",
        mpis=FIRST,
        targets=(
            Target("", "host us", most=10),
            Target(r"\| [^|]+ \| through the host", "driver calls", most=8),
        ),
    ),
    "gpu": Figure("../tests/run.py gpu", ranks=None, mpis=("openmpi",), needs_gpu=True),
}
