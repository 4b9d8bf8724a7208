"""The gradient for stale rollouts, against each recipe's decoupled loss written out on plain transformers and PEFT."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.learning import disturb, flat, named_weights, watched
from tunery.engine.model import load_model
from tunery.engine.tokens import SamplingParams
from tunery.learner.steps.grpo import Learner
from tunery.schemas.hyperparameters import Hyperparameters

PROMPT = [1, 2, 3]
SCORES = [0.0, 1.0, 0.25, 0.5]
LIMIT = 6
CLIPPING = {"grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "gspo": (3e-4, 4e-4)}


@pytest.fixture(scope="module")
def model(tiny_entry, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("staleness"))
        yield load_model(tiny_entry)


def learner_and_rollouts(model, recipe="grpo", updates=1, **options):
    """Return an adapter, its learner, and a group that it sampled before its weights changed a good deal."""
    settings = {"lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.01, "max_completion_tokens": LIMIT}
    hyperparameters = Hyperparameters(recipe=recipe, updates_per_step=updates, **settings)
    local = watched(model, hyperparameters, 0)
    samples = [next(local.sample([PROMPT], SamplingParams(LIMIT - at, seed=at))) for at in range(len(SCORES))]
    disturb(local.state.weights.tensors)
    for weight in local.state.weights.tensors:
        weight.data *= 3
    learner = Learner(local.state, hyperparameters, reweights_stale=True, **options)
    return local, learner, [sample.rollout(-1, score) for sample, score in zip(samples, SCORES, strict=True)]


def plain_logprobs(network, rollout):
    logits = network(torch.tensor([rollout.token_ids])).logits[0, len(PROMPT) - 1 : -1]
    return logits.log_softmax(-1)[range(len(logits)), rollout.token_ids[len(PROMPT) :]]


def plain_loss(recipe, now, old, sampled):
    scores = torch.tensor(SCORES)
    advantages = (scores - scores.mean()) / (1 if recipe == "dr_grpo" else scores.std() + 1e-4)
    losses = []
    for advantage, logprobs, old_logprobs, sampler_logprobs in zip(advantages, now, old, sampled, strict=True):
        change = logprobs - old_logprobs
        ratio = (change.mean() if recipe == "gspo" else change).exp()
        if recipe == "cispo":
            objective = ratio.clamp(max=5).detach() * advantage * logprobs
        else:
            low, high = CLIPPING[recipe]
            objective = torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        losses.append(-(old_logprobs - sampler_logprobs).exp().clamp(max=3) * objective)
    if recipe in ("grpo", "gspo"):
        return torch.stack([each.mean() for each in losses]).mean()
    return torch.cat(losses).sum() / (len(losses) * LIMIT if recipe == "dr_grpo" else sum(map(len, losses)))


@pytest.mark.parametrize("recipe", [*CLIPPING, "cispo"])
def test_each_update_weights_stale_tokens_by_their_ratio_and_clips_against_the_steps_first_weights(model, recipe):
    local, learner, rollouts = learner_and_rollouts(model, recipe, updates=2)
    rollouts[0].logprobs[len(PROMPT)] -= 5  # so that one ratio is surely truncated
    updates = []
    update = local.state.optim_step

    def note_and_update(request):
        weights = {name: weight.detach().clone() for name, weight in named_weights(local.state).items()}
        stepped = update(request)
        updates.append((weights, local.gradients))
        return stepped

    local.state.optim_step = note_and_update
    report = learner.step([rollouts])

    config = LoraConfig(r=4, lora_alpha=8, target_modules=list(local.state.weights.matrices))
    network = get_peft_model(AutoModelForCausalLM.from_pretrained(model.entry.source), config)
    sampled = [torch.tensor(rollout.logprobs[len(PROMPT) :]) for rollout in rollouts]
    old = None
    for weights, gradients in updates:
        assert not network.load_state_dict(weights, strict=False).unexpected_keys
        now = [plain_logprobs(network, rollout) for rollout in rollouts]
        old = old or [each.detach() for each in now]
        parameters = [network.get_parameter(name) for name in gradients]
        expected = torch.autograd.grad(plain_loss(recipe, now, old, sampled), parameters)
        torch.testing.assert_close(flat(gradients.values()), flat(expected), atol=1e-5, rtol=1e-3)
    assert len(updates) == 2 and flat(updates[0][1].values()).norm() > 0.01
    gap = (torch.cat(old) - torch.cat(sampled)).abs().mean().item()
    assert (report.stale_mismatch, report.sampler_mismatch) == (pytest.approx(gap, abs=1e-4), None)


def test_the_samplers_mismatch_is_measured_on_fresh_rollouts_alone(model):
    local, learner, stale = learner_and_rollouts(model, corrects_mismatch=True)
    samples = local.sample([PROMPT] * len(SCORES), SamplingParams(LIMIT, temperature=1, seed=9))
    fresh = [sample.rollout(0, score) for sample, score in zip(samples, SCORES, strict=True)]
    far_off = [replace(rollout, logprobs=[-50.0] * len(rollout.logprobs)) for rollout in stale]
    report = learner.step([far_off, fresh])
    assert report.sampler_mismatch < 1 and report.stale_mismatch > 10
