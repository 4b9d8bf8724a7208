"""Each family's calls and reasoning, through its real template and its tokens, in training and as they are served."""

import json
import shutil
from concurrent.futures import Future
from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support import desk
from tests.support.episodes import play_turns
from tests.support.families import ROWS
from tests.support.formats import THINKING_ROWS, with_abilities, written_call
from tunery.answers.layout import Layout
from tunery.datasets.conversations import Conversation
from tunery.datasets.rows import Row
from tunery.engine.model import LoadedModel
from tunery.engine.text import TextStream, Tokenizer
from tunery.engine.tokens import SamplingParams, Token
from tunery.environments.backends import open_environment
from tunery.environments.episodes import MALFORMED
from tunery.families.templates import format_of, template_of
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Host
from tunery.runner.rollouts.episodes import read_turn
from tunery.runner.rollouts.grader_workers import GraderWorkers, TaskGrader
from tunery.runner.rollouts.grading import GroupSampler, OpenTask, Purpose
from tunery.runner.rollouts.sampler import Sample
from tunery.runner.training.sft_examples import sft_examples
from tunery.schemas.base import InvalidInputError
from tunery.schemas.environments import PythonEnvironment
from tunery.schemas.inference import ChatRequest
from tunery.schemas.messages import ChatMessage
from tunery.schemas.tasks import Task
from tunery.serving.gateway.chat_requests import translate
from tunery.serving.gateway.chat_responses import ChoiceRewriter

FORMATS = {
    "qwen2.5": (None, "never"),
    "qwen3": (None, "optional"),
    "qwen3.5": ("qwen-xml", "optional"),
    "llama3": ("llama3", "never"),
    "gemma3-text": ("hermes-prompted", "never"),
    "gemma4": ("gemma4", "optional"),
    "gemma4-moe": ("gemma4", "optional"),
    "mistral": ("mistral", "never"),
    "mistral3": ("mistral", "optional"),
    "phi4": ("hermes-prompted", "never"),
    "phi4-mini": ("phi4-mini", "never"),
    "smollm3": ("hermes-calls-supplied", "optional"),
    "gpt-oss": ("harmony", "optional"),
}
each_row = pytest.mark.parametrize("row", FORMATS)
each_mode = pytest.mark.parametrize(
    ("row", "thinking"), [(row, False) for row in FORMATS] + [(row, True) for row in FORMATS if row in THINKING_ROWS]
)

ARGUMENTS = {
    "city": 'Café "7"\n東京',
    "code": "7",
    "days": [1, 2.5],
    "fast": True,
    "id": 7,
    "where": {"near": "a, b: c"},
}
TYPES = {"city": "string", "code": "string", "days": "array", "fast": "boolean", "id": "integer", "where": "object"}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Where is 7?"}


@pytest.fixture(scope="module")
def model_of(family_entry):
    """Everything of a loaded model but its network."""

    @cache
    def load(row):
        entry = with_abilities(family_entry(row))
        tokenizer = Tokenizer(Path(entry.source), template_of(entry, Path(entry.source)))
        end_ids = frozenset(tokenizer.hf_tokenizer.convert_tokens_to_ids(ROWS[row].tokens.ends.split()))
        return LoadedModel(entry, None, None, tokenizer, end_ids)

    return load


