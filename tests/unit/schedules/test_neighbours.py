"""Exchanges between neighbours, through the verifier."""

import itertools
import math

import pytest

from hpccoll.group.halo import Halo
from hpccoll.schedules.algorithms import direct
from hpccoll.schedules.steps import Position, Receive, Send, chunk
from hpccoll.schedules.verifier import ScheduleError, verify_neighbours


def exchanges(peers_by_rank):
    size = len(peers_by_rank)
    return [direct.neighbours(Position(r, size), peers) for r, peers in enumerate(peers_by_rank)]


@pytest.mark.parametrize("sizes", [(1,), (2,), (5,), (2, 2), (1, 3), (3, 4), (2, 3, 3)])
def test_the_halos_of_a_mesh_are_proved(sizes):
    mesh = dict(zip("xyz", sizes, strict=False))
    for periodic in itertools.product([False, True], repeat=len(sizes)):
        for corners in (False, True):
            halo = Halo((1,) * len(sizes), periodic, corners)
            peers = [halo.neighbours(mesh, r).keys() - {r} for r in range(math.prod(sizes))]
            assert all(peers) == (len(peers) > 1)
            verify_neighbours(exchanges(peers))


def test_a_neighbour_that_does_not_know_it_is_one():
    with pytest.raises(ScheduleError, match="rank 0, round 0: waits for rank 2"):
        verify_neighbours(exchanges([[1, 2], [0], []]))


def test_a_sender_that_could_overwrite_what_is_being_read():
    with pytest.raises(ScheduleError, match="never hears"):
        verify_neighbours([[Send(1, chunk(1))], [Receive(0, chunk(0))]])
