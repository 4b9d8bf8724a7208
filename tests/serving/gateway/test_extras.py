"""What other servers' clients add to a request, the switch for thinking, and the advice in the gateway's refusals."""

from types import SimpleNamespace

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from pydantic import ValidationError

from tests.support import tiny
from tests.support.tasks import MODEL
from tunery.core.errors import ApiError
from tunery.schemas.base import explain
from tunery.schemas.inference import ChatRequest, CompletionRequest
from tunery.schemas.models import CatalogEntry
from tunery.serving.gateway.chat_requests import translate

HELLO = {"role": "user", "content": "Hi"}
CHAT = {"model": MODEL, "messages": [HELLO]}
COMPLETION = {"model": MODEL, "prompt": "Hi"}
FIND = {"type": "function", "function": {"name": "find"}}
CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": "{}"}}
CACHED = {"cache_control": {"type": "ephemeral"}}
JSON = {"response_format": {"type": "json_object"}}
TOOL_MODEL = "test/extras"
HARMLESS = [
    {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "safety_identifier": "b", "service_tier": "flex"},
    {"verbosity": "low", "prediction": {"type": "content", "content": "Hello"}, "modalities": ["text"]},
    {"functions": [], "function_call": "none", "tools": [], "stop": "", "logit_bias": {}, "extra_body": {}},
    {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0, "skip_special_tokens": True, "priority": 0},
    {"chat_template_kwargs": {}, "response_format": {"type": "text"}, "usage": {"include": True}},
]


def holding(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize("extras", HARMLESS)
@pytest.mark.parametrize(("request_type", "body"), [(ChatRequest, CHAT), (CompletionRequest, COMPLETION)])
def test_hints_and_neutral_values_change_nothing(request_type, body, extras):
    assert request_type.model_validate(body | extras).model_dump() == request_type.model_validate(body).model_dump()


@pytest.mark.parametrize(
    ("request_type", "body", "params"),
    [(ChatRequest, CHAT, chat_create_params), (CompletionRequest, COMPLETION, completion_create_params)],
)
def test_every_parameter_of_openais_client_may_be_null_and_few_are_unknown(request_type, body, params):
    names = params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert request_type.model_validate(dict.fromkeys(names) | body) == request_type.model_validate(body)
    known = {*request_type.model_fields, *request_type.hints, *request_type.neutral_values}
    assert names - known <= {"audio", "moderation", "web_search_options"}


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"max_tokens": -1, "reasoning_effort": "high"}, {}),
        ({"stream_options": {"include_usage": None}, "metadata": {"a": None}}, {"stream_options": {}}),
        ({"tools": [FIND | CACHED | {"strict": True, "custom": None}]}, {"tools": [FIND]}),
        ({"tools": [FIND | {"function": {"name": "find", "return": {}, "defer_loading": False}}]}, {"tools": [FIND]}),
        ({"response_format": {"type": "text", "json_schema": None}}, {}),
        ({"response_format": {"type": "json_object", "schema": None, "strict": True}}, JSON),
        ({"response_format": {"type": "json_object", "schema": {"const": None}}}, holding({"const": None})),
        ({"messages": [{"role": "user", "name": "Ada", "content": [{"type": "text", "text": "Hi"} | CACHED]}]}, {}),
        (
            {"messages": [{"role": "assistant", "tool_calls": [CALL | {"type": None, "index": 0}], "audio": None}]},
            {"messages": [{"role": "assistant", "tool_calls": [CALL]}]},
        ),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}]},
            {"messages": [{"role": "assistant", "content": "No"}]},
        ),
        (
            {"messages": [{"role": "assistant", "reasoning": None, "reasoning_content": "Hm"}]},
            {"messages": [{"role": "assistant", "reasoning": "Hm"}]},
        ),
    ],
)
def test_extras_are_harmless_at_any_depth(given, plain):
    assert ChatRequest.model_validate(CHAT | given).model_dump() == ChatRequest(**CHAT | plain).model_dump()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"temprature": 0}, "temprature: this parameter is not supported (did you mean temperature?)"),
        ({"top_k": 20}, "top_k: this parameter is not supported, except as 0 or -1"),
        ({"modalities": ["text", "audio"]}, "modalities: this parameter is not supported"),
        ({"web_search_options": {}}, "web_search_options: this parameter is not supported"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs.enable_thinkng: this parameter"),
        ({"chat_template_kwargs": {"preserve_thinking": True}}, "chat_template_kwargs.preserve_thinking: this"),
        ({"chat_template_kwargs": {"tools": [FIND]}}, "chat_template_kwargs.tools: this parameter"),
        ({"tools": [FIND | {"function": {"name": "a", "paramters": {}}}]}, "tools[0].function.paramters: this"),
        ({"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "response_format.type: must be"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking differs"),
    ],
)
def test_a_mistake_or_a_wish_that_is_not_met_is_refused_by_name(given, message):
    with pytest.raises(ValidationError) as refusal:
        ChatRequest.model_validate(CHAT | given)
    assert explain(refusal.value.errors()).message.startswith(message)


