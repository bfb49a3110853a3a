"""A bad argument on every rank is named, changes nothing, and leaves the group usable."""

import numpy as np
import pytest
from mpi4py import MPI

from support.calls import assert_usable

pytestmark = pytest.mark.mpi


def read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


REFUSALS = {
    "read-only": (lambda g, x: g.all_reduce(read_only(x)), ValueError, "x is read-only"),
    "read-only out": (lambda g, x: g.all_reduce(x + 1, out=read_only(x)), ValueError, "out is"),
    "overlap": (lambda g, x: g.all_reduce(x[:4], out=x[2:]), ValueError, "out overlaps x"),
    "objects": (lambda g, x: g.broadcast(x.astype(object)), TypeError, "x .*Python objects"),
    "list": (lambda g, x: g.all_reduce([1, 2]), TypeError, "x must be an array"),
    "strings": (lambda g, x: g.all_reduce(np.array(["a"])), TypeError, "x has dtype"),
    "huge int": (lambda g, x: g.all_gather(2**63), ValueError, "x is .*int64"),
    "short out": (lambda g, x: g.all_reduce(x, out=x[:5].copy()), ValueError, "out has 5"),
    "out's dtype": (lambda g, x: g.all_reduce(x, out=np.ones(6)), TypeError, "out has dtype"),
    "op's name": (lambda g, x: g.all_reduce(x, "add"), ValueError, "op must be one of"),
    "op's type": (lambda g, x: g.all_reduce(x, sum), TypeError, "op must be"),
    "MPI's op": (lambda g, x: g.all_reduce(x, MPI.REPLACE), ValueError, "op is"),
    "integer mean": (lambda g, x: g.all_reduce(x, "mean"), TypeError, "op 'mean'"),
    "complex min": (lambda g, x: g.all_reduce(x * 1j, "min"), TypeError, "op 'min'"),
    "large root": (lambda g, x: g.reduce(x, root=g.size), ValueError, "root must be from"),
    "negative root": (lambda g, x: g.broadcast(x, root=-1), ValueError, "root must be from"),
    "root's type": (lambda g, x: g.broadcast(x, root=0.0), TypeError, "root must be an integer"),
    "algorithm": (lambda g, x: g.reduce(x, algorithm="two_shot"), ValueError, "algorithm"),
    "shape": (lambda g, x: g.empty((2, -1), "int8"), ValueError, "shape"),
    "empty's dtype": (lambda g, x: g.empty(2, object), TypeError, "dtype"),
    "color": (lambda g, x: g.split(-1), ValueError, "color"),
    "key": (lambda g, x: g.split(0, "a"), TypeError, "key"),
}


@pytest.mark.parametrize(("call", "error", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_call_refused_on_every_rank(world, call, error, message):
    x = np.arange(6)
    world.all_reduce(x.copy())  # gives the compiled entry a cached program that it must not take
    with pytest.raises(error, match=message):
        call(world, x)
    assert x.tolist() == list(range(6))
    assert_usable(world)
