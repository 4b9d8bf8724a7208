"""The format of Phi-4-mini. A turn's calls are one JSON list, which the model sometimes writes with no markers.

<|tool_call|>[{"name": "find", "arguments": {"id": 7}}]<|/tool_call|>
"""

from pydantic_core import from_json

from tunery.families.formats.chat_format import CallSyntax, ChatFormat, ParsedCalls, Tools
from tunery.families.formats.json_calls import JSON_QUOTES, listed_calls
from tunery.families.formats.preludes import calls_as_content


def _parse(text: str, _: Tools) -> ParsedCalls:
    return ParsedCalls(listed_calls(from_json(text)))


# The template reads the tools from the system message, as JSON text.
_TOOLS_ON_SYSTEM_MESSAGE = """
{%- if tools -%}
  {%- if messages[0].role != "system" -%}
    {%- set messages = [{"role": "system", "content": "You are an assistant who can call these tools."}] + messages -%}
  {%- endif -%}
  {%- set messages = [dict(messages[0], tools=tools | map(attribute="function") | list | tojson)] + messages[1:] -%}
{%- endif -%}
"""

_CALLS_AS_CONTENT = calls_as_content("""
{%- for call in message.tool_calls -%}
  {{- "<|tool_call|>[" if loop.first else ", " -}}
  {{- {"name": call.function.name, "arguments": call.function.arguments} | tojson -}}
  {{- "]<|/tool_call|>" if loop.last -}}
{%- endfor -%}
""")

PHI4_MINI = ChatFormat(
    "phi4-mini",
    CallSyntax("<|tool_call|>", "<|/tool_call|>", _parse, JSON_QUOTES, unmarked_start="["),
    special_tokens=(
        *("<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>", "<|tool_response|>"),
        *("<|system|>", "<|user|>", "<|assistant|>"),
    ),
    prelude=_TOOLS_ON_SYSTEM_MESSAGE + _CALLS_AS_CONTENT,
    supplies_calls=True,
    end_of_text="<|endoftext|>",
)