def encode(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def sampled(model, token_ids):
    """Return the tokens as a sampler would, which stops at the first end token."""
    assert [token_id in model.end_ids for token_id in token_ids] == [False] * (len(token_ids) - 1) + [True]
    return [Token(0, each, -1, -0.5, [], "stop" if each in model.end_ids else None) for each in token_ids]


def taught(model, messages, thinking, tools=TOOLS):
    """Return the tokens that a supervised job learns for the last turn."""
    earlier = [message | {"weight": 0} for message in messages[:-1]]
    conversation = Conversation(messages=[*earlier, messages[-1]], tools=tools)
    (example,) = sft_examples(conversation, model.tokenizer, model.entry, thinking)
    prompt = translate_for(model, messages[:-1], thinking, tools)[1]
    assert example.token_ids[: len(prompt)] == prompt
    assert example.sampled.index(True) == len(prompt)
    return example.token_ids[len(prompt) :]


def translate_for(model, messages, thinking, tools=TOOLS, **options):
    """Return what the gateway asks of an engine, and the prompt that the embedded engine makes of that."""
    request = ChatRequest(model="any", messages=messages, tools=tools, **options)
    asked = translate(request, SimpleNamespace(base=model.entry, thinking=thinking))
    sent = [ChatMessage.model_validate(message) for message in asked.fields["messages"]]
    return asked, model.tokenizer.render(sent, **asked.fields["chat_template_kwargs"])


def served(model, messages, thinking, token_ids, tools=TOOLS):
    """Return the reasoning, content and calls that a client is streamed when the model writes these tokens."""
    asked, _ = translate_for(model, messages, thinking, tools)
    stream = TextStream(model.tokenizer, [], asked.fields.get("skip_special_tokens", True))
    rewriter = ChoiceRewriter(asked.layout, parallel_calls=True)
    deltas = []
    for token in sampled(model, token_ids):
        text = stream.push(None if token.finish_reason else token.id, last=bool(token.finish_reason))
        choice = {"index": 0, "delta": {"content": text}, "finish_reason": token.finish_reason}
        rewriter.rewrite(choice)
        deltas.append(choice["delta"])
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    reasoning, content = ("".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning", "content"))

    layout = Layout.of(model.entry, thinking, tools or (), messages[-1]["role"] == "tool")
    graded = read_turn(model, layout, sampled(model, token_ids))
    assert (graded.reasoning, graded.content, [call.model_dump() for call in graded.calls]) == (
        reasoning,
        content,
        calls,
    )
    return reasoning, content, [(call["name"], json.loads(call["arguments"])) for call in calls]


def calling(*arguments, call_id="call00000", **fields):
    functions = [{"name": "find", "arguments": json.dumps(each)} for each in arguments]
    calls = [{"id": call_id[:-1] + str(at), "function": function} for at, function in enumerate(functions)]
    return {"role": "assistant", "tool_calls": calls, **fields}


@each_row
def test_adding_a_model_finds_its_format(model_of, row):
    entry = model_of(row).entry
    assert (entry.chat_format, entry.thinking) == FORMATS[row]
    assert entry.takes_tools


@each_mode
def test_a_call_is_taught_in_the_familys_own_form_and_read_back(model_of, row, thinking):
    model = model_of(row)
    reasoning = "Look it up." if thinking else ""
    token_ids = taught(model, [SYSTEM, QUESTION, calling(ARGUMENTS, reasoning=reasoning)], thinking)
    assert model.tokenizer.decode(token_ids, False) == written_call(row, "find", ARGUMENTS, reasoning)
    assert served(model, [SYSTEM, QUESTION], thinking, token_ids) == (reasoning, "", [("find", ARGUMENTS)])


@each_mode
def test_an_answer_is_taught_and_read_back_with_no_tools_and_after_results(model_of, row, thinking):
    model = model_of(row)
    answer = {"role": "assistant", "content": "[In] <Oslo>.", "reasoning": "So." if thinking else ""}
    result = {"role": "tool", "content": "Oslo", "tool_call_id": "call00000"}
    called = calling({"id": 7}, content="Wait.", reasoning="Look." if thinking else "")
    for history, tools in [([SYSTEM, QUESTION], None), ([QUESTION, called, result], TOOLS)]:
        token_ids = taught(model, [*history, answer], thinking, tools)
        assert served(model, history, thinking, token_ids, tools) == (answer["reasoning"], answer["content"], [])


GREETING = {"role": "assistant", "content": "Welcome", "reasoning": ""}
RESULT = {"role": "tool", "content": "Oslo", "tool_call_id": "call00000"}
# Conversations that a voice agent has to continue, and that some makers' templates refuse or cut.
HISTORIES = [
    [SYSTEM],
    [SYSTEM, GREETING, QUESTION],
    [GREETING, QUESTION],
    [SYSTEM, GREETING, {"role": "user", "content": "Hello?"}, QUESTION],
    [calling({"id": 7}), RESULT],
    [GREETING, QUESTION, {"role": "assistant", "content": "Wait."}, calling({"id": 7}), RESULT],
]


@each_mode
def test_a_job_samples_a_next_move_from_the_served_prompt_and_grades_the_served_calls(model_of, row, thinking):
    model = model_of(row)
    reasoning = "Look it up." if thinking else ""
    task = Task(name="moves", training_file="file", grader={"type": "tool_calls"})
    for history in HISTORIES:
        token_ids = taught(model, [*history, calling(ARGUMENTS, reasoning=reasoning)], thinking)
        prompts = []

        def start(given, *_, token_ids=token_ids, prompts=prompts):
            prompts += given
            sample = Future()
            sample.set_result(Sample.of(model, given[0], sampled(model, token_ids)))
            return [sample]

        item = Row(1, json.dumps({"messages": history, "tools": TOOLS, "reference": calling(ARGUMENTS)}))
        grader = TaskGrader(task.grader)
        with closing(GraderWorkers([grader], Host(LocalSandboxes(None), 5, None), None)) as workers:
            groups = GroupSampler(model, SimpleNamespace(start=start), thinking, workers)
            rows = [(OpenTask(task, None, None, grader, None), item)]
            (group,) = groups.groups(Purpose(1, "training", {}), rows, 1, SamplingParams(len(token_ids)))
        (answer,) = group.answers
        assert group.replies[0].value == 1
        assert prompts == [translate_for(model, history, thinking)[1]]
        text = model.tokenizer.decode(prompts[0], False)
        assert all(part in text for part in ["where", *(message.get("content", "") for message in history)]), text
        (call,) = (each["function"] for each in answer.sample["output_tools"])
        graded = answer.reasoning, answer.text, [(call["name"], json.loads(call["arguments"]))]
        assert graded == served(model, history, thinking, token_ids) == (reasoning, "", [("find", ARGUMENTS)])


@each_mode
@pytest.mark.parametrize("system", [[SYSTEM], []], ids=["system", "bare"])
def test_a_conversation_that_the_assistant_opens_is_learned_from_the_served_prompts(model_of, row, thinking, system):
    model = model_of(row)
    greeting = GREETING | {"reasoning": "Greet." if thinking else ""}
    messages = [*system, greeting, QUESTION, greeting | {"content": "Oslo"}]
    examples = sft_examples(Conversation(messages=messages), model.tokenizer, model.entry, thinking)
    opening = translate_for(model, system or [SYSTEM | {"content": ""}], thinking, None)[1]
    assert examples[0].token_ids[: examples[0].sampled.index(True)] == opening
    assert not system or SYSTEM["content"] in model.tokenizer.decode(opening)
    learned = [token for each in examples for token, own in zip(each.token_ids, each.sampled, strict=True) if own]
    text = model.tokenizer.decode(learned)
    assert "Welcome" in text and "Oslo" in text and QUESTION["content"] not in text


@each_row
def test_every_system_message_reaches_the_model(model_of, row):
    model = model_of(row)
    later = {"role": "system", "content": "Wrap up."}
    results = [calling({"id": 7}), RESULT]
    for turns in [GREETING, later], [*results, later], [GREETING, later, *results]:
        prompt = model.tokenizer.decode(translate_for(model, [SYSTEM, QUESTION, *turns], False)[1])
        assert [prompt.count(turn["content"]) for turn in (SYSTEM, QUESTION, later)] == [1, 1, 1]


def test_an_answer_that_ends_in_a_special_token_is_taught_with_its_end_token(model_of):
    model = model_of("qwen2.5")
    token_ids = taught(model, [QUESTION, {"role": "assistant", "content": "Oslo<|vision_end|>"}], False, None)
    assert model.tokenizer.decode(token_ids, False) == "Oslo<|vision_end|><|im_end|>"


@pytest.mark.parametrize("row", ["gemma4", "gpt-oss", "mistral"])
def test_a_supervised_rows_results_need_no_ids(model_of, row):
    model = model_of(row)
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("find", "count")]
    called = {"role": "assistant", "tool_calls": calls, "weight": 0}

    def example(*call_ids):
        results = [{"role": "tool", "content": "Oslo", "tool_call_id": call_id} for call_id in call_ids]
        conversation = Conversation(messages=[QUESTION, called, *results, {"role": "assistant", "content": "Oslo"}])
        return sft_examples(conversation, model.tokenizer, model.entry, False)

    assert example(None, None) == example("call00000", "call00001") != example("call00001", "call00000")


def test_mistrals_prompt_does_not_depend_on_the_order_in_which_vllm_puts_a_calls_keys(model_of):
    def prompt(function):
        called = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "function": function}]}
        return model_of("mistral").tokenizer.hf_tokenizer.apply_chat_template([QUESTION, called], tokenize=False)

    assert prompt({"arguments": {}, "name": "find"}) == prompt({"name": "find", "arguments": {}})


