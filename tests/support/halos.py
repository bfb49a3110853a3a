"""What a halo exchange must give, worked out from the whole array with `numpy.pad`."""

import numpy as np

UNTOUCHED = 100  # plus the rank, so that a neighbour's ghosts cannot pass for this rank's


def before_and_after(mesh, rank, whole, width, periodic, corners=True):
    """Return this rank's block with unfilled ghosts, and with filled ones."""
    fill = UNTOUCHED + rank
    trailing = [(0, 0)] * (whole.ndim - len(width))
    padded, window, block = whole, [], whole
    for axis, (size, at) in enumerate(zip(mesh.shape.values(), mesh.coords.values(), strict=True)):
        pads = [(width[axis],) * 2 if each == axis else (0, 0) for each in range(whole.ndim)]
        mode = {"mode": "wrap"} if periodic[axis] else {"constant_values": fill}
        padded = np.pad(padded, pads, **mode)
        parts = np.array_split(block, size, axis)
        block = parts[at]
        start = sum(part.shape[axis] for part in parts[:at])
        window.append(slice(start, start + block.shape[axis] + 2 * width[axis]))
    before = np.pad(block, [(each, each) for each in width] + trailing, constant_values=fill)
    after = padded[tuple(window)].copy()
    if not corners:
        indices = np.indices(after.shape[: len(width)])
        axes = zip(indices, width, after.shape, strict=False)
        after[sum((at < w) | (at >= length - w) for at, w, length in axes) > 1] = fill
    return before, after


def random_case(rng, mesh, dtypes):
    """Return whole arrays, and the settings of a halo that fits their uneven blocks."""
    sizes = np.array(list(mesh.shape.values()))
    width = rng.integers(0, 3, len(sizes))
    grid = (sizes * np.maximum(width, 1) + rng.integers(0, 6, len(sizes))).tolist()
    wholes = []
    for _ in range(rng.integers(1, 4)):
        trailing = [(), (), (3,), (2, 2), (0,)][rng.integers(5)]
        values = rng.integers(0, UNTOUCHED, (*grid, *trailing))
        wholes.append(values.astype(dtypes[rng.integers(len(dtypes))]))
    periodic = (rng.random(len(sizes)) < 0.5).tolist()
    return wholes, {"width": width.tolist(), "periodic": periodic, "corners": rng.random() < 0.7}
