"""examples/pipeline_generation.py, which downloads distilgpt2 on first use."""

import importlib.util

import pytest

from support import launch

EXAMPLE = launch.TESTS.parent / "examples" / "pipeline_generation.py"


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["torch", "transformers"])),
    reason="needs torch and transformers",
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_split_layers_generate_the_tokens_of_one_process(ranks):
    job = launch.mpiexec(ranks, EXAMPLE, "--tokens", 6, timeout=300)
    assert job.status == 0, job
    assert f"{ranks} rank(s) gave the same 6 tokens" in job.stdout, job
