"""The simulation examples, which check themselves."""

import re

import pytest

from support import launch

EXAMPLES = launch.TESTS.parent / "examples"


def output_of(name, ranks):
    job = launch.mpiexec(ranks, EXAMPLES / name, timeout=240)
    assert job.status == 0, job
    return job.stdout


@pytest.mark.slow
def test_the_poisson_solver_gives_the_same_bits_on_any_number_of_ranks():
    alone = output_of("poisson.py", 1)
    assert re.fullmatch(r"\d{3} iterations, error \S+, digest [0-9a-f]{16}\n", alone)
    for ranks in (2, 3, 4, 6):
        assert output_of("poisson.py", ranks) == alone


@pytest.mark.slow
def test_the_sparse_solver_gives_the_same_bits_on_any_number_of_ranks():
    alone = output_of("sparse_cg.py", 1)
    assert re.fullmatch(r"\d+ iterations, error \S+, digest [0-9a-f]{16}\n", alone)
    for ranks in (2, 3, 5):
        assert output_of("sparse_cg.py", ranks) == alone


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_particles_keep_their_charge(ranks):
    assert output_of("particles.py", ranks).startswith("5000 particles after 10 steps")


def test_the_slab_fft_matches_numpy():
    errors = re.findall(r"\d\.\de[-+]\d+", output_of("fft.py", 3))
    assert len(errors) == 2
    assert max(map(float, errors)) < 1e-10