@pytest.mark.parametrize(("row", "chat_format"), [("qwen2.5", None), ("mistral3", "hermes-prompted")])
def test_a_checkpoint_may_have_only_its_processors_template(family_entry, tmp_path, row, chat_format):
    folder = Path(shutil.copytree(family_entry(row).source, tmp_path / "model"))
    (folder / "chat_template.jinja").unlink()
    template = "{% for message in messages %}[{{ message.content }}]{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    entry = with_abilities(family_entry(row).model_copy(update={"source": str(folder)}))
    assert entry.chat_format == chat_format
    tokenizer = Tokenizer(folder, template_of(entry, folder))
    assert tokenizer.render_text([ChatMessage(**QUESTION)], False, None, True) == "[Where is 7?]"


def test_a_turn_that_would_be_learned_inside_its_reasoning_is_refused(model_of):
    result = {"role": "tool", "content": "Oslo", "tool_call_id": "call00000"}
    earlier = [QUESTION, calling({"id": 7}), result]
    answer = {"role": "assistant", "content": "Oslo"}
    with pytest.raises(InvalidInputError, match="give it reasoning"):
        taught(model_of("gemma4"), [*earlier, answer], True)
    assert taught(model_of("gemma4"), [*earlier, answer | {"reasoning": "It says Oslo."}], True)


