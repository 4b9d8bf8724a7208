"""One adapter is trained briefly and merged, and the tests here share its deployment."""

import filecmp
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tasks, tiny
from tests.support.asking import MESSAGES, ask, logprobs, near, streamed
from tests.support.server import eventually
from tests.support.tasks import MODEL

pytestmark = [pytest.mark.services, pytest.mark.long_on("vllm"), pytest.mark.timeout(900)]

GRADER = """
def grade(sample, item):
    assert sample["output_text"] == "", "all of a short answer is reasoning"
    return sum(c.isalpha() for c in sample["choices"][0]["message"].get("reasoning", "")) / 8
"""


@pytest.fixture(scope="module")
def merged(server):
    tenant = server.tenant()
    job = tenant.sdk.jobs.wait(tasks.start(tenant, GRADER, max_steps=2, learning_rate=1e-3, thinking=True))
    assert [(step["train_grader_errors"], step["updated"]) for step in tenant.metrics(job)] == [(0, True)] * 2
    made = tenant.http.post("/v1/deployments", json={"model": job.fine_tuned_model}).json()
    assert ask(tenant, made["model"]).model == job.fine_tuned_model  # the shared pool answers until it is ready
    return tenant, tenant.sdk.deployments.wait(made["id"], timeout=600)


def test_a_merge_answers_as_its_adapter_does(merged):
    tenant, deployment = merged
    assert deployment.check.error < 1e-4 < 0.01 < deployment.check.update
    assert logprobs(tenant, deployment.model) == near(logprobs(tenant, deployment.source_model))
    ours, theirs = (ask(tenant, model) for model in (deployment.model, deployment.source_model))
    assert ours.model == deployment.model
    assert ours.choices[0].message.reasoning == theirs.choices[0].message.reasoning != ""


def test_a_merge_keeps_the_bases_template_and_end_tokens(merged):
    tenant, deployment = merged
    options = {"temperature": 2, "n": 16, "max_completion_tokens": 200, "extra_body": {"return_token_ids": True}}
    replies = [ask(tenant, deployment.model, seed=seed, **options) for seed in (1, 100, 200)]
    ends = {choice.token_ids[-1] for reply in replies for choice in reply.choices if choice.finish_reason == "stop"}
    assert ends == {tiny.END, tiny.SECOND_END}
    assert replies[0].prompt_token_ids == ask(tenant, deployment.source_model, **options).prompt_token_ids


def test_the_downloaded_weights_load_in_transformers(merged, entry, tmp_path):
    tenant, deployment = merged
    folder = tenant.sdk.deployments.download(deployment.model, tmp_path)
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert filecmp.cmp(folder / name, Path(entry.source, name), shallow=False)
    template = {"add_generation_prompt": True, "enable_thinking": True, "return_tensors": "pt"}
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES[1:], **template)
    with torch.no_grad():
        best = AutoModelForCausalLM.from_pretrained(folder)(**prompt).logits[0, -1].log_softmax(-1).max().item()
    assert logprobs(tenant, deployment.source_model, messages=MESSAGES[1:])[0] == near(best)


def test_compare_gives_both_sides_latency_and_price(merged):
    tenant, deployment = merged
    found = tenant.sdk.deployments.compare(deployment, "hi", requests=3, max_tokens=5)
    for side in (found.shared, found.merged):
        assert 0 < side.first_token_p50 <= side.first_token_p99
        assert 0 < side.between_tokens_p50 <= side.between_tokens_p99
    usage = ask(tenant, deployment.source_model, messages=MESSAGES[1:], max_completion_tokens=5).usage
    each = 1.5 * usage.prompt_tokens + 4 * usage.completion_tokens
    assert (found.shared_micros_per_1000_requests, found.merged_micros_per_replica_hour) == (1000 * each, 360_000)
    assert found.break_even_requests_per_hour == -(-360_000 // each)


def test_moving_an_alias_about_and_deleting_what_it_left_drops_no_request(server, merged):
    tenant, first = merged
    server.operator.tenants.update(tenant.id, requests_per_minute=10**6, tokens_per_minute=10**9)
    second = tenant.sdk.deployments.wait(tenant.sdk.deployments.create(MODEL), timeout=600)
    tenant.sdk.aliases.set("live", first.source_model)
    answered, done = [], threading.Event()

    def keep_asking():
        while not done.is_set():
            chunks = list(ask(tenant, "live", stream=True, max_completion_tokens=30))
            assert chunks[-1].choices[0].finish_reason
            answered.append(chunks[0].model)

    with ThreadPoolExecutor(4) as pool:
        askers = [pool.submit(keep_asking) for _ in range(4)]
        try:
            for model in (first.source_model, second.model, first.model):
                tenant.sdk.aliases.set("live", model)
                if model == first.model:
                    unfinished = ask(tenant, second.model, stream=True, max_completion_tokens=500)
                    tenant.sdk.deployments.delete(second)
                eventually(lambda model=model: model in answered)
            assert streamed(unfinished)
            eventually(lambda: all(pool.deployment_id != second.id for pool in server.operator.pools.list()))
        finally:
            done.set()
        assert [asker.exception() for asker in askers] == [None] * 4
    assert tenant.sdk.aliases.rollback("live").model == MODEL  # what the deleted deployment was made from


def test_time_is_billed_and_tokens_are_only_counted_until_it_is_deleted(server, merged):
    tenant, deployment = merged
    ask(tenant, deployment.model)

    def lines():
        return {line.meter: line for line in tenant.sdk.usage.get().data if line.model == deployment.model}

    eventually(lambda: "dedicated_seconds" in lines())
    processes = server.replica_processes(f"dedicated:{deployment.id}")
    tenant.sdk.deployments.delete(deployment)
    billed = lines()
    assert billed["output_tokens"].quantity > billed["output_tokens"].amount_micros == 0
    seconds = billed["dedicated_seconds"]
    assert seconds.amount_micros == 100 * seconds.quantity < 100 * (time.time() - deployment.created_at)
    eventually(lambda: not set(processes) & set(server.workloads()))
    eventually(lambda: not server.blobs(tenant.id, "deployments/*/*/*"))
    assert lines() == billed
