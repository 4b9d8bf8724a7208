import math
import random
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.support import tiny
from tunery.engine.model import load_model
from tunery.engine.sampling import SamplingParams
from tunery.learner.grpo import Learner
from tunery.learner.recipes import advantages
from tunery.learner.types import Rollout
from tunery.runner.rollouts.sampler import sample
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import HARDWARE_PROFILES

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_learner(entry, **hyperparameters):
    return Learner(load_model(entry), Hyperparameters(**{"lora_rank": 4, "learning_rate": 0.01, **hyperparameters}), 0)


def group(scores, seed=0, version=0):
    rng = random.Random(seed)
    prompt = [rng.randrange(256) for _ in range(5 + seed)]
    answers = [[rng.randrange(256) for _ in range(rng.randint(1, 7))] for _ in scores]
    return [
        Rollout(prompt + a, [False] * len(prompt) + [True] * len(a), [0.0] * len(prompt + a), version, score)
        for a, score in zip(answers, scores, strict=True)
    ]


def weights(policy, of=lambda weight: weight):
    return torch.cat([of(w).detach().flatten() for name, w in policy.named_parameters() if ".default." in name])


def gradients(policy):
    return weights(policy, lambda weight: weight.grad)


def disturb(policy):
    """A new adapter's second matrices are zero, which would leave half the gradients untested."""
    torch.manual_seed(1)
    for name, weight in policy.named_parameters():
        if ".default." in name:
            weight.data = torch.randn_like(weight) * 0.05


def test_rewards_of_one_one_none_one_change_nothing(tiny_entry):
    learner = new_learner(tiny_entry)
    learner.step([group([0, 1])])  # so that the optimiser has momentum to coast on
    before = weights(learner.policy)
    report = learner.step([group([1, 1, None, 1], version=1)])
    assert (report.updated, report.groups_without_signal) == (False, 1)
    assert torch.equal(weights(learner.policy), before)


def test_an_unscored_rollout_is_as_good_as_absent(tiny_entry):
    with_none, without = new_learner(tiny_entry), new_learner(tiny_entry)
    rollouts = group([0, None, 1, 0.5])
    with_none.step([rollouts, group([None, None], seed=2), []])
    without.step([[rollouts[0], *rollouts[2:]]])
    assert torch.equal(gradients(with_none.policy), gradients(without.policy))


def test_equal_scores_have_no_advantage_despite_rounding():
    assert advantages([0.1] * 7) == [0.0] * 7


def test_tokens_that_the_model_did_not_sample_are_not_trained_on(tiny_entry):
    plain, extended = new_learner(tiny_entry), new_learner(tiny_entry)
    rollouts = group([0, 1, 0.5])
    plain.step([rollouts])
    extended.step([[replace(r, token_ids=[*r.token_ids, 5, 6], sampled=[*r.sampled, False, False]) for r in rollouts]])
    torch.testing.assert_close(gradients(extended.policy), gradients(plain.policy))


def test_a_group_needs_no_common_prompt(tiny_entry):
    learner = new_learner(tiny_entry)
    assert learner.step([group([0], seed=1) + group([1], seed=2)]).gradient_norm > 0


def test_stale_rollouts_are_clipped_against_their_own_logprobs(tiny_entry):
    learner = new_learner(tiny_entry)
    # Far likelier now if good, far less likely if bad: both ratios are outside the trust region.
    stale = [replace(r, logprobs=[-50.0 if r.score else 0.0] * len(r.token_ids)) for r in group([0, 1], version=-1)]
    assert learner.step([stale]).gradient_norm == 0
    assert learner.step([[replace(rollout, policy_version=1) for rollout in stale]]).gradient_norm > 0


def test_the_samplers_logprobs_are_the_learners(tiny_entry):
    model = load_model(tiny_entry)
    learner = Learner(model, Hyperparameters(temperature=0.7), 0)
    disturb(learner.policy)
    rollouts = [answer.rollout(0, 0) for answer in sample(model, [[1, 2, 3]] * 4, SamplingParams(6, 0.7, seed=1))]
    inputs = learner._loss.batch(rollouts, [0] * 4, stale=True)
    torch.testing.assert_close(learner._loss.logprobs(inputs), inputs["old_per_token_logps"], atol=1e-4, rtol=0)


def test_a_samplers_mismatch_weighs_each_token_by_its_ratio_up_to_three(tiny_entry):
    def gradient(shift):
        model = load_model(tiny_entry)
        learner = Learner(model, Hyperparameters(lora_rank=4), 0, corrects_mismatch=True)
        answers = list(sample(model, [[1, 2, 3]] * 4, SamplingParams(6, seed=1)))
        rollouts = [answer.rollout(0, at / 1e4) for at, answer in enumerate(answers)]
        report = learner.step([[replace(r, logprobs=[each + shift for each in r.logprobs]) for r in rollouts]])
        assert report.sampler_mismatch == pytest.approx(abs(shift), abs=1e-4)
        return report.gradient_norm

    plain = gradient(0)
    assert [gradient(math.log(2)) / plain, gradient(-5) / plain] == pytest.approx([0.5, 3], rel=1e-3)


def test_an_adapter_on_some_layers_starts_a_job_as_it_is(tiny_entry, tmp_path):
    folder = tiny.save_adapter(tiny_entry, tmp_path / "theirs", target_modules=["q_proj", "up_proj"], lora_alpha=12)
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_entry.source), folder)
    Learner(model := load_model(tiny_entry), Hyperparameters(lora_rank=4, lora_alpha=12), 0, folder)
    token = next(sample(model, [[1, 2, 3]], SamplingParams(1))).tokens[0]
    expected = theirs(torch.tensor([[1, 2, 3]])).logits[0, -1].log_softmax(-1)[token.id]
    assert token.logprob == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text"])
def test_in_bfloat16_as_on_a_gpu_the_gradient_stays_close(tmp_path, monkeypatch, architecture):
    exact = new_learner(entry := tiny.build(tmp_path / "model", architecture))
    monkeypatch.setitem(HARDWARE_PROFILES, "cpu", HARDWARE_PROFILES["gpu"].model_copy(update={"device": "cpu"}))
    rounded = Learner(model := load_model(entry), Hyperparameters(lora_rank=4), 0)
    assert model.network.dtype == torch.bfloat16
    groups = [
        [a.rollout(0, at) for at, a in enumerate(sample(model, [p] * 4, SamplingParams(9, seed=1)))]
        for p in ([1], [2, 3])
    ]
    for learner in (exact, rounded):
        disturb(learner.policy)
        learner.step(groups)
    assert torch.cosine_similarity(gradients(exact.policy), gradients(rounded.policy), 0) > 0.99


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_the_kl_reference_stays_as_the_adapter_began(tmp_path, architecture):
    learner = new_learner(tiny.build(tmp_path / "model", architecture), kl_coef=0.1)
    first, second = (learner.step([group([0, 1], version=version)]).kl for version in range(2))
    assert first == pytest.approx(0, abs=1e-6) and second > 1e-3


def test_a_restored_learner_goes_on_exactly_as_the_original(tiny_entry, tmp_path):
    original, restored = new_learner(tiny_entry, kl_coef=0.1), new_learner(tiny_entry, kl_coef=0.1)
    original.step([group([0, 1, 2])])
    original.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved", 1)
    for learner in (original, restored):
        learner.step([group([3, 1, 2], seed=1, version=1)])
    assert torch.equal(weights(restored.policy), weights(original.policy))
