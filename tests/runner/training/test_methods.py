"""Whole jobs on the tiny model: supervised, of several tasks, and sampled by vLLM."""

import json
import statistics

import pytest

from tests.serving.contract.conftest import VLLM
from tests.support import tasks, tiny
from tests.support.server import Server
from tunery import Task

TOOLS = [{"type": "function", "function": {"name": "find"}}]


@pytest.mark.services
def test_a_supervised_job_teaches_a_tool_call_and_grpo_goes_on_from_it(server, tenant, tmp_path):
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(
        update={"id": "test/tools", "chat_template": tiny.TOOL_TEMPLATE}
    )
    server.add_untried(entry)
    call = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}}
    turns = [
        {"role": "user", "content": "7?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Oslo"},
        {"role": "assistant", "content": "In Oslo."},
    ]
    content = json.dumps({"messages": turns, "tools": TOOLS}).encode()
    file = tenant.openai.files.create(file=("rows.jsonl", content), purpose="fine-tune")
    settings = {"n_epochs": 1, "batch_size": 1, "max_steps": 200, "learning_rate": 3e-3, "eval_interval": 100}
    method = {"type": "supervised", "supervised": {"hyperparameters": settings}}
    job = tenant.openai.fine_tuning.jobs.create(
        model=entry.id,
        training_file=file.id,
        validation_file=file.id,
        method=method,
        seed=1,
        extra_body={"compute": "dedicated"},  # a tiny job's share may round down to 0
    )
    job = tenant.sdk.jobs.wait(job.id, timeout=200)
    first, *_, last = tenant.metrics(job)
    assert first["full_valid_loss"] > 3 and last["full_valid_mean_token_accuracy"] == 1
    assert job.trained_tokens == 200 * last["train_tokens"] and tenant.used("training_seconds", job_id=job.id)

    def ask(model, count):
        return tenant.openai.chat.completions.create(
            model=model, messages=turns[:count], tools=TOOLS, temperature=0
        ).choices[0]

    assert ask(job.fine_tuned_model, 1).message.tool_calls[0].function.arguments == '{"id": 7}'
    further = tenant.sdk.jobs.wait(
        tasks.start(tenant, model=job.best_model, max_steps=1, lora_rank=16, learning_rate=1e-6)
    )
    answer = ask(further.fine_tuned_model, 3)
    assert (answer.message.content, answer.finish_reason) == ("In Oslo.", "stop")
    assert {each.base_model for each in tenant.sdk.adapters.list()} == {entry.id}
    deployment = tenant.sdk.deployments.wait(tenant.sdk.deployments.create(job.fine_tuned_model))
    assert ask(deployment.model, 3).message.content == "In Oslo."
    tenant.sdk.deployments.delete(deployment)


def test_tasks_are_interleaved_by_weight_and_dapo_replaces_groups_without_signal(tenant):
    some_flat = tasks.LETTERS.replace("return", "return item['at'] % 2 *")
    both = [
        Task("letters", data=tasks.rows(4), validation=tasks.rows(2), grader=tasks.python(some_flat), weight=3),
        Task("flat", data=tasks.rows(1), validation=tasks.rows(5), grader=tasks.python("def grade(s, i): return 1")),
    ]
    options = {**tasks.QUICK, "batch_size": 4, "recipe": "dapo", "kl_coef": 0.01, "updates_per_step": 2, "lora_rank": 1}
    assert tenant.sdk.jobs.estimate(model=tasks.MODEL, tasks=both, **options).steps == 2
    job = tenant.sdk.jobs.wait(tenant.sdk.jobs.create(model=tasks.MODEL, tasks=both, seed=1, **options), timeout=120)
    start, *steps = tenant.metrics(job)
    assert start["full_valid_mean_reward"] == pytest.approx(
        0.75 * start["tasks"]["letters"]["full_valid_mean_reward"] + 0.25
    )
    for step in steps:
        letters, flat = step["tasks"]["letters"], step["tasks"]["flat"]
        assert (flat["train_groups"], flat["train_mean_reward"], flat["no_signal_share"]) == (3, 1, 1)
        assert letters["train_groups"] in (3, 6, 9) and letters["train_mean_reward"] < 1
        assert step["entropy"] > 1 and step["kl"] > 0 and 0 <= step["clipped_share"] < 1
    assert any(step["tasks"]["letters"]["train_groups"] > 3 for step in steps)
    assert {each.score for each in tenant.sdk.jobs.rollouts(job, task="flat")} == {1}
    assert tenant.sdk.jobs.checkpoints(job)[0].metrics["tasks.flat.full_valid_mean_reward"] == 1


@pytest.mark.long
def test_a_model_off_the_fast_path_whose_vllm_will_not_start_trains_and_says_both(tmp_path):
    with Server(
        tmp_path / "data", tiny.build(tmp_path / "model", "olmo2"), rollouts="vllm", vllm_command="false"
    ) as server:
        tenant = server.tenant()
        job = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=1), timeout=120)
        said, (step,) = "\n".join(event.message for event in tenant.sdk.jobs.events(job)), tenant.metrics(job)
    assert "the olmo2 architecture, so this job takes the general" in said and "vLLM did not start" in said
    assert step["updated"] and step["sampler_mismatch"] is None  # the pool's own sampler needs no correction


@pytest.mark.services
@pytest.mark.timeout(600)
def test_rollouts_from_real_vllm_follow_the_adapter_and_raise_reward(tmp_path):
    entry = tiny.build(tmp_path / "model", head_size=32).model_copy(update={"learning_rate": 3e-3})
    with Server(tmp_path / "data", entry, rollouts="vllm", vllm_command=VLLM) as server:
        tenant = server.tenant()
        job = tasks.start(
            tenant, validation=tasks.rows(2), max_steps=16, eval_interval=16, batch_size=6, temperature=0.8
        )
        tenant.sdk.jobs.wait(job, timeout=500)
        _, *steps = tenant.metrics(job)
        assert len({each.answer for each in tenant.sdk.jobs.rollouts(job, step=1)}) > 24
        assert server.workloads("vllm")  # it stays warm, with its replica
        assert "slower sampler" not in str(tenant.sdk.jobs.events(job))
    rewards = [step["train_mean_reward"] for step in steps]
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:4]) + 0.05
    # An adapter that was a step behind, or log-probabilities from before the temperature, would be tenths away.
    assert all(0 < step["sampler_mismatch"] < 0.05 for step in steps if step["updated"]), steps
