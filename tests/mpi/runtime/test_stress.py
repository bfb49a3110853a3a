"""Thousands of mixed calls, with ranks that differ in timing, layout and the order of waits."""

import pytest
from mpi4py import MPI

from support.stress import stress

pytestmark = pytest.mark.mpi


def test_mixed_calls_on_overlapping_groups(group):
    stress(group, calls=1000, seed=1)


@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="needs MPI_THREAD_MULTIPLE")
def test_mixed_calls_with_a_progress_thread(new_group):
    with new_group(progress_thread=True) as group:
        stress(group, calls=500, seed=2)