def test_a_turn_is_learned_though_the_date_in_its_prompt_changes_meanwhile(model_of, monkeypatch):
    days = iter([datetime(2030, 1, 1)] + [datetime(2030, 1, 2)] * 3)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: next(days)))
    model = model_of("gpt-oss")
    conversation = Conversation(messages=[QUESTION, {"role": "assistant", "content": "Oslo"}])
    (example,) = sft_examples(conversation, model.tokenizer, model.entry, False)
    text = model.tokenizer.decode(example.token_ids, False)
    assert "2030-01-01" in text
    assert text.endswith("<|channel|>final<|message|>Oslo<|return|>")


@each_row
def test_several_calls_in_a_turn(model_of, row):
    model = model_of(row)
    both = calling({"id": 7}, {"id": 8}, call_id="call_a_clients_own_id_0")
    results = [
        {"role": "tool", "content": city, "tool_call_id": call["id"]}
        for city, call in zip(["Oslo", "Bergen"], both["tool_calls"], strict=True)
    ]
    _, prompt = translate_for(model, [QUESTION, both, *results, {"role": "user", "content": "Thanks"}], False)
    history = model.tokenizer.decode(prompt, False).partition(QUESTION["content"])[2]
    assert all(text in history for text in ("7", "8", "Oslo", "Bergen", "Thanks"))
    if row == "gpt-oss":
        with pytest.raises(InvalidInputError, match="one tool call in a turn"):
            taught(model, [QUESTION, both], False)
    else:
        calls = served(model, [QUESTION], False, taught(model, [QUESTION, both], False))[2]
        assert calls == [("find", {"id": 7}), ("find", {"id": 8})]


