"""Seeded routings for every rank, and what dispatching them must give, from plain loops."""

import math
from collections import Counter

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from hpccoll.experts.dispatcher import Dispatcher

EXPERTS, CHOICES, WIDTH, OUTPUT_WIDTH = 6, 3, 19, 7
LAYOUTS = {
    "blocks": lambda expert, size: (expert * size // EXPERTS,),
    "everywhere": lambda expert, size: tuple(range(size)),
    "hybrid": lambda expert, size: tuple(range(size)) if expert < 3 else (expert % size,),
    "last_rank": lambda expert, size: (size - 1,),
}
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


class Scene:
    """Choices repeat and are dropped. With an odd seed, one rank has no tokens."""

    def __init__(self, size, layout, seed, capacity_factor=None, dtype=np.float32, most_tokens=23):
        random = np.random.default_rng(seed)
        counts = random.integers(1, most_tokens + 1, size)
        if seed % 2:
            counts[random.integers(size)] = 0
        self.size, self.capacity_factor, self.dtype = size, capacity_factor, np.dtype(dtype)
        self.holders = [LAYOUTS[layout](expert, size) for expert in range(EXPERTS)]
        self.tokens = [random.normal(size=(n, WIDTH)).astype(dtype) for n in counts]
        self.indices = [random.integers(-1, EXPERTS, (n, CHOICES)) for n in counts]
        self.weights = [random.random((n, CHOICES)).astype(dtype) for n in counts]
        self.grad_y = [random.normal(size=(n, OUTPUT_WIDTH)).astype(dtype) for n in counts]

    def dispatcher(self, group):
        return Dispatcher(group, self.holders, self.capacity_factor)

    def inputs(self, rank):
        return self.tokens[rank], self.indices[rank], self.weights[rank]

    def server(self, rank, expert):
        return rank if rank in self.holders[expert] else self.holders[expert][0]

    def kept(self, rank):
        indices, taken = self.indices[rank].copy(), Counter()
        if self.capacity_factor is not None:
            capacity = math.ceil(self.capacity_factor * len(indices) * CHOICES / EXPERTS)
            for place, expert in np.ndenumerate(self.indices[rank]):
                taken[expert] += 1
                if taken[expert] > capacity:
                    indices[place] = -1
        return indices

    def batch(self, rank, expert, row_of):
        """Return `row_of(source, token, choice)` for everything that the expert gets on `rank`."""
        return [
            row_of(source, token, choice)
            for source in range(self.size)
            if self.server(source, expert) == rank
            for token, choice in np.argwhere(self.kept(source) == expert)
        ]


def apply_expert(expert, rows):
    return rows[..., expert : expert + OUTPUT_WIDTH]


def check_round_trip(group, scene, put=np.asarray, get=np.asarray):
    """Check both calls and their backward passes. `put` and `get` convert from and to NumPy."""
    rank, dispatcher = group.rank, scene.dispatcher(group)
    tokens, _, weights = (array.astype(float) for array in scene.inputs(rank))
    kept = scene.kept(rank)

    def check(result, expected, width):
        result, tolerance = get(result), TOLERANCES[scene.dtype.name]
        assert result.dtype == scene.dtype
        expected = np.array(expected, float).reshape(-1, width)
        assert result.shape == expected.shape
        assert_allclose(result.astype(float), expected, rtol=tolerance, atol=tolerance)

    batches, handle = dispatcher.dispatch(*map(put, scene.inputs(rank)))
    assert list(batches) == [e for e in range(EXPERTS) if rank in scene.holders[e]]
    for expert, rows in batches.items():
        expected = scene.batch(rank, expert, lambda source, t, _: scene.tokens[source][t].tolist())
        assert get(rows).tolist() == expected
    assert_array_equal(handle.tokens_per_expert, np.bincount(kept[kept >= 0], minlength=EXPERTS))
    assert handle.tokens_dropped == (kept != scene.indices[rank]).sum()

    y, grad_weights = np.zeros((len(tokens), OUTPUT_WIDTH)), np.zeros(kept.shape)
    for token, choice in np.argwhere(kept >= 0):
        output = apply_expert(kept[token, choice], tokens[token])
        y[token] += weights[token, choice] * output
        grad_weights[token, choice] = output @ scene.grad_y[rank][token].astype(float)
    outputs = {expert: put(apply_expert(expert, get(rows))) for expert, rows in batches.items()}
    check(dispatcher.combine(outputs, handle), y, OUTPUT_WIDTH)

    def grad_output(source, token, choice):
        weight = float(scene.weights[source][token, choice])
        return weight * scene.grad_y[source][token].astype(float)

    gradients = dispatcher.combine_backward(put(scene.grad_y[rank]), outputs, handle)
    check(gradients[1], grad_weights, CHOICES)
    assert list(gradients[0]) == list(batches)
    for expert, rows in gradients[0].items():
        check(rows, scene.batch(rank, expert, grad_output), OUTPUT_WIDTH)
    copies = (kept >= 0).sum(axis=1, keepdims=True)
    check(dispatcher.dispatch_backward(batches, handle), tokens * copies, WIDTH)


def drive(generators):
    """Advance the generators in turn, each with a `Work` under way, and return their results."""
    results = {}
    while len(results) < len(generators):
        works = []
        for index, generator in enumerate(generators):
            try:
                works.append(next(generator))
            except StopIteration as stop:
                results.setdefault(index, stop.value)
        for work in works:
            work.wait()
    return [results[index] for index in range(len(generators))]
