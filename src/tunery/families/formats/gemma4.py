"""The format of Gemma 4. Arguments are JSON with bare keys, and with a token of its own around each string.

    <|channel>thought
    reasoning<channel|>content<|tool_call>call:find{city:<|"|>Oslo<|"|>,id:7}<tool_call|>

The model ends a turn of calls with `<|tool_response>`, and goes on after the results in the same turn.
"""

import json
import re

from pydantic_core import from_json

from tunery.families.formats.chat_format import CallSyntax, ChatFormat, ParsedCalls, Tools
from tunery.families.formats.json_calls import function_call
from tunery.families.formats.preludes import UNASKED_RESULTS_AS_USER, for_each_message

_QUOTE = '<|"|>'
_CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
# The first branch steps over a string in JSON's own quotes, which the model sometimes writes.
_STRING_KEY_OR_NONE = re.compile(r'"(?:\\.|[^"\\])*"?|(?<=[{,])(?P<key>[^{}\[\],:"]+):|None', re.DOTALL)


def _parse(text: str, _: Tools) -> ParsedCalls:
    call = _CALL.match(text)
    if not call:
        raise ValueError("a call must start with its function")
    parts = call[2].split(_QUOTE)  # every second part is a string
    parts[1::2] = [json.dumps(string) for string in parts[1::2]]
    arguments = _STRING_KEY_OR_NONE.sub(_as_json, "".join(parts))
    return ParsedCalls([function_call(call[1], from_json(arguments))])


def _as_json(match: re.Match[str]) -> str:
    if match[0] == "None":  # most revisions of the chat template write null as Python does
        return "null"
    return f"{json.dumps(match['key'].strip())}:" if match["key"] else match[0]


# The template writes a turn's text after its calls' results, and then ends the turn that the model should go on with.
_NO_TEXT_BESIDE_ANSWERED_CALLS = for_each_message("""
{%- set message = dict(message, content="") if message.tool_calls and not loop.last else message -%}
{%- set rewritten.messages = rewritten.messages + [message] -%}
""")

# Only the later revisions of the template open the reasoning after results. With this, every revision does.
_TAKE_OVER_AFTER_RESULTS = """
{%- set thinks_after_results = add_generation_prompt and enable_thinking and messages[-1].role == "tool" -%}
{%- set add_generation_prompt = add_generation_prompt and not thinks_after_results -%}
"""

GEMMA4 = ChatFormat(
    "gemma4",
    CallSyntax("<|tool_call>", "<tool_call|>", _parse, re.compile(f"({re.escape(_QUOTE)})")),
    reasoning_opener="<|channel>thought",
    reasoning_closer="<channel|>",
    special_tokens=(
        *("<|channel>thought", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", _QUOTE),
        *("<|tool>", "<tool|>", "<tool_response|>", "<|think|>", "<|turn>", "<bos>"),
    ),
    placeholders=r"<(?:pad|unk|mask|unused\d{1,4})>",
    prelude=UNASKED_RESULTS_AS_USER + _NO_TEXT_BESIDE_ANSWERED_CALLS + _TAKE_OVER_AFTER_RESULTS,
    epilogue=r'{{- "<|channel>thought\n" if thinks_after_results -}}',
    empty_reasoning="<|channel>thought\n<channel|>",
    opens_thinking_after_results=True,
    max_messages=1024,
)
