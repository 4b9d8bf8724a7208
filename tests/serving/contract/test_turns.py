"""Tenants take turns on every engine, whichever keys their requests come through."""

import asyncio

import httpx
import openai
import pytest

from tests.support.asking import ask, near
from tests.support.tasks import MODEL

pytestmark = pytest.mark.timeout(900)
KEYS = 8
REQUESTS = 24


def test_a_short_request_passes_another_tenants_long_ones(server, tenant):
    noisy = server.tenant()
    keys = [noisy.sdk.keys.create("customer", scope="inference").api_key for _ in range(KEYS)]
    ask(tenant, MODEL)

    async def answered_before_the_short_request():
        async with httpx.AsyncClient(base_url=server.url, timeout=600) as http:

            async def complete(key, **options):
                headers = {"Authorization": f"Bearer {key}"}
                body = {"model": MODEL, "max_tokens": 1, **options}
                (await http.post("/v1/completions", json=body, headers=headers)).raise_for_status()

            long_ones = [
                asyncio.create_task(complete(keys[number % KEYS], prompt=[number] * 1000, n=16))
                for number in range(REQUESTS)
            ]
            await asyncio.wait(long_ones, return_when=asyncio.FIRST_COMPLETED)
            before = sum(request.done() for request in long_ones)
            await complete(tenant.key, prompt="hi")
            answered = [request.result() for request in long_ones if request.done()]
            for request in long_ones:
                request.cancel()
            return before, len(answered)

    before, after = asyncio.run(answered_before_the_short_request())
    assert before < KEYS  # the keys did not each get a share, which would have ended their first requests together
    assert after < REQUESTS / 2


def test_a_client_cannot_set_its_priority(tenant):
    with pytest.raises(openai.BadRequestError, match="priority"):
        ask(tenant, MODEL, extra_body={"priority": -1})


def test_each_choice_of_several_prompts_is_what_its_prompt_gets_alone(tenant):
    prompts = ["go on " * 20, "stop"]
    options = {"model": MODEL, "temperature": 0, "max_tokens": 3, "logprobs": 0}
    alone = [tenant.openai.completions.create(prompt=prompt, **options) for prompt in prompts]
    stream = tenant.openai.completions.create(
        prompt=prompts, n=2, stream=True, stream_options={"include_usage": True}, **options
    )
    *chunks, last = stream
    choices = [choice for chunk in chunks for choice in chunk.choices]
    for index in range(4):
        logprobs = [value for choice in choices if choice.index == index for value in choice.logprobs.token_logprobs]
        assert logprobs == near(alone[index // 2].choices[0].logprobs.token_logprobs)
    assert last.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    assert last.usage.completion_tokens == 2 * sum(reply.usage.completion_tokens for reply in alone)


def test_a_request_whose_last_prompt_is_too_long_is_refused_whole(tenant):
    with pytest.raises(openai.BadRequestError, match="context length"):
        tenant.openai.completions.create(model=MODEL, prompt=[[1], [1] * 5000], stream=True)
    assert not tenant.used("input_tokens")


def test_a_seeded_prompt_that_takes_many_steps_is_answered_as_it_is_from_the_cache(tenant):
    options = {"model": MODEL, "prompt": "go on " * 100, "seed": 1, "temperature": 1}
    cold, cached = (tenant.openai.with_options(max_retries=0).completions.create(**options) for _ in range(2))
    assert cached.usage.prompt_tokens_details.cached_tokens > 500
    assert cold.choices[0].text == cached.choices[0].text
