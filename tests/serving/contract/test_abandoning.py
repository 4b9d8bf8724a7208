"""What an engine did for a client that left is billed, and a whole answer is the sum of its stream."""

import httpx
import pytest

from tests.support.asking import MESSAGES, ask, near
from tests.support.server import eventually
from tests.support.tasks import MODEL

pytestmark = pytest.mark.timeout(900)

# The schema keeps the model from ending its answer.
NEVER_ENDING = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 100_000}}}


def is_rate_limited(client):
    return client.post("/v1/completions", json={"model": "nothing", "prompt": "a"}).status_code == 429


def test_a_stream_closed_before_its_first_token_is_billed_what_had_begun_and_uses_up_the_token_limit(server, tenant):
    customer = server.client(tenant.sdk.keys.create("a", tokens_per_minute=1000).api_key)
    body = {
        "model": MODEL,
        "prompt": [letter * 4000 for letter in "abcdefghijklmnop"],
        "max_tokens": 90,
        "stream": True,
    }
    with customer.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.status_code == 200
    prompts, remainder = divmod(eventually(lambda: tenant.used("input_tokens")), 4000)
    assert prompts <= 4 and not remainder  # a few more may begin before the client has gone
    assert prompts <= tenant.used("output_tokens") < 90
    assert is_rate_limited(customer)


def test_leaving_stops_the_answers_that_have_begun_and_the_prompts_that_have_not(tenant):
    body = {"model": MODEL, "prompt": ["a", *(letter * 3500 for letter in "bcdefghijklmnop")], "max_tokens": 500}
    with tenant.http.stream("POST", "/v1/completions", json=body | {"stream": True, "temperature": 0}) as reply:
        next(reply.iter_lines())
    assert eventually(lambda: tenant.used("input_tokens")) in range(1 + 3500, 5 * 3500, 3500)
    assert tenant.used("output_tokens") < 250


def test_a_whole_answer_that_is_not_waited_for_is_billed_as_far_as_it_got(tenant):
    warm_up = ask(tenant, MODEL, response_format=NEVER_ENDING).usage  # a schema is tried once for each tenant
    body = {"model": MODEL, "messages": MESSAGES, "n": 8, "max_tokens": 4000, "response_format": NEVER_ENDING}
    with pytest.raises(httpx.ReadTimeout):
        tenant.http.post("/v1/chat/completions", json=body, timeout=2)
    assert 0 < eventually(lambda: tenant.used("output_tokens") - warm_up.completion_tokens) < 8 * 4000
    assert tenant.used("input_tokens") == 2 * warm_up.prompt_tokens


def test_a_whole_answer_has_all_that_its_stream_has(tenant):
    options = {"model": MODEL, "prompt": ["one", "three"], "n": 2, "seed": 1, "max_tokens": 40, "logprobs": 2}
    options["extra_body"] = {"return_token_ids": True}
    whole = tenant.openai.completions.create(**options)
    parts = [chunk.choices[0] for chunk in tenant.openai.completions.create(**options, stream=True)]
    assert (whole.object, [choice.index for choice in whole.choices]) == ("text_completion", [0, 1, 2, 3])
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert (choice.text, choice.finish_reason) == ("".join(part.text for part in own), own[-1].finish_reason)
        assert choice.token_ids == [token_id for part in own for token_id in part.token_ids]
        assert choice.prompt_token_ids == own[0].prompt_token_ids
        assert choice.logprobs.token_logprobs == near([each for part in own for each in part.logprobs.token_logprobs])
        assert len(choice.logprobs.top_logprobs) == len(choice.logprobs.text_offset) == len(choice.token_ids)
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)


def test_a_token_id_beyond_the_vocabulary_is_a_400_that_costs_nothing(tenant):
    assert tenant.http.post("/v1/completions", json={"model": MODEL, "prompt": [999]}).status_code == 400
    assert tenant.sdk.usage.get().data == []
