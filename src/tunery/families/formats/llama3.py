"""The format of Llama 3.1 and later. A call is JSON that opens the answer, or that follows `<|python_tag|>`.

{"name": "find", "parameters": {"id": 7}}; {"name": "find", "parameters": {"id": 8}}
"""

import re

from tunery.families.formats.chat_format import CallSyntax, ChatFormat, ParsedCalls, Tools
from tunery.families.formats.json_calls import JSON_QUOTES, json_at, named_call
from tunery.families.formats.preludes import for_each_message

_BEFORE_ANOTHER_CALL = re.compile(r"[\s;]*(?=\{)")


def _parse(text: str, _: Tools) -> ParsedCalls:
    value, end = json_at(text)
    calls = [named_call(value)]
    while separator := _BEFORE_ANOTHER_CALL.match(text, end):
        value, end = json_at(text, separator.end())
        calls.append(named_call(value))
    return ParsedCalls(calls, text[end:].removeprefix(";"))


# The models write several calls in a turn, but their templates refuse to.
_SEVERAL_CALLS_AS_CONTENT = for_each_message("""
{%- if message.tool_calls and message.tool_calls | length > 1 -%}
  {%- set written -%}
    {%- for call in message.tool_calls -%}
      {{- "; " if not loop.first -}}
      {{- {"name": call.function.name, "parameters": call.function.arguments} | tojson -}}
    {%- endfor -%}
  {%- endset -%}
  {%- set message = {"role": "assistant", "content": written} -%}
{%- endif -%}
{%- set rewritten.messages = rewritten.messages + [message] -%}
""")

LLAMA3 = ChatFormat(
    "llama3",
    CallSyntax("<|python_tag|>", None, _parse, JSON_QUOTES, unmarked_start="{"),
    special_tokens=("<|python_tag|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),
    placeholders=r"<\|reserved_special_token_\d{1,3}\|>",
    prelude=_SEVERAL_CALLS_AS_CONTENT,
)
