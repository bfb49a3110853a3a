"""Collectives on pickled objects."""

import pickle
import threading

import numpy as np
import pytest

from hpccoll.group.calls.objects import OPENING_BYTES
from support.calls import assert_usable

pytestmark = pytest.mark.mpi


def objects_of(rank):
    large = np.random.default_rng(rank).bytes(3_000_000 if rank == 0 else rank)
    return [None, rank, {"rank": [rank] * rank}, "", large]


def test_objects_of_any_size(group):
    everyones = [objects_of(rank) for rank in range(group.size)]
    for index, objects in enumerate(map(list, zip(*everyones, strict=True))):
        own, root = objects[group.rank], -(index + 1) % group.size
        assert group.all_gather_object(own) == objects
        assert group.gather_object(own, root=root) == (objects if group.rank == root else None)
        assert group.broadcast_object(own, root=root) == objects[root]
        assert group.broadcast_object(own) == objects[0]


def test_pickles_that_just_fit_the_opening_message_or_just_do_not(group):
    overhead = len(pickle.dumps(bytes(OPENING_BYTES), pickle.HIGHEST_PROTOCOL)) - OPENING_BYTES
    for excess in (-1, 0, 1):
        content = np.random.default_rng(0).bytes(OPENING_BYTES - overhead + excess)
        assert group.broadcast_object(content if group.rank == 0 else None) == content


def test_an_array_arrives_writable(world):
    assert all(array.flags.writeable for array in world.all_gather_object(np.ones(1000)))


@pytest.mark.parametrize("unpicklable", [lambda: None, threading.Lock()], ids=["lambda", "lock"])
def test_what_cannot_be_pickled_is_refused_where_it_would_be_sent(world, unpicklable):
    for call in (world.all_gather_object, world.gather_object):
        with pytest.raises(TypeError, match="obj cannot be pickled"):
            call(unpicklable)
    assert world.broadcast_object(unpicklable if world.rank else "fine") == "fine"
    assert_usable(world)


def test_a_bad_root_is_refused(world):
    for call in (world.broadcast_object, world.gather_object):
        with pytest.raises(ValueError, match="root"):
            call(1, root=world.size)
    assert_usable(world)
