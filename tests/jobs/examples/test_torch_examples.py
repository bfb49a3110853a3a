"""The examples of `hpccoll.torch`, which check themselves against one process."""

import importlib.util
import re
import shutil

import pytest

from support import launch

EXAMPLES = launch.TESTS.parent / "examples"
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_torchs_kinds_of_parallelism_train_as_one_process_does(ranks):
    job = launch.mpiexec(ranks, EXAMPLES / "torch_parallelism.py", timeout=240)
    assert job.status == 0, job
    assert job.stdout.count("gives the parameters of one process") == 4, job


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_distilgpt2_is_saved_on_two_ranks_and_resumed_on_three(strategy, tmp_path):
    losses = []
    for ranks, steps in [(2, ["0", "1"]), (3, ["2", "3"])]:
        options = ["--checkpoint", tmp_path, "--until", len(losses) + len(steps)]
        example = EXAMPLES / "torch_fine_tuning.py"
        job = launch.mpiexec(ranks, example, strategy, *options, timeout=400)
        assert job.status == 0, job
        assert re.findall(r"step (\d+)", job.stdout) == steps, job
        losses += map(float, re.findall(r"loss is ([\d.]+)", job.stdout))
    assert losses == sorted(losses, reverse=True)
    shutil.rmtree(tmp_path)  # pytest would keep its 650 MB
