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
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tunery.answers.layout import Layout
from tunery.answers.reader import AnswerReader
from tunery.families.formats.chat_format import ChatFormat
from tunery.families.formats.hermes import HERMES
from tunery.families.templates import listed_formats
from tunery.schemas.base import InvalidInputError

Thinking = Literal["never", "optional", "always", "unprompted"]

_QUESTION = {"role": "user", "content": "probe-question"}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "probe-purpose", "parameters": {}}}
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {"a": 1}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "probe-result", "tool_call_id": "probecall"}


@dataclass(frozen=True)
class Abilities:
    """What a chat template supports. The fields mean the same as those of `CatalogEntry`."""

    tool_parser: Literal["hermes"] | None
    thinking: Thinking
    opens_thinking: bool = False
    chat_format: str | None = None


def abilities(
    template: str, special_tokens: Set[str] = frozenset(), family_formats: Sequence[ChatFormat] = ()
) -> Abilities:
    """Find what a template supports, by rendering test conversations with it and looking at the text.

    Its format is the first in which a call can be read back: one of its family's, or else any family's. Failing that,
    it is a format of its family's that supplies the calls.
    """
    if _QUESTION["content"] not in _prompt(template, thinking=False):
        raise InvalidInputError("chat_template: the template leaves out the user's message.", "chat_template")
    candidates = [each for each in [*family_formats, *listed_formats().values()] if not each.supplies_calls]
    candidates += [each for each in family_formats if each.supplies_calls]
    found = next((each for each in candidates if _supports_tools(template, each, special_tokens)), None)
    chat_format = found or HERMES
    thinking, opens_thinking = _thinking(template, chat_format, special_tokens)
    if chat_format == HERMES:
        return Abilities("hermes" if found else None, thinking, opens_thinking)
    return Abilities(None, thinking, opens_thinking, chat_format.name)


def _thinking(template: str, chat_format: ChatFormat, special_tokens: Set[str]) -> tuple[Thinking, bool]:
    """Return when the model reasons, and whether its prompt opens the reasoning."""
    opener = chat_format.reasoning_opener
    tags = {opener, chat_format.reasoning_closer}
    if not any(tag in template for tag in tags):
        return "never", False
    if not _can_be_read(tags, chat_format, special_tokens):
        problem = "marks the thinking tags as special tokens, so reasoning could not be kept out of answers"
        raise InvalidInputError(f"source: tokenizer.json {problem}.", "source")
    thinking_on = _prompt(chat_format.around(template), thinking=True)
    thinking_off = _prompt(chat_format.around(template), thinking=False)
    if thinking_off.rstrip().endswith(opener):
        return "always", True
    if thinking_on == thinking_off:  # the template has no switch, so the model decides whether to think
        return "unprompted", False
    return "optional", thinking_on.rstrip().endswith(opener)


def _prompt(template: str, thinking: bool) -> str:
    try:
        return render(template, [_QUESTION], enable_thinking=thinking)
    except Exception as error:  # a template can raise anything
        number = getattr(error, "lineno", None)
        line = f", line {number}" if number else ""
        raise InvalidInputError(f"chat_template{line}: {error}", "chat_template") from None


def _can_be_read(tags: Set[str | None], chat_format: ChatFormat, special_tokens: Set[str]) -> bool:
    """Return whether these tags reach an answer's text. Engines drop special tokens, unless a format keeps them."""
    return not (tags & special_tokens) - set(chat_format.special_tokens)


def _supports_tools(template: str, chat_format: ChatFormat, special_tokens: Set[str]) -> bool:
    """Return whether a tool's definition and result reach the prompt, and its call is read back in this format."""
    if not _can_be_read({chat_format.calls.opener, chat_format.calls.closer}, chat_format, special_tokens):
        return False
    with_tool = partial(render, chat_format.around(template), tools=[_TOOL], enable_thinking=False)
    try:
        prompt = with_tool([_QUESTION])
        called = with_tool([_QUESTION, _CALLING], add_generation_prompt=False)
        answered = with_tool([_QUESTION, _CALLING, _RESULT])
    except Exception:
        return False
    answer = chat_format.answer_after(prompt, called) or answered.rpartition(_QUESTION["content"])[2]
    calls = AnswerReader(Layout(calls="tagged", chat_format=chat_format)).read(answer, last=True).calls
    parsed_calls = [(call.name, call.parsed_arguments) for call in calls]
    return "probe-purpose" in answered and "probe-result" in answered and parsed_calls == [("probe_tool", {"a": 1})]


def render(template: str, messages: list[Any], add_generation_prompt: bool = True, **options: object) -> str:
    """Return the prompt's text. `options` become the template's variables, such as `tools`."""
    return _compiled(template).render(messages=messages, add_generation_prompt=add_generation_prompt, **options)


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
