"""Hypothesis examples that are the same on every rank.

They are drawn before any is run. Hypothesis replays an example that fails, and a collective
cannot be replayed on one rank alone.
"""

import zlib

import hypothesis
from hypothesis import HealthCheck, Phase


def draw_examples(comm, strategy, count, seed):
    """Collective. `seed` is any text, such as the test's name."""
    examples = []

    @hypothesis.seed(zlib.crc32(seed.encode()))
    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(example):
        examples.append(example)

    if comm.rank == 0:
        collect()
    return comm.bcast(examples)
