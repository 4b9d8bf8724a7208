"""`make gpu-check`, on the CPU at a tiny shape."""

import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.services


def gpu_check(*arguments):
    command = ["make", "--silent", "gpu-check", f"ARGS={' '.join(arguments)}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


def test_it_checks_each_part_against_plain_transformers_and_prints_its_figures():
    done = gpu_check("--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    errors = dict(re.findall(r"^(Sampler|Learner|Engine|Merge) +(\S+) .*iB .*iB$", done.stdout, re.M))
    assert len(errors) == 4 and all(float(error) < 1e-3 for error in errors.values())
    assert re.search(r"A step is [\d.]+x as fast.*\nThe learner reaches \d+% of", done.stdout)
    assert re.search(
        r"gradients are 0.0e.00 from.*\nThey were moved out [1-9]\d* times, and came back whole", done.stdout
    )
    assert "Skipped, since --ranks was not given: several ranks, NCCL" in done.stdout


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_it_checks_each_card_and_a_replica_in_each_layout():
    done = gpu_check("--cpu", "--ranks", "2", "--only-several", "--vllm", "infra/vllm-on-cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^Card 1: (.*\n)+Sampler .*\nLearner ", done.stdout, re.M)
    figures = r"^(\w+)\. .*\n  The update is (\S+) from.*\n  The ranks hold (.*) of the weights"
    layouts = re.findall(figures, done.stdout, re.M)
    assert [(name, shares) for name, _, shares in layouts] == [
        ("Replicated", "100%, 100%"),
        ("Sharded", "50%, 50%"),
        ("Samplers", "100%"),
    ]
    assert all(float(error) < 1e-4 for _, error, _ in layouts)
    assert "Skipped: NCCL" in done.stdout


@pytest.mark.long
def test_it_checks_the_families_that_take_other_paths():
    done = gpu_check("--cpu", "--families", "phi4-mini", "gemma4", "qwen3.5", "gpt-oss")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"on the (\w+) path\n.*\nSampler .*\nLearner ", done.stdout) == ["fast", *["general"] * 3]
