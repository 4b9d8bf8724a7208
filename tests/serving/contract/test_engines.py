"""What a user may expect of every engine."""

import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import tiny
from tests.support.asking import MESSAGES, ask, logprobs, near, streamed
from tests.support.reference import assert_served_like_peft
from tests.support.server import eventually
from tests.support.tasks import MODEL
from tunery import APIError

pytestmark = pytest.mark.timeout(900)


def test_each_adapters_logprobs_equal_plain_pefts(tenant, adapters, entry, tmp_path):
    for number, model in enumerate(adapters):
        assert_served_like_peft(tenant, model, entry.source, MESSAGES[1:], tmp_path / str(number))


def test_a_greedy_answer_is_the_same_streamed_and_is_not_the_base_models(tenant, adapters):
    whole, base = ask(tenant, adapters[0]), ask(tenant, MODEL)
    *chunks, last = ask(tenant, adapters[0], stream=True, stream_options={"include_usage": True})
    assert streamed(chunks) == whole.choices[0].message.content != base.choices[0].message.content
    assert {whole.model, *(chunk.model for chunk in chunks)} == {adapters[0]}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_more_adapters_than_the_cache_holds_answer_together_as_they_do_alone(tenant, adapters):
    models = [MODEL, *adapters]
    alone = [logprobs(tenant, model) for model in models]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda model: logprobs(tenant, model), models * 4)) == list(map(near, alone * 4))


def test_loading_other_adapters_does_not_disturb_a_stream(tenant, adapters):
    expected = ask(tenant, adapters[0], max_completion_tokens=150).choices[0].message.content
    stream = ask(tenant, adapters[0], max_completion_tokens=150, stream=True)
    first = next(stream)
    assert all(ask(tenant, other).choices for other in adapters[1:])
    assert streamed([first, *stream]) == expected


def test_a_repointed_alias_answers_a_long_prompt_as_its_new_adapter_does_cold(server, tenant, adapters, folders):
    long = {"messages": [{"role": "user", "content": "The same long prompt. " * 30}]}
    tenant.sdk.aliases.set("live", adapters[0])
    before = logprobs(tenant, "live", **long)
    tenant.sdk.aliases.set("live", adapters[1])
    stranger = server.tenant()
    cold = logprobs(stranger, stranger.sdk.adapters.upload(MODEL, folders[1]).model, **long)
    assert logprobs(tenant, "live", **long) == near(cold) != before


def test_a_prompt_is_reused_but_never_across_tenants_or_adapters(server, tenant, adapters):
    messages = [{"role": "user", "content": "Only this test sends this. " * 20}]
    asked = [(tenant, MODEL), (tenant, MODEL), (server.tenant(), MODEL), (tenant, adapters[0])]
    details = [ask(who, model, messages=messages).usage.prompt_tokens_details for who, model in asked]
    assert [bool(each and each.cached_tokens) for each in details] == [False, True, False, False]


def test_the_ledger_equals_reported_usage_under_concurrency(tenant):
    def one(number):
        options = {"max_completion_tokens": 1 + number % 9, "n": 1 + number % 2, "temperature": 1}
        if number % 3:
            return ask(tenant, MODEL, **options).usage
        return list(ask(tenant, MODEL, stream=True, stream_options={"include_usage": True}, **options))[-1].usage

    with ThreadPoolExecutor(8) as pool:
        reported = list(pool.map(one, range(40)))
    prompt, completion = sum(u.prompt_tokens for u in reported), sum(u.completion_tokens for u in reported)
    assert (tenant.used("input_tokens"), tenant.used("output_tokens", key_id=tenant.key_id)) == (prompt, completion)
    assert tenant.sdk.usage.get().total_micros == int(prompt * 1.5 + 0.5) + completion * 4


def test_a_stream_of_several_choices_is_billed_for_all_that_was_sent(tenant):
    options = {"n": 3, "temperature": 1, "seed": 1, "max_completion_tokens": 2000, "logprobs": True}
    with ask(tenant, MODEL, stream=True, **options) as stream:
        choices = [choice for _ in range(40) for choice in next(stream).choices]
    received = sum(len(choice.logprobs.content) for choice in choices if choice.logprobs)
    assert eventually(lambda: tenant.used("output_tokens")) >= received > 30


def test_closing_a_stream_stops_generation_and_bills_the_part_once(server, tenant):
    with tenant.openai.completions.create(
        model=MODEL, prompt="go on", temperature=1, max_tokens=4000, n=16, seed=1, stream=True
    ) as stream:
        for _ in range(5):
            next(stream)
    billed = eventually(lambda: tenant.used("output_tokens"))
    time.sleep(0.5)
    spent = [sum(sum(process.cpu_times()[:2]) for process in server.workloads()) for _ in range(2) if not time.sleep(1)]
    assert 5 <= billed == tenant.used("output_tokens") < 1000
    assert tenant.used("input_tokens") == len("go on")
    assert spent[1] - spent[0] < 0.3


def test_seed_n_and_stop(tenant):
    first, again, other = (
        [choice.message.content for choice in ask(tenant, MODEL, temperature=1, n=3, seed=seed).choices]
        for seed in (1, 1, 9)
    )
    assert first == again != other
    whole = ask(tenant, MODEL, max_completion_tokens=40).choices[0].message.content
    stop = next(character for character in whole[3:] if character.isalnum() and character not in whole[:3])
    stopped = ask(tenant, MODEL, max_completion_tokens=40, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole.split(stop)[0], "stop")


@pytest.mark.long_on("vllm")
def test_either_end_id_ends_a_turn(tenant):
    options = {"temperature": 2, "n": 16, "max_completion_tokens": 200, "extra_body": {"return_token_ids": True}}
    choices = [choice for seed in (1, 100, 200) for choice in ask(tenant, MODEL, seed=seed, **options).choices]
    assert {choice.token_ids[-1] for choice in choices if choice.finish_reason == "stop"} == {tiny.END, tiny.SECOND_END}


def test_a_prompt_past_the_context_is_a_400_and_costs_nothing(tenant):
    with pytest.raises(openai.BadRequestError, match="4096"):
        ask(tenant, MODEL, messages=[{"role": "user", "content": "x" * 5000}])
    assert tenant.sdk.usage.get().data == []


@pytest.mark.long_on("vllm")
def test_a_killed_engine_is_replaced_with_no_action_by_the_user(server, tenant, adapters):
    before, old = logprobs(tenant, adapters[0]), server.replica_processes(f"shared:{MODEL}")
    (agent,) = server.replica_processes(f"shared:{MODEL}", "tunery.engine.agent")
    (engine,) = agent.children()
    engine.kill()
    assert logprobs(tenant, adapters[0]) == near(before)
    assert not set(old) & set(server.workloads())


def test_the_coldest_adapter_is_evicted_and_a_pinned_one_never(server, tenant, adapters):
    ids = {adapter.model: adapter.id for adapter in tenant.sdk.adapters.list()}
    first, second, third = adapters

    def assert_loaded(*models):
        wanted = {ids[model] for model in models}
        eventually(lambda: set(server.pool(f"shared:{MODEL}").replicas[0].adapters) == wanted, 15)

    for model in (first, second, first, third):
        ask(tenant, model)
    assert_loaded(first, third)
    server.operator.pools.pin(second)
    assert_loaded(second, third)
    for model in (first, third, first):
        ask(tenant, model)
    assert_loaded(first, second)
    with pytest.raises(APIError, match="may have 1 pinned"):
        server.operator.pools.pin(first)
    tenant.sdk.models.delete(second)
    assert server.pool(f"shared:{MODEL}").pinned == []
