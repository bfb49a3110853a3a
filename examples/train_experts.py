"""Train a torch mixture-of-experts model with dp=2 and ep=2.

    mpiexec -n 4 python examples/train_experts.py

Every rank also trains the whole model in plain torch, and fails unless the losses agree.
"""

import copy
import math
import sys

import torch
from torch import nn

import hpccoll
from hpccoll.experts import DistributedExpertManager, ExpertParallelismConfig, Router
from hpccoll.parallel import sync_gradients

CONFIG = ExpertParallelismConfig(num_experts=6, num_experts_per_token=2)
FEATURES, WIDTH, OUTPUTS = 6, 16, 2
STEPS = 40
ROWS_PER_RANK = 32
LEARNING_RATE = 0.2
TOLERANCE = 1e-4


class Model(nn.Module):
    """All the weights, and the model as one process runs it."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.router = Router(CONFIG, WIDTH, dtype=torch.float32)
        self.experts = nn.ModuleDict(
            {
                str(id_): nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))
                for id_ in range(CONFIG.num_experts)
            }
        )
        self.head = nn.Linear(WIDTH, OUTPUTS)

    def loss(self, inputs, targets, mix):
        tokens = self.embed(inputs)
        mixed, auxiliary_loss = mix(tokens)
        return nn.functional.mse_loss(self.head(tokens + mixed), targets) + auxiliary_loss


def train_in_parallel(model, inputs, targets, mesh):
    manager = DistributedExpertManager(CONFIG, mesh["ep"])
    for expert_id, shard in manager.get_expert_sharding_map().items():
        if not shard.is_local:
            del model.experts[str(expert_id)]

    def mix(tokens):
        routing = model.router.route(tokens)
        batches, handle = manager.dispatch(tokens, routing)
        outputs = {id_: model.experts[str(id_)](rows) for id_, rows in batches.items()}
        return manager.combine(outputs, handle), routing.load_balance_loss + routing.router_z_loss

    dense = [model.router.weight, *model.embed.parameters(), *model.head.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model.loss(inputs, targets, mix)
        loss.backward()
        sync_gradients(dense, model.experts.parameters(), mesh)
        optimizer.step()
        yield mesh["dp", "ep"].all_reduce(loss.item(), "mean")


def train_alone(model, batches):
    experts, k = CONFIG.num_experts, CONFIG.num_experts_per_token

    def mix(tokens):
        logits = tokens @ model.router.weight
        best, chosen = logits.topk(k)
        weights = torch.zeros_like(logits).scatter(1, chosen, best.softmax(1))
        outputs = torch.stack([expert(tokens) for expert in model.experts.values()], 1)
        shares = torch.bincount(chosen.flatten(), minlength=experts) / chosen.numel()
        balance = CONFIG.load_balance_loss_coeff * experts * (shares @ logits.softmax(1).mean(0))
        z = CONFIG.router_z_loss_coeff * logits.logsumexp(1).square().mean()
        return (weights[..., None] * outputs).sum(1), balance + z

    optimizer = torch.optim.SGD(model.parameters(), lr=LEARNING_RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        # The balance loss is taken over one rank's tokens, so the batches stay apart.
        loss = sum(model.loss(*batch, mix) for batch in batches) / len(batches)
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    world = hpccoll.init()
    mesh = hpccoll.init_model_parallel(ep=2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Model()
    inputs = torch.randn(world.size, ROWS_PER_RANK, FEATURES)
    targets = torch.sin(inputs @ torch.randn(FEATURES, OUTPUTS) / 2)
    batches = list(zip(inputs, targets, strict=True))

    expected = list(train_alone(copy.deepcopy(model), batches))
    losses = list(train_in_parallel(model, *batches[world.rank], mesh))
    for step, (loss, wanted) in enumerate(zip(losses, expected, strict=True)):
        if not math.isclose(loss, wanted, rel_tol=TOLERANCE):
            sys.exit(f"step {step} has the loss {loss}, but one process has {wanted}")
    if world.rank == 0:
        print(f"The loss fell from {losses[0]:.6f} to {losses[-1]:.6f}, as on one process.")


if __name__ == "__main__":
    main()
