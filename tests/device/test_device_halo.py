"""Halo exchanges on device arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpccoll import Ghosts, Mesh
from support.halos import before_and_after, random_case

pytestmark = pytest.mark.mpi


def test_random_halos_match_the_padded_whole(gpu, group):
    rng = np.random.default_rng(0)
    with Mesh(group, {"y": -1, "x": -1}) as mesh:
        for index in range(8):
            wholes, settings = random_case(rng, mesh, [np.float64, np.float32, np.int8])
            cases = [before_and_after(mesh, group.rank, whole, **settings) for whole in wholes]
            fields = [gpu.put(before) for before, _ in cases]
            plan = mesh.halo(fields, **settings)
            assert (plan.run() if index % 2 else plan.start().wait()) is fields
            for field, (_, after) in zip(fields, cases, strict=True):
                assert_array_equal(gpu.get(field), after, strict=True)
        with pytest.raises(TypeError, match="all be host arrays"):
            mesh.halo([gpu.put(np.zeros((4, 4))), np.zeros((4, 4))])


def test_a_run_sees_the_work_queued_before_it(gpu, group):
    whole = np.random.default_rng(0).random((3 * group.size, 4))
    with Mesh(group, {"x": -1}) as mesh:
        before, after = before_and_after(mesh, group.rank, whole, [1], [True])
        u = gpu.put(np.zeros_like(before))
        plan = mesh.halo(u, periodic=True)
        with gpu.slowly_writing(u, before):
            plan.run()
        assert_array_equal(gpu.get(u), after)


@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.complex64])
def test_ghost_rows_are_filled_and_accumulated(gpu, group, dtype):
    whole = np.random.default_rng(0).integers(99, size=(5 * group.size, 3)).astype(dtype)
    needed = np.random.default_rng(1).integers(len(whole), size=(group.size, 8))
    own, wanted = np.arange(5) + 5 * group.rank, needed[group.rank]
    x = gpu.put(np.zeros((13, 3), dtype))
    ghosts = Ghosts(group, own, wanted)
    fill, back = ghosts.halo(x), ghosts.halo(x, accumulate="sum")
    with gpu.slowly_writing(x, np.pad(whole[own], [(0, 8), (0, 0)])):
        fill.run()
    assert_array_equal(gpu.get(x), whole[[*own, *wanted]])
    back.start().wait()
    copies = 1 + np.bincount(needed.ravel(), minlength=len(whole))
    assert_array_equal(gpu.get(x), [*(whole * copies[:, np.newaxis])[own], *whole[wanted]])
