"""A sequence's recurrent state follows it through pauses and the prefix cache, and counts against the cache."""

import asyncio

import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.engine.embedded.test_architectures import TEXT, endless_harness
from tests.engine.embedded.test_scheduler import assert_like
from tests.support import families
from tunery.engine.embedded.prefix_cache import UNSETTLED_TOKENS
from tunery.engine.http import application
from tunery.engine.model import load_model
from tunery.engine.server import Engine

STATE_TOKENS = 40  # 20 KiB of state, beside 512 bytes of keys and values for each token


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    head_sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return families.build(tmp_path_factory.mktemp("recurrent"), "qwen3.5", **head_sizes, **heads)


def cached_tokens(harness, entry, prompts):
    """Answer the prompts one after another, and return how much of each came from the prefix cache."""
    network = families.stock_network(entry.source)
    cached = []
    for prompt in prompts:
        generation, results = harness.submit(prompt, max_tokens=2)
        harness.drain()
        assert_like(network, generation, results)
        cached.append(generation.cached_tokens)
    return cached


def test_a_repeated_prompt_and_a_next_turn_resume_near_the_end(entry):
    first = TEXT[:60]
    next_turn = first[:-3] + TEXT[100:130]  # the template drops the first prompt's opening of the reasoning
    near_end = len(first) - UNSETTLED_TOKENS
    assert cached_tokens(endless_harness(entry), entry, [first, first, next_turn, [5]]) == [0, near_end, near_end, 0]


def test_a_shared_system_prompt_is_skipped_from_its_third_use(entry):
    prompts = [TEXT[:40] + [number] * 20 for number in range(4)]
    assert cached_tokens(endless_harness(entry), entry, prompts) == [0, 0, 40, 40]


def test_snapshots_count_against_the_prefix_cache(entry):
    harness = endless_harness(entry, cache_tokens=4 * (2 * 30 + STATE_TOKENS))
    first = TEXT[:30]
    assert cached_tokens(harness, entry, [first, first, TEXT[1:31], first]) == [0, 30 - UNSETTLED_TOKENS, 0, 0]


def test_states_limit_how_many_answers_run_and_paused_ones_resume_exactly(entry):
    harness = endless_harness(entry, cache_tokens=260)
    assert harness.batcher.state_tokens == STATE_TOKENS
    runs = [harness.submit(TEXT[number:][:5], max_tokens=45, n=2, temperature=1) for number in range(3)]
    first, second, third = (generation for generation, _ in runs)
    while not first.done:
        harness.scheduler.step()
    assert 0 < second.answer_tokens < 30
    assert not third.answer_tokens
    harness.drain()
    for run in runs:
        assert_like(families.stock_network(entry.source), *run)


def test_a_request_for_more_choices_than_the_cache_has_states_for_is_refused(entry):
    engine = Engine(load_model(entry, entry.hardware.model_copy(update={"sampling_tokens": 200})))
    app = application("key")
    app.add_routes(engine.routes())

    async def ask():
        async with TestClient(TestServer(app), headers={"Authorization": "Bearer key"}) as client:
            response = await client.post("/v1/completions", json={"model": entry.id, "prompt": "a", "n": 8})
            return response.status, (await response.json())["error"]["message"]

    assert asyncio.run(ask()) == (400, "This model has no room for 8 choices at once. Ask for fewer.")
