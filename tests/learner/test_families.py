"""Every family's rollouts, logprobs and gradients, against plain transformers and PEFT on one sequence at a time."""

import random
from dataclasses import replace

import pytest
import torch
from peft import PeftModel

from tests.support import families
from tunery.engine.model import load_model
from tunery.engine.sampling import SamplingParams
from tunery.learner import lora_state
from tunery.learner.grpo import Learner
from tunery.learner.recipes import advantages
from tunery.learner.supervised import SupervisedLearner
from tunery.runner.rollouts.sampler import sample
from tunery.schemas.hyperparameters import Hyperparameters

SETTINGS = Hyperparameters(recipe="grpo", lora_rank=4, lora_alpha=4, temperature=0.8, kl_coef=0.1, learning_rate=1e-12)
OPENING = random.Random(0).choices(range(256), k=families.WINDOW + 5)
# Prompts that are longer and shorter than a sliding window, and that begin alike or not.
PROMPTS = [[*OPENING, 1, 2, 3]] * 3 + [[*OPENING, 4]] * 2 + [[5]] * 2
GROUPS = [slice(0, 3), slice(3, 5), slice(5, 7)]


@pytest.fixture(autouse=True)
def _unclipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lora_state, "MAX_GRADIENT_NORM", float("inf"))


def plain_logprobs(policy, rollout, temperature=1):
    ids = torch.tensor(rollout.token_ids)
    logits = policy(input_ids=ids[None, :-1], use_cache=False).logits[0] / temperature
    return logits.log_softmax(-1).gather(1, ids[1:, None])[rollout.sampled[1:], 0]


def assert_same_gradients(ours, theirs):
    expected = {name: weight.grad for name, weight in theirs.named_parameters() if weight.requires_grad}
    found = {name: weight.grad for name, weight in ours.named_parameters() if weight.grad is not None}
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-3 * gradient.norm(), name
    theirs.zero_grad()


def check_training(entry, adapter, **hardware):
    """Sample with the adapter, and take a step of GRPO and a supervised one. Return the model that was trained."""
    plain = PeftModel.from_pretrained(families.stock_network(entry.source), adapter, is_trainable=True).eval()
    sizes = entry.hardware.model_copy(update=hardware)
    # Ending on ordinary bytes too makes rows leave the batch at different steps.
    model = replace(load_model(entry, sizes), end_ids=frozenset(range(0, 256, 12)))
    learner = Learner(model, SETTINGS, 0, adapter)
    answers = sample(model, PROMPTS, SamplingParams(families.WINDOW + 4, SETTINGS.temperature, seed=1))
    rollouts = [answer.rollout(0, score) for score, answer in enumerate(answers)]
    assert len({sum(rollout.sampled) for rollout in rollouts}) > 1
    groups = [rollouts[rows] for rows in GROUPS]
    report = learner.step(groups)
    assert report.kl == pytest.approx(0, abs=1e-6)  # the reference is the adapter that the job began with
    for group in groups:
        for rollout, advantage in zip(group, advantages([each.score for each in group]), strict=True):
            logprobs = plain_logprobs(plain, rollout, SETTINGS.temperature)
            assert rollout.logprobs[-len(logprobs) :] == pytest.approx(logprobs.tolist(), abs=2e-4)
            (-advantage * logprobs.mean() / len(rollouts)).backward()
    assert_same_gradients(learner.policy, plain)

    learner = SupervisedLearner(load_model(entry, sizes), SETTINGS, 0, adapter)
    loss = -torch.cat([plain_logprobs(plain, rollout) for rollout in rollouts]).mean()
    loss.backward()
    assert learner.step(rollouts).loss == pytest.approx(loss.item(), abs=1e-4)
    assert_same_gradients(learner.policy, plain)
    return model


@pytest.mark.parametrize("name", families.ROWS)
def test_a_family_samples_and_learns_as_plain_transformers_does(family_entry, tmp_path, name):
    entry = family_entry(name)
    check_training(entry, families.save_adapter(entry, tmp_path / "adapter"))