def translated(mode, trained_to_think, given):
    base = CatalogEntry(
        id="a/b", source="a", context_length=256, prices=tiny.PRICES, thinking=mode, opens_thinking=True
    )
    return translate(ChatRequest.model_validate(CHAT | given), SimpleNamespace(base=base, thinking=trained_to_think))


@pytest.mark.parametrize(
    ("trained_to_think", "given", "thinks"),
    [
        (False, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (False, {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}, True),
        (False, {"enable_thinking": True, "reasoning_effort": "none"}, True),
        (False, {"reasoning_effort": "high"}, False),
        (True, {"chat_template_kwargs": {"enable_thinking": None}}, True),
        (True, {"chat_template_kwargs": {"thinking": False}}, False),
        (True, {"reasoning_effort": "none"}, False),
        (True, {"thinking": {"type": "disabled"}}, False),
    ],
)
def test_a_request_switches_thinking_in_the_prompt_and_in_the_reader(trained_to_think, given, thinks):
    request = translated("optional", trained_to_think, given)
    assert request.fields["chat_template_kwargs"] == {"enable_thinking": thinks}
    assert (request.layout.reasoning == "opened") == thinks


@pytest.mark.parametrize(
    ("mode", "switch", "rest"), [("never", True, {}), ("always", False, {}), ("optional", True, JSON)]
)
def test_a_switch_that_cannot_be_honoured_is_refused_until_it_is_left_out(mode, switch, rest):
    with pytest.raises(ApiError, match="Leave enable_thinking out"):
        translated(mode, False, rest | {"enable_thinking": switch})
    assert translated(mode, False, rest).fields["messages"] == [HELLO]


def post(tenant, **changes):
    return tenant.http.post("/v1/chat/completions", json=CHAT | {"max_tokens": 2, "temperature": 0} | changes)


@pytest.mark.services
def test_an_answer_is_the_same_with_every_extra(tenant):
    extras = {name: value for each in HARMLESS for name, value in each.items()}
    extras |= {"chat_template_kwargs": {"enable_thinking": False}, "stream_options": {"include_obfuscation": True}}
    assert post(tenant, **extras).json()["choices"] == post(tenant).json()["choices"]


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ({"top_k": 20}, "except as 0 or -1", {"top_k": -1}),
        ({"max_token": 1}, "did you mean max_tokens", {"max_tokens": 1}),
        ({"top_logprobs": 1}, "needs logprobs set to true", {"top_logprobs": 1, "logprobs": True}),
        ({"max_tokens": 250}, "lower max_tokens", {"max_tokens": 3}),
        (
            holding({"type": "string", "pattern": "^.*[aeiou].{20}$"}),
            "simpler",
            holding({"type": "string", "pattern": "^.*[aeiou]$"}),
        ),
    ],
)
def test_following_a_refusals_advice_gets_an_answer(tenant, wrong, advice, right):
    assert advice in post(tenant, **wrong).json()["error"]["message"]
    assert post(tenant, **right).is_success


def test_a_request_to_store_succeeds_once_traffic_is_enabled(tenant):
    assert "`tunery traffic enable`" in post(tenant, store=True).json()["error"]["message"]
    tenant.sdk.traffic.configure(enabled=True)
    assert post(tenant, store=True).is_success


@pytest.mark.services
def test_the_advice_on_models_and_tools_works(server, tenant, tiny_entry):
    server.add_untried(tiny_entry.model_copy(update={"id": TOOL_MODEL, "chat_template": tiny.TOOL_TEMPLATE}))
    assert TOOL_MODEL in [model.id for model in tenant.openai.models.list()]
    assert "Use one from GET /v1/models" in post(tenant, model="nope").json()["error"]["message"]
    assert "Choose a model that lists `tools`" in post(tenant, tools=[FIND]).json()["error"]["message"]
    both = {"model": TOOL_MODEL, "tools": [FIND], **JSON}
    assert 'only if tool_choice is "none"' in post(tenant, **both).json()["error"]["message"]
    assert post(tenant, **both, tool_choice="none").is_success
