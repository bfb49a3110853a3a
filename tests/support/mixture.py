"""A mixture of experts on one process, in plain torch, for hpccoll.experts to be compared with."""

import math
from collections import Counter

import torch
from torch.nn import functional


def expert(flat, params, x):
    inputs, hidden, outputs = params.input_dim, params.hidden_dim, params.output_dim
    w1, b1, w2, b2 = flat.split([inputs * hidden, hidden, hidden * outputs, outputs])
    activation = getattr(functional, params.activation)
    return activation(x @ w1.view(inputs, hidden) + b1) @ w2.view(hidden, outputs) + b2


def route(config, matrix, tokens):
    """Return the indices, before any is dropped, the weights and the two losses."""
    experts, k, count = config.num_experts, config.num_experts_per_token, len(tokens)
    logits = tokens @ matrix
    best, indices = logits.topk(k)
    if count == 0:
        return indices, best, logits.sum(), logits.sum()
    counts = torch.bincount(indices.flatten(), minlength=experts)
    balance = experts / (k * count**2) * (counts * logits.softmax(1).sum(0)).sum()
    z = logits.logsumexp(1).square().mean()
    losses = config.load_balance_loss_coeff * balance, config.router_z_loss_coeff * z
    weights = best.softmax(1) if k > 1 else logits.softmax(1).gather(1, indices)
    return indices, weights, *losses


def within_capacity(config, indices):
    if config.capacity_factor is None:
        return indices
    count, k = indices.shape
    capacity = math.ceil(config.capacity_factor * count * k / config.num_experts)
    kept, taken = indices.clone(), Counter()
    for token, choices in enumerate(indices.tolist()):
        for choice, expert_id in enumerate(choices):
            taken[expert_id] += 1
            if taken[expert_id] > capacity:
                kept[token, choice] = -1
    return kept


def mix(flats, params, tokens, indices, weights):
    """Run every expert on every token, and mask what was not chosen."""
    return sum(
        (weights * (indices == expert_id)).sum(1, keepdim=True) * expert(flat, params, tokens)
        for expert_id, flat in enumerate(flats)
    )
