"""Fine-tune distilgpt2 with its layers split over the ranks.

    pip install torch transformers
    mpiexec -n 3 python examples/pipeline_finetuning.py

The batches are padded dicts, and the output layer is tied to the embedding. Each update adds up
two batches, and clips. The job fails unless the losses and the gradients' norms are those of one
process running transformers.
"""

import argparse
import math
import sys

import numpy as np
import torch
import transformers
from torch import nn

import hpccoll
from hpccoll.parallel import clip_grad_norm_
from hpccoll.pipeline import Pipeline

MODEL = "distilbert/distilgpt2"
TEXTS = [
    [
        "A barrier returns once every rank has called it, and not a moment sooner.",
        "Ranks count from zero.",
        "A broadcast copies the root's array to all the other ranks.",
        "Sums commute.",
    ],
    [
        "Latency matters.",
        "A ring passes each block to the next rank, until all of them have seen it.",
        "A gather joins the ranks' rows.",
    ],
]
PADDING = -100  # the label that torch's losses ignore
MICROBATCHES = 3
LEARNING_RATE = 1e-4
MAX_NORM = 1.0
TOLERANCE = 5e-4


class Stage(nn.Module):
    """A rank's blocks. The first rank also embeds the tokens, and the last gives the logits."""

    def __init__(self, model, group):
        super().__init__()
        body = model.transformer
        own = np.array_split(np.arange(len(body.h)), group.size)[group.rank]
        self.blocks = nn.ModuleList(body.h[index] for index in own.tolist())
        is_first, is_last = group.rank == 0, group.rank == group.size - 1
        self.words = body.wte if is_first else None
        self.positions = body.wpe if is_first else None
        self.head = nn.Sequential(body.ln_f, model.lm_head) if is_last else None
        self.tied = {"embedding": body.wte.weight} if is_first or is_last else {}

    def forward(self, batch):
        is_real = batch["attention_mask"].bool()
        length = is_real.shape[1]
        if self.words is None:
            hidden = batch["hidden"]
        else:
            hidden = self.words(batch["input_ids"]) + self.positions(torch.arange(length))
        is_visible = is_real[:, None, None, :] & torch.ones(length, length, dtype=torch.bool).tril()
        for block in self.blocks:
            hidden = block(hidden, attention_mask=is_visible)
        if self.head is None:
            return {"hidden": hidden, "attention_mask": is_real}
        return self.head(hidden)


def next_token_loss(logits, batch):
    return nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    )


def predicted_tokens(batch):
    """What `next_token_loss` divides by."""
    return (batch["labels"][:, 1:] != PADDING).sum()


def train(model, batches, updates, step, clip):
    """Yield each update's losses and norm, and at last a validation loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for _ in range(updates):
        optimizer.zero_grad()
        yield from map(step, batches)
        yield float(clip(model.parameters(), MAX_NORM))
        optimizer.step()
    with torch.no_grad():
        yield step(batches[0])


def train_in_pipeline(batches, updates, world):
    stage = Stage(load_model(), world)
    options = {"loss": next_token_loss, "loss_weight": predicted_tokens, "tied": stage.tied}
    with Pipeline(stage, world, microbatches=MICROBATCHES, **options) as pipeline:
        return list(train(stage, batches, updates, lambda b: pipeline.step(b, b), clip_grad_norm_))


def train_alone(batches, updates):
    model = load_model()

    def step(batch):
        loss = model(**batch).loss
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    return list(train(model, batches, updates, step, nn.utils.clip_grad_norm_))


def load_model():
    # It comes in eval mode, without the dropout that would make the two runs differ.
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")


def load_batches():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batches = [tokenizer(texts, padding=True, return_tensors="pt") for texts in TEXTS]
    for batch in batches:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, PADDING)
    return batches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=3, help="how many steps the optimiser takes")
    updates = parser.parse_args().updates
    torch.set_num_threads(1)  # the ranks share the cores
    transformers.logging.disable_progress_bar()

    world = hpccoll.init()
    batches = load_batches()
    results = train_in_pipeline(batches, updates, world)
    if world.rank == 0:
        expected = train_alone(batches, updates)
        pairs = zip(results, expected, strict=True)
        if not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
            sys.exit(f"the losses and norms are {results}, but one process has {expected}")
        print(f"The loss fell from {results[0]:.4f} to {results[-1]:.4f}, as on one process.")


if __name__ == "__main__":
    main()
