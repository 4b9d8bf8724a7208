import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from tests.support import tiny
from tunery.engine.choice import Sampling
from tunery.engine.model import load_model
from tunery.runner import learner as learner_module
from tunery.runner.learner import Learner, advantages
from tunery.runner.sampler import sample
from tunery.runner.types import Rollout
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


def stock_step(entry, tokenizer, **options):
    """One step of TRL's own loop. It returns what it sampled, and its gradients."""
    config = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(entry.source), config)
    groups, found = {}, []

    def reward(prompts, completion_ids, **_):
        scores = [
            1.0 if prompt == "no signal" else sum(ids) % 7 / 7
            for prompt, ids in zip(prompts, completion_ids, strict=True)
        ]
        for prompt, ids, score in zip(prompts, completion_ids, scores, strict=True):
            head = tokenizer.encode(prompt)
            rollout = Rollout(head + ids, [False] * len(head) + [True] * len(ids), [0.0] * len(head + ids), 0, score)
            groups.setdefault(prompt, []).append(rollout)
        return scores

    class Capture(TrainerCallback):
        def on_train_begin(self, *_, **__):
            for name, weight in policy.named_parameters():
                if ".default." in name:
                    weight.data = torch.randn(weight.shape, generator=torch.Generator().manual_seed(len(name))) * 0.05

        def on_pre_optimizer_step(self, *_, **__):
            found.append(
                {name: (w.detach().clone(), w.grad.clone()) for name, w in policy.named_parameters() if w.requires_grad}
            )

    arguments = GRPOConfig(
        output_dir=".", loss_type="grpo", use_cpu=True, bf16=False, max_steps=1, max_grad_norm=0, report_to="none",
        per_device_train_batch_size=12, num_generations=4, max_completion_length=60, save_strategy="no", **options,
    )  # fmt: skip
    data = Dataset.from_dict({"prompt": ["a", "a longer prompt", "no signal"]})
    GRPOTrainer(policy, reward, arguments, data, processing_class=tokenizer.inner, callbacks=[Capture()]).train()
    return list(groups.values()), found[0]


@pytest.mark.parametrize(
    ("architecture", "kl_coef", "temperature", "hardware"),
    [
        ("llama", 0.0, 1.0, {}),
        ("llama", 0.1, 0.7, {"training_tokens": 100}),
        ("qwen3", 0.1, 1.0, {"activation_checkpointing": True}),
        ("mistral", 0.0, 1.0, {}),
    ],
)
def test_gradients_equal_stock_grpo_trainers(tmp_path, monkeypatch, architecture, kl_coef, temperature, hardware):
    entry = tiny.build(tmp_path / "model", architecture)
    monkeypatch.setitem(HARDWARE_PROFILES, "cpu", HARDWARE_PROFILES["cpu"].model_copy(update=hardware))
    monkeypatch.setattr(learner_module, "MAX_GRADIENT_NORM", float("inf"))
    groups, stock = stock_step(entry, load_model(entry).tokenizer, beta=kl_coef, temperature=temperature)
    assert len({len(rollout.token_ids) for rollouts in groups for rollout in rollouts}) > 3

    learner = new_learner(entry, kl_coef=kl_coef, temperature=temperature)
    ours = dict(learner.policy.named_parameters())
    for name, (weight, _) in stock.items():
        ours[name].data = weight
    report = learner.step(groups)

    expected = torch.cat([gradient.flatten() for _, gradient in stock.values()])
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(gradients(learner.policy), expected, atol=1e-5, rtol=1e-3)
    assert report.groups_without_signal == 1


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
    rollouts = [answer.rollout(0, 0) for answer in sample(model, [[1, 2, 3]] * 4, Sampling(6, 0.7, seed=1))]
    inputs = learner._loss.batch(rollouts, [0] * 4, stale=True)
    torch.testing.assert_close(learner._loss.logprobs(inputs), inputs["old_per_token_logps"], atol=1e-4, rtol=0)


def test_a_restored_learner_goes_on_exactly_as_the_original(tiny_entry, tmp_path):
    original, restored = new_learner(tiny_entry, kl_coef=0.1), new_learner(tiny_entry, kl_coef=0.1)
    original.step([group([0, 1, 2])])
    original.save(tmp_path / "saved")
    restored.restore(tmp_path / "saved", 1)
    for learner in (original, restored):
        learner.step([group([3, 1, 2], seed=1, version=1)])
    assert torch.equal(weights(restored.policy), weights(original.policy))