@each_row
def test_a_prompt_with_no_tools_is_that_of_the_models_own_template(model_of, row):
    model = model_of(row)
    thinking = row == "gpt-oss"  # its own template cannot turn thinking off
    messages = [SYSTEM, QUESTION, {"role": "assistant", "content": "Oslo"}, QUESTION]
    stock = AutoTokenizer.from_pretrained(model.entry.source)
    expected = stock.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)["input_ids"]
    assert translate_for(model, messages, thinking, None)[1] == expected


@each_row
def test_a_merged_models_template_gets_no_second_prelude(model_of, row):
    model = model_of(row)
    merged = model.tokenizer.hf_tokenizer.chat_template
    assert format_of(model.entry).around(merged) == merged


@pytest.mark.parametrize(
    "options", [{"tool_choice": "required"}, {"tools": None, "response_format": {"type": "json_object"}}]
)
def test_gpt_oss_writes_json_that_a_schema_holds_in_its_final_message(model_of, options):
    model = model_of("gpt-oss")
    _, prompt = translate_for(model, [QUESTION], True, **options)
    assert model.tokenizer.decode(prompt, False).endswith("<|start|>assistant<|channel|>final<|message|>")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    host = Host(LocalSandboxes(tmp_path_factory.mktemp("sandboxes")), 5, None)
    with open_environment(PythonEnvironment(**desk.python()), host) as environment:
        yield environment


@each_mode
def test_an_episode_keeps_its_tokens_and_sees_what_a_served_model_would(model_of, environment, row, thinking):
    model = model_of(row)
    reasoning = "Add." if thinking else ""
    question = desk.ITEM["messages"]
    call = encode(model, written_call(row, "add", {"n": 2}, reasoning))
    called = {"id": "call00000", "function": {"name": "add", "arguments": '{"n": 2}'}}
    history = [
        *question,
        {"role": "assistant", "tool_calls": [called], "reasoning": reasoning},
        {"role": "tool", "content": "3", "tool_call_id": "call00000"},
    ]
    last = {"role": "assistant", "content": "ok", "reasoning": reasoning}
    turns = [call, taught(model, [*history, last], thinking, environment.tools)]
    sample, answer, prompts = play(model, environment, thinking, turns)

    assert (answer.text, answer.reasoning, answer.environment_reward) == ("ok", reasoning, 1.1)
    rollout = sample.rollout(0, 1)
    assert [each for each, own in zip(rollout.token_ids, rollout.sampled, strict=True) if own] == turns[0] + turns[1]
    # A template may drop an earlier turn's empty reasoning, so the prompts are compared from the call on.
    served_prompt = translate_for(model, history, thinking, environment.tools)[1]
    from_the_call = prompts[1][len(prompts[0]) :]
    assert from_the_call[: len(call)] == call
    assert served_prompt[-len(from_the_call) :] == from_the_call


@each_row
def test_a_malformed_call_gets_an_error_in_an_episode_and_when_served(model_of, environment, row):
    model = model_of(row)
    broken = written_call(row, "add", {"n": 2}).replace("}", "").replace("</function>", "")
    broken = encode(model, "<|python_tag|>" + broken if row == "llama3" else broken)
    _, answer, prompts = play(model, environment, False, [broken, encode(model, written_call(row, "add", {"n": 2}))])
    assert answer.turns[1]["content"] == MALFORMED
    assert not any(token in answer.turns[0]["content"] for token in ROWS[row].tokens.special.split())
    _, served_prompt = translate_for(model, [*desk.ITEM["messages"], *answer.turns[:2]], False, environment.tools)
    assert all(MALFORMED in model.tokenizer.decode(prompt) for prompt in (prompts[1], served_prompt))


def play(model, environment, thinking, turns):
    """Play an episode in which the model writes these turns, and which has no room for more."""
    turns = [[token.id for token in sampled(model, turn)] for turn in turns]
    return play_turns(model, environment, turns, sum(map(len, turns)), thinking)
