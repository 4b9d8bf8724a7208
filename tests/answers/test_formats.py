"""Each format's reader, on texts as the real models write them, and against transformers' parser."""

import itertools
import json
import random
import time

import pytest
from transformers.utils.chat_parsing import parse_response
from trl import chat_template_utils

from tests.support.families import ROWS
from tests.support.formats import written_call
from tunery.answers.layout import Layout
from tunery.answers.reader import AnswerReader
from tunery.families.templates import listed_formats

PROPERTIES = {
    "code": {"type": "string"},
    "id": {"type": "integer"},
    "fast": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"$ref": "#/$defs/Size"},
    "loop": {"$ref": "#/properties/loop"},
    "days": {"type": "array"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"Size": {"enum": ["1", "2"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]
F7 = ("f", {"id": 7})
F8 = ("f", {"id": 8})
JSON7 = '{"name": "f", "arguments": {"id": 7}}'
LLAMA7 = '{"name": "f", "parameters": {"id": 7}}'
GEMMA7 = "<|tool_call>call:f{id:7}<tool_call|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def xml(**parameters):
    inside = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in parameters.items())
    return f"<tool_call>\n<function=f>\n{inside}</function>\n</tool_call>"


def layout_of(name, reasoning="possible", calls="tagged"):
    return Layout(reasoning, calls, listed_formats()[name], TOOLS)


def read(layout, pieces):
    reader = AnswerReader(layout)
    parts = [reader.read(piece, last=False) for piece in pieces[:-1]] + [reader.read(pieces[-1], last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


CASES = {
    "qwen-xml": [
        (f"Wait.\n\n{xml(id=7)}\n{xml(id=8)}", "", "Wait.", [F7, F8]),
        (xml(code=7, fast=True, note=None), "", "", [("f", {"code": "7", "fast": True, "note": None})]),
        (xml(size=1, loop=1, other="[1]", id="x"), "", "", [("f", {"size": "1", "loop": 1, "other": [1], "id": "x"})]),
        (xml(code='  "a"\n</tool_call>\n'), "", "", [("f", {"code": '  "a"\n</tool_call>\n'})]),
        (xml(), "", "", [("f", {})]),
        (f"<think>Hm.\n{xml(id=7)}", "Hm.", "", [F7]),
        (xml(id=7)[:-25], "", xml(id=7)[:-25], []),
        (xml(id="1e999"), "", xml(id="1e999"), []),
    ],
    "llama3": [
        (LLAMA7, "", "", [F7]),
        (f"Wait. <|python_tag|>{LLAMA7}; {LLAMA7};", "", "Wait.", [F7, F7]),
        ('{"type": "function", "name": "f", "parameters": {}}\nDone.', "", "Done.", [("f", {})]),
        (' {"name": "Ann"} ', "", ' {"name": "Ann"} ', []),
        (f"Like {LLAMA7}", "", f"Like {LLAMA7}", []),
        ("<|python_tag|>print(7)", "", "<tool_call>print(7)", []),
        ('{"name": "f", "parameters": {"a": "\\ud800"}}', "", '{"name": "f", "parameters": {"a": "\\ud800"}}', []),
        ("a<|reserved_special_token_12|> <b>", "", "a <b>", []),
        (f"<think>Hm.</think>\n{LLAMA7}", "Hm.", "", [F7]),
    ],
    "gemma4": [
        (f"<|channel>thought\nHm.\n<channel|>Wait.{GEMMA7}{GEMMA7}", "Hm.", "Wait.", [F7, F7]),
        ("<|channel>thought\n<channel|>Hi<unused7>", "", "Hi", []),
        ("<|channel>thought\nA<channel|>a <|channel>thought\nB<channel|>b", "A\nB", "a b", []),
        (
            '<|tool_call>call:f{None:None,a:[None,<|"|>None<|"|>]}<tool_call|>',
            "",
            "",
            [("f", {"None": None, "a": [None, "None"]})],
        ),
        (f"<|channel>thought\nHm.{GEMMA7}", "Hm.", "", [F7]),
        (
            '<|tool_call>call:get-it.v2{a b:<|"|>x,y:"\\<tool_call|><|"|>, c:{<|"|>d<|"|>:[null,"e,f:"]}}<tool_call|>',
            "",
            "",
            [("get-it.v2", {"a b": 'x,y:"\\<tool_call|>', "c": {"d": [None, "e,f:"]}})],
        ),
        ('<|tool_call>call:f{a:<|"|>b<|"|><tool_call|>', "", "<tool_call>call:f{a:b</tool_call>", []),
    ],
    "mistral": [
        (f"[TOOL_CALLS] [{JSON7}, {JSON7}]\n\nThat finds it.", "", "That finds it.", [F7, F7]),
        ('[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]f[ARGS]{"id": 7}[TOOL_CALLS]f[ARGS]{"id": 8}', "Hm.", "Wait.", [F7, F8]),
        ('[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"id": 7}', "", "", [F7]),
        ('[TOOL_CALLS]f[ARGS]{"code": "[TOOL_CALLS]"}', "", "", [("f", {"code": "[TOOL_CALLS]"})]),
        ('[TOOL_CALLS]f[ARGS]{"id', "", '<tool_call>f{"id', []),
        ("[TOOL_CALLS][]", "", "<tool_call>[]", []),
        (" [1] <s>a</s>[INST]", "", "[1] <s>a</s>", []),
    ],
    "phi4-mini": [
        (f"Wait.<|tool_call|>[{JSON7}, {JSON7}]<|/tool_call|>", "", "Wait.", [F7, F7]),
        (f"[{JSON7}]", "", "", [F7]),
        ("<think>Hm.</think>Hi", "Hm.", "Hi", []),
        (f"[1] <|tool_call|>[{JSON7}]", "", "[1]", [F7]),
        ('[{"name": "Ann"}]', "", '[{"name": "Ann"}]', []),
    ],
    "harmony": [
        (f"{ANALYSIS}<|channel|>final<|message|>Hi", "Hm.", "Hi", []),
        (f'{ANALYSIS}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{"id": 7}}', "Hm.", "", [F7]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.f<|channel|>analysis json"
            '<|message|>{"id": 7}',
            "",
            "Wait.",
            [F7],
        ),
        (" to=be, or to=functions.f", "", " to=be, or to=functions.f", []),
        (" to", "", " to", []),
        ("<|channel|>final<|message|>Use <pad> or <unk>.<|reserved_200013|>", "", "Use <pad> or <unk>.", []),
        (f"{ANALYSIS}<|channel|>", "Hm.", "", []),
        ("<|channel|>analysis to=python code<|message|>print(7)", "", "<tool_call>python print(7)", []),
    ],
}


@pytest.mark.parametrize(("name", "case"), [(name, case) for name, cases in CASES.items() for case in cases])
def test_an_answer_is_split_alike_whole_and_by_characters(name, case):
    text, *expected = case
    assert read(layout_of(name), [text]) == read(layout_of(name), [*text, ""]) == tuple(expected)


def fragments(name):
    """Return the markers of a format, and the texts of its cases cut at those."""
    markers = layout_of(name).markers
    texts = [case[0] for case in CASES.get(name, [(JSON7,)])]
    for marker in markers:
        texts = [part for text in texts for part in text.split(marker)]
    return [*markers, *markers, *texts, *filter(None, '  \n"\\{[<a'), "<pad>"]


@pytest.mark.parametrize("name", ["hermes", *CASES])
def test_where_the_text_is_cut_makes_no_difference(name):
    draw = random.Random(0)
    choices = fragments(name)
    for _ in range(1000):
        layout = layout_of(name, draw.choice([None, "possible", "opened"]), draw.choice([None, "tagged", "tagged"]))
        text = "".join(draw.choices(choices, k=draw.randrange(10)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randrange(len(text) + 1)))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        reasoning, content, calls = read(layout, [text])
        assert read(layout, pieces) == (reasoning, content, calls), (text, layout.reasoning, layout.calls)
        if layout.needs_special_tokens:
            assert not any(marker in reasoning or marker in content for marker in layout.markers), text


@pytest.mark.parametrize("name", ["hermes", *CASES])
def test_time_grows_no_faster_than_the_answer(name):
    """A reader that searched a call again for each marker in it would take minutes over one of these."""
    layout = layout_of(name)
    openings = {
        "qwen-xml": "<tool_call><function=f><parameter=code>",
        "gemma4": '<|tool_call>call:f{a:<|"|>',
        "harmony": " to=functions.f<|message|>",
    }
    syntax = layout.chat_format.calls
    opening = openings.get(name, syntax.opener + '{"a": "')
    started = time.process_time()
    for repeated in (syntax.closer or syntax.opener, syntax.opener, " ", '\\"'):
        for start in ("", opening):
            read(layout, [start + repeated * 10_000])
    assert time.process_time() - started < 3


# Each row's format here, TRL's template for transformers' parser, and the end of the prompt, which that parser needs.
LIBRARY = {
    "qwen3": ("hermes", chat_template_utils.qwen3_template, "<|im_start|>assistant\n"),
    "qwen3.5": ("qwen-xml", chat_template_utils.qwen3_5_template, "<|im_start|>assistant\n<think>\n"),
    "llama3": ("llama3", chat_template_utils.llama3_template, "<|start_header_id|>assistant<|end_header_id|>\n\n"),
    "gemma4": ("gemma4", chat_template_utils.gemma4_template, "<|turn>model\n"),
    "gpt-oss": ("harmony", chat_template_utils.gptoss_template, "<|start|>assistant"),
}


@pytest.mark.parametrize("row", LIBRARY)
@pytest.mark.parametrize(
    "arguments", [{}, {"id": 7, "code": "7", "fast": False}, {"code": 'é "a",\nb: {c}', "days": [1.5, {"a": None}]}]
)
def test_transformers_parser_reads_the_same(row, arguments):
    name, response_template, prompt = LIBRARY[row]
    text = written_call(row, "f", arguments, None if row == "llama3" else "Look it up.")
    theirs = parse_response(text, response_template, prefix=prompt, tools=TOOLS)
    their_reasoning = theirs.get("reasoning_content") or theirs.get("thinking") or ""
    their_calls = [(call["function"]["name"], call["function"]["arguments"]) for call in theirs["tool_calls"]]
    for end_token in ROWS[row].tokens.ends.split():
        text = text.removesuffix(end_token)
    layout = layout_of(name, "opened" if row == "qwen3.5" else "possible")
    assert read(layout, [text]) == (their_reasoning, theirs.get("content", "").strip(), their_calls)
    assert their_calls == [("f", arguments)]
