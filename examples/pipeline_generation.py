"""Greedy generation with distilgpt2, its layers split over the ranks.

    pip install torch transformers
    mpiexec -n 3 python examples/pipeline_generation.py

The job fails unless the tokens are those of one process running transformers.
"""

import argparse
from typing import Any

import numpy as np
import torch
import transformers

import hpccoll
from hpccoll.pipeline import Pipeline, broadcast_from_last_pipeline_stage

MODEL = "distilbert/distilgpt2"
PROMPTS = [
    "The fastest computer in the world is",
    "Once upon a time there was a",
    "The capital of France is known for",
]
MICROBATCHES = 2


class Stage(torch.nn.Module):
    """A rank's blocks. The first rank also embeds the tokens, and the last picks the next ones."""

    def __init__(self, model: Any, group: hpccoll.ProcessGroup) -> None:
        super().__init__()
        body = model.transformer
        own = np.array_split(np.arange(len(body.h)), group.size)[group.rank]
        self.blocks = torch.nn.ModuleList(body.h[index] for index in own.tolist())
        is_first, is_last = group.rank == 0, group.rank == group.size - 1
        self.words = body.wte if is_first else None
        self.positions = body.wpe if is_first else None
        self.head = torch.nn.Sequential(body.ln_f, model.lm_head) if is_last else None
        # Each microbatch has its own keys and values, which stay on this rank.
        self.caches = [transformers.DynamicCache(config=model.config) for _ in range(MICROBATCHES)]
        self.pipeline = Pipeline(self, group, microbatches=MICROBATCHES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        cache = self.caches[self.pipeline.microbatch]
        if self.words is not None:
            positions = cache.get_seq_length() + torch.arange(x.shape[1])
            x = self.words(x) + self.positions(positions)
        for block in self.blocks:
            x = block(x, cache)
        return x if self.head is None else self.head(x[:, -1]).argmax(dim=-1, keepdim=True)


def generate(pipeline: Pipeline, prompts: torch.Tensor, count: int) -> torch.Tensor:
    """The first call carries whole prompts, and each later one a token per prompt."""
    pieces = [prompts]
    for _ in range(count):
        chosen = pipeline.forward(pieces[-1])
        pieces.append(broadcast_from_last_pipeline_stage([len(prompts), 1], torch.int64, chosen))
    return torch.cat(pieces, dim=1)


def load_model() -> Any:
    # With this attention, a block that is given no mask is causal.
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="sdpa")


def generate_in_one_process(prompts: torch.Tensor, count: int) -> torch.Tensor:
    mask = torch.ones_like(prompts)
    return load_model().generate(
        prompts, attention_mask=mask, max_new_tokens=count, do_sample=False, eos_token_id=None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=20, help="how many to add to each prompt")
    count = parser.parse_args().tokens
    torch.set_num_threads(1)  # the ranks share the cores
    transformers.logging.disable_progress_bar()

    world = hpccoll.init()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    encoded = tokenizer(PROMPTS)["input_ids"]
    shortest = min(map(len, encoded))  # equal lengths need no padding
    prompts = torch.tensor([tokens[:shortest] for tokens in encoded])
    tokens = generate(Stage(load_model(), world).pipeline, prompts, count)

    if world.rank == 0:
        for text in tokenizer.batch_decode(tokens):
            print(repr(text))
        expected = generate_in_one_process(prompts, count)
        if not torch.equal(tokens, expected):
            raise AssertionError(f"one process gives {tokenizer.batch_decode(expected)}")
        print(f"{world.size} rank(s) gave the same {count} tokens per prompt as one process")


if __name__ == "__main__":
    main()
