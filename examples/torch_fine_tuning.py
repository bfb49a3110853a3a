"""Fine-tune distilgpt2 with torch's DDP or FSDP2, and resume on another number of ranks.

    pip install torch transformers
    mpiexec -n 2 python examples/torch_fine_tuning.py fsdp --checkpoint saved --until 2
    mpiexec -n 3 python examples/torch_fine_tuning.py fsdp --checkpoint saved --until 4

Only the import and the first line of `main` are hpccoll's. The job fails unless its losses are
those of one process that trains without a break.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import hpccoll.torch

MODEL = "distilbert/distilgpt2"
TEXTS = [
    "A ring passes each block once around all the ranks.",
    "A tree is faster for short messages.",
    "Every rank gets the same bits.",
    "Gradients are averaged while the backward pass goes on.",
    "Each rank saves its own shards.",
    "The job resumes on any number of ranks.",
]
IGNORED = -100
LEARNING_RATE = 2e-3
MOMENTUM = 0.9  # unlike Adam, SGD would show gradients that are scaled wrongly
MAX_NORM = 20.0
TOLERANCE = 1e-4


def load_batch():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
    return batch


def load_model():
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, **no_dropout).train()


def spread(model, strategy):
    if strategy == "ddp":
        return DistributedDataParallel(model)
    for block in model.transformer.h:
        fully_shard(block)
    return fully_shard(model)


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=LEARNING_RATE, momentum=MOMENTUM)


def train_step(model, optimizer, batch, rank=0, size=1):
    """Return this rank's loss. The ranks' mean is the loss per token of the whole batch."""
    tokens = (batch["labels"][:, 1:] != IGNORED).sum()
    own = {name: rows[rank::size] for name, rows in batch.items()}
    loss = model(**own, num_items_in_batch=tokens / size, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def state_of(model, optimizer, step):
    weights, momenta = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": momenta, "step": step}


def resume(model, optimizer, folder):
    """Return the number of steps already taken."""
    if not (folder / ".metadata").exists():
        return 0
    state = state_of(model, optimizer, step=0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def compare_with_one_process(losses, batch, steps):
    model = load_model()
    optimizer = new_optimizer(model)
    for step in range(steps):
        expected = train_step(model, optimizer, batch).item()
        if step not in losses:
            continue
        if not math.isclose(losses[step], expected, rel_tol=TOLERANCE):
            sys.exit(f"step {step} has the loss {losses[step]}, but one process has {expected}")
        print(f"step {step}: the loss is {losses[step]:.4f}, as on one process")


def main():
    hpccoll.torch.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save in")
    parser.add_argument("--until", type=int, default=4, help="the number of steps in all")
    options = parser.parse_args()
    if size > len(TEXTS):
        parser.error(f"there are texts for {len(TEXTS)} ranks at most")
    transformers.logging.disable_progress_bar()

    batch, model = load_batch(), spread(load_model(), options.strategy)
    optimizer = new_optimizer(model)
    first_step = resume(model, optimizer, options.checkpoint) if options.checkpoint else 0
    losses = {}
    for step in range(first_step, options.until):
        loss = train_step(model, optimizer, batch, rank, size)
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        losses[step] = loss.item()
    if options.checkpoint and losses:
        dcp.save(state_of(model, optimizer, options.until), checkpoint_id=options.checkpoint)
    dist.destroy_process_group()

    if rank == 0:
        compare_with_one_process(losses, batch, options.until)


if __name__ == "__main__":
    main()
