"""Trained models on the embedded engine. `contract/` has what holds for every engine."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest

from tests.support.reference import assert_served_like_peft
from tests.support.server import Server, eventually
from tests.support.tasks import MODEL

MESSAGES = [{"role": "user", "content": "row 1"}]
GREEDY = {"messages": MESSAGES, "temperature": 0, "max_tokens": 12}
# The tiny model's greedy answer to this falls into a loop, and so runs to the limit.
ENDLESS = {"model": "test/long", "prompt": "go on", "temperature": 0, "max_tokens": 8000}
TOOL = {"type": "function", "function": {"name": "find"}}
MANY_PROPERTIES = {"properties": {f"{number:x}": {} for number in range(6000)}}
AMBIGUOUS = {"type": "string", "pattern": r"^((\w{1,50} ?){1,50}){1,50}$"}


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": definition}}


def ask(tenant, model, **options):
    return tenant.openai.chat.completions.create(model=model, **{**GREEDY, **options})


def text(reply):
    return reply.choices[0].message.content


def engine_load(server, model):
    (engine,) = server.replica_processes(f"shared:{model}", "tunery.engine.server")
    headers = {"Authorization": f"Bearer {server.engine_key(f'shared:{model}')}"}
    url = f"http://127.0.0.1:{engine.cmdline()[-1]}/load"
    assert httpx.get(url).status_code == 401
    return httpx.get(url, headers=headers).json()["server_load"]


def leave_while_generating(server, key):
    """Ask for a whole endless answer, and leave once the engine has been at work on it for a moment."""
    with server.unanswered(key, "/v1/completions", ENDLESS):
        eventually(lambda: engine_load(server, "test/long"))
        time.sleep(0.2)


def test_the_served_adapters_logprobs_equal_plain_pefts(trained, tiny_entry, tmp_path):
    tenant, job = trained
    assert_served_like_peft(tenant, job.fine_tuned_model, tiny_entry.source, MESSAGES, tmp_path)


def test_adapters_beyond_the_cache_answer_as_they_do_alone(trained):
    tenant, job = trained
    models = [MODEL, job.fine_tuned_model, *(c.fine_tuned_model_checkpoint for c in tenant.sdk.jobs.checkpoints(job))]

    def logprobs(model):
        return [entry.logprob for entry in ask(tenant, model, logprobs=True).choices[0].logprobs.content]

    alone = [logprobs(model) for model in models]
    assert len({round(sum(each), 2) for each in alone}) == 4  # the job's model is its last checkpoint
    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(logprobs, models * 6)) == [pytest.approx(each, abs=1e-3) for each in alone * 6]


def test_a_killed_agent_takes_its_engine_along_and_is_replaced(server, trained):
    tenant, job = trained
    before = text(ask(tenant, job.fine_tuned_model))
    old = server.workloads("tunery.engine")
    for process in server.workloads("tunery.engine.agent"):
        process.kill()
    eventually(lambda: not set(old) & set(server.workloads()), 10)
    reply = tenant.openai.with_options(max_retries=0).chat.completions.create(model=job.fine_tuned_model, **GREEDY)
    assert text(reply) == before


def test_a_stream_without_usage_is_billed_all_the_same(tenant):
    chunks = list(ask(tenant, MODEL, stream=True))
    assert [chunk.usage for chunk in chunks] == [None] * 12
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert tenant.used("output_tokens") == 12


def test_closing_a_stream_stops_generation_and_bills_the_part_once(server, tenant):
    with tenant.openai.completions.create(**ENDLESS, stream=True) as stream:
        for _ in range(5):
            next(stream)
        assert engine_load(server, "test/long") == 1
    eventually(lambda: engine_load(server, "test/long") == 0, 3)
    assert 5 <= eventually(lambda: tenant.used("output_tokens")) < 2000
    assert tenant.used("input_tokens") == len("go on")


def test_leaving_a_whole_request_stops_generation(server, tenant):
    tenant.openai.completions.create(**{**ENDLESS, "max_tokens": 1})
    leave_while_generating(server, tenant.key)
    eventually(lambda: engine_load(server, "test/long") == 0, 3)
    eventually(lambda: 1 < tenant.used("output_tokens") < 8000, 3)


def test_an_engine_that_dies_in_mid_stream_is_an_error_not_a_short_answer(server, tenant):
    with pytest.raises(openai.APIError, match="stopped in the middle"):
        for number, _ in enumerate(tenant.openai.completions.create(**ENDLESS, stream=True), start=1):
            if number == 3:
                for process in server.replica_processes("shared:test/long", "tunery.engine.server"):
                    process.kill()
    assert tenant.used("output_tokens") == number


def test_a_request_that_may_fill_the_cache_holds_up_no_other(server, tenant):
    with tenant.openai.completions.create(**ENDLESS, n=8, stream=True) as stream:
        next(stream)
        assert tenant.openai.completions.create(**{**ENDLESS, "max_tokens": 1}).choices
        assert engine_load(server, "test/long") >= 1


def test_abandoned_requests_use_up_a_keys_token_rate(server, tenant):
    tenant.openai.completions.create(**{**ENDLESS, "max_tokens": 1})  # waiting for a cold start uses up nothing
    key = tenant.sdk.keys.create("a", tokens_per_minute=5).api_key
    leave_while_generating(server, key)
    customer = server.client(key)
    eventually(lambda: customer.post("/v1/completions", json={"model": "nothing", "prompt": "a"}).status_code == 429, 5)


def test_one_customer_cannot_take_all_of_a_pools_places(server, tenant):
    customer = server.client(tenant.sdk.keys.create("a", scope="inference").api_key)
    with ExitStack() as streams:
        opened = [
            streams.enter_context(customer.stream("POST", "/v1/completions", json={**ENDLESS, "stream": True}))
            for _ in range(65)
        ]
        assert [stream.status_code for stream in opened] == [200] * 64 + [429]
    eventually(lambda: customer.post("/v1/completions", json={**ENDLESS, "max_tokens": 1}).is_success, 10)


def test_logprob_bytes_rebuild_the_answer(tenant):
    choice = ask(tenant, MODEL, logprobs=True, max_tokens=40).choices[0]
    raw = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).replace(b"<|start|>", b"")
    assert raw.decode(errors="replace") == choice.message.content
    assert len(raw) <= 40 and not raw.isascii()


def test_values_that_ask_for_nothing_are_accepted(tenant):
    neutral = {"tools": [], "store": False, "response_format": {"type": "text"}, "metadata": {"a": "b"}}
    assert text(ask(tenant, MODEL, temperature=1, top_p=0, **neutral)) == text(ask(tenant, MODEL))


def test_sampling_options(tenant):
    first, again, other = (
        [c.message.content for c in ask(tenant, MODEL, temperature=1, n=3, seed=s).choices] for s in (1, 1, 2)
    )
    assert first == again != other
    assert len(set(first)) == 3
    whole = text(ask(tenant, MODEL, max_tokens=40))
    stop = next(character for character in whole[3:] if character.isascii() and character not in whole[:3])
    stopped = ask(tenant, MODEL, max_tokens=40, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (whole.split(stop)[0], "stop")
    entry = ask(tenant, MODEL, logprobs=True, top_logprobs=3).choices[0].logprobs.content[0]
    assert [other.logprob == entry.logprob for other in entry.top_logprobs] == [True, False, False]
    assert ask(tenant, MODEL, max_tokens=None, max_completion_tokens=2).usage.completion_tokens == 2


def test_completions(tenant):
    create = tenant.openai.completions.create
    both = create(model=MODEL, prompt=["one", "three"], temperature=0, max_tokens=5, logprobs=2)
    assert (both.usage.prompt_tokens, len(both.choices[1].logprobs.token_logprobs)) == (8, 5)
    stream = create(model=MODEL, prompt="three", temperature=0, max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == both.choices[1].text
    assert create(model=MODEL, prompt=[1, 2, 3], max_tokens=1).usage.prompt_tokens == 3


@pytest.mark.parametrize(
    ("route", "changes", "status", "message"),
    [
        ("chat/completions", {"model": "nope"}, 404, "does not exist"),
        ("chat/completions", {"logit_bias": {"1": 1}}, 400, "logit_bias: this parameter is not supported"),
        ("chat/completions", {"cache_salt": "theirs"}, 400, "cache_salt: this parameter is not supported"),
        ("chat/completions", {"max_tokens": 250}, 400, "maximum context length is 256"),
        ("chat/completions", {"max_tokens": 250, "stream": True}, 400, "maximum context length"),
        ("chat/completions", {"messages": [{"role": "robot", "content": ""}]}, 400, "messages[0].role"),
        ("chat/completions", {"tools": [TOOL]}, 400, "tools: the chat template of test/tiny drops tools"),
        ("chat/completions", {"messages": [{"role": "tool", "content": "1", "tool_call_id": "a"}]}, 400, "drops tools"),
        ("chat/completions", {"messages": [{"role": "user"}]}, 400, "a user message needs content"),
        ("chat/completions", {"tool_choice": "required"}, 400, "tool_choice: tools has no function"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, 400, "json_schema: this field is required"),
        ("chat/completions", {"response_format": schema({"maxItems": 10**400})}, 400, "add up to at most 5,000"),
        ("chat/completions", {"response_format": schema({"title": "x" * 70_000})}, 400, "at most 64 kB"),
        ("chat/completions", {"response_format": schema(MANY_PROPERTIES)}, 400, "at most 2,000 properties"),
        ("chat/completions", {"response_format": schema(AMBIGUOUS)}, 400, "too many choices open at once"),
        ("completions", {"prompt": "a", "tools": [TOOL]}, 400, "tools: this parameter is not supported"),
        ("completions", {"prompt": "x" * 3_000_000}, 400, "beyond the model's context"),
        ("completions", {"prompt": [999]}, 400, "token ids must be below 259"),
        ("completions", {"prompt": [""]}, 400, "must not be empty"),
        ("completions", {"prompt": ["a"] * 9, "n": 2}, 400, "at most 16"),
    ],
)
def test_a_refused_request_says_why_and_costs_nothing(tenant, route, changes, status, message):
    body = {"model": MODEL, **(GREEDY if "chat" in route else {}), **changes}
    reply = tenant.http.post(f"/v1/{route}", json=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]
    assert tenant.sdk.usage.get().data == []


@pytest.mark.services
@pytest.mark.long
def test_a_pool_stops_when_idle_and_a_broken_one_answers_503(tmp_path, tiny_entry):
    config = Path(shutil.copytree(tiny_entry.source, tmp_path / "broken"), "config.json")
    config.write_text(json.dumps({"model_type": "unheard-of"}))
    broken = tiny_entry.model_copy(update={"id": "broken", "source": str(config.parent)})
    with Server(tmp_path / "data", tiny_entry, broken, pool_idle_seconds=3, cold_start_seconds=1) as server:
        tenant = server.tenant()

        def post(model):
            return tenant.http.post("/v1/chat/completions", json={"model": model, **GREEDY})

        cold = post(MODEL)
        assert (cold.status_code, cold.headers["Retry-After"]) == (503, "5")
        eventually(lambda: post(MODEL).is_success)
        eventually(lambda: not server.workloads(), 15)
        eventually(lambda: "cannot start: The base model cannot be loaded" in post("broken").json()["error"]["message"])
