"""The pipeline examples, which download distilgpt2 on first use, and check themselves."""

import importlib.util
import re

import pytest

from support import launch

EXAMPLES = launch.TESTS.parent / "examples"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["torch", "transformers"])),
        reason="needs torch and transformers",
    ),
]


@pytest.mark.parametrize("ranks", [2, 3])
def test_split_layers_generate_the_tokens_of_one_process(ranks):
    job = launch.mpiexec(ranks, EXAMPLES / "pipeline_generation.py", "--tokens", 6, timeout=300)
    assert job.status == 0, job
    assert f"{ranks} rank(s) gave the same 6 tokens" in job.stdout, job


def test_split_layers_are_fine_tuned_as_on_one_process():
    job = launch.mpiexec(3, EXAMPLES / "pipeline_finetuning.py", "--updates", 2, timeout=400)
    assert job.status == 0, job
    first, last = map(float, re.findall(r"\d+\.\d+", job.stdout))
    assert last < first - 1, job
