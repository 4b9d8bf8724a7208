"""Renders chat templates in the server, to find what a template can do and to count tokens for estimates.

This is the second renderer, and no model reads its text. Prompts for a model are rendered by `tunery.engine.text`
through transformers, because vLLM renders through transformers too, and a model must be trained on exactly the text
that it is served. transformers also changes how it renders between releases, so a copy would drift.

The server does not use transformers, because of the cost. Measured with transformers 5.27, it adds 133 MB to the
image. Importing only its template code takes 1 s and 32 MB of memory, and importing its tokenizers takes 4 s and 250 MB
where torch is installed.

So this module sets Jinja up as transformers does. `tests/catalog/test_chat_templates.py` holds the two renderers to the
same text on the 202 real templates that TRL ships. The one known difference is that `bos_token` and `eos_token` are
empty here unless the caller passes them, so an estimate may count a token too few for each use.
"""

import json
import re
import time
from collections.abc import Set
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tunery.answers import CALL, END_CALL, END_THINK, THINK, AnswerReader, Layout
from tunery.schemas.base import InvalidInputError

_QUESTION = {"role": "user", "content": "probe-question"}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "probe-purpose", "parameters": {}}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {"a": 1}}}
_TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "probe-result", "tool_call_id": "probecall"},
]


@dataclass(frozen=True)
class Abilities:
    """What a chat template supports. The fields mean the same as those of `CatalogEntry`."""

    tool_parser: Literal["hermes"] | None
    thinking: Literal["never", "optional", "always", "unprompted"]
    opens_thinking: bool = False


def abilities(template: str, special_tokens: Set[str] = frozenset()) -> Abilities:
    """Find what a template supports, by rendering test conversations with it and looking at the text.

    Engines leave special tokens out of an answer's text, so a tag in `special_tokens` could never be parsed. Such a
    tool tag means that tools are unsupported, and such a thinking tag is an error.
    """
    try:
        thinking_on = render(template, [_QUESTION], enable_thinking=True)
        thinking_off = render(template, [_QUESTION], enable_thinking=False)
    except Exception as error:  # a template can raise anything
        number = getattr(error, "lineno", None)
        line = f", line {number}" if number else ""
        raise InvalidInputError(f"chat_template{line}: {error}", "chat_template") from None
    if _QUESTION["content"] not in thinking_off:
        raise InvalidInputError("chat_template: the template leaves out the user's message.", "chat_template")
    tool_parser: Literal["hermes"] | None = (
        "hermes" if _supports_tools(template) and not {CALL, END_CALL} & special_tokens else None
    )
    if THINK not in template and END_THINK not in template:
        return Abilities(tool_parser, "never")
    if {THINK, END_THINK} & special_tokens:
        problem = "marks the thinking tags as special tokens, so reasoning could not be kept out of answers"
        raise InvalidInputError(f"source: tokenizer.json {problem}.", "source")
    if thinking_off.rstrip().endswith(THINK):
        return Abilities(tool_parser, "always", opens_thinking=True)
    if thinking_on == thinking_off:  # the template has no switch, so the model decides whether to think
        return Abilities(tool_parser, "unprompted")
    return Abilities(tool_parser, "optional", opens_thinking=thinking_on.rstrip().endswith(THINK))


def _supports_tools(template: str) -> bool:
    """Return whether a tool's definition and result reach the prompt, and its call is in a form that Tunery parses."""
    try:
        text = render(template, [_QUESTION, *_TOOL_TURNS], tools=[_TOOL], enable_thinking=False)
    except Exception:
        return False
    after_question = text.rpartition(_QUESTION["content"])[2]
    calls = AnswerReader(Layout(calls="tagged")).read(after_question, last=True).calls
    parsed_calls = [(call.name, call.parsed_arguments) for call in calls]
    return "probe-purpose" in text and "probe-result" in text and parsed_calls == [("probe_tool", {"a": 1})]


def render(template: str, messages: list[Any], **options: object) -> str:
    """Return the prompt's text. `options` become the template's variables, such as `tools`."""
    return _compiled(template).render(messages=messages, add_generation_prompt=True, **options)


@lru_cache(maxsize=32)
def _compiled(template: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _raise, "strftime_now": time.strftime, "bos_token": "", "eos_token": ""}
    # `generation` blocks only mark what a supervised trainer should learn from.
    plain = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)
    return jinja.from_string(plain, helpers)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
