"""Splits what a model writes into reasoning, content and tool calls. Serving and training both read through this."""

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from tunery.schemas.models import CatalogEntry
from tunery.schemas.tools import FunctionCall

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"

State = Literal["start", "reasoning", "content", "call", "bare call"]


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """What an answer may hold besides content."""

    # `opened` means that the answer starts inside its reasoning, whether or not it writes the opening tag.
    reasoning: Literal["possible", "opened"] | None = None
    # `bare` means that the whole answer is one call, with no tags.
    calls: Literal["tagged", "bare"] | None = None

    @classmethod
    def of(cls, entry: CatalogEntry, thinking: bool, tools: bool = False) -> "Layout":
        opened = entry.thinking == "always" or (entry.opens_thinking and thinking)
        possible: Literal["possible"] | None = None if entry.thinking == "never" else "possible"
        return cls("opened" if opened else possible, "tagged" if tools else None)


PLAIN = Layout()


class AnswerReader:
    """The parts are the same however the text is cut into pieces. A call that is not valid JSON stays text."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._state: State = "bare call" if layout.calls == "bare" else "start" if layout.reasoning else "content"
        self._held = ""
        self._gap = ""  # the white space before a call
        self._searched = 0  # how much of a call is known not to hold its end
        self._trim = False  # whether white space that comes next is dropped

    def read(self, text: str, last: bool) -> Parts:
        """What `text` adds. The start of a tag, or of a call, is held back until it is known for what it is."""
        self._held += text
        parts = Parts()
        while self._step(parts, last):
            pass
        return parts

    def _step(self, parts: Parts, last: bool) -> bool:
        if self._trim:
            self._held = self._held.lstrip()
            self._trim = not self._held
        match self._state:
            case "start":
                return self._start(last)
            case "reasoning":
                text, ended = self._until(END_THINK, last)
                parts.reasoning += text.rstrip() if ended or last else text
                return ended and self._enter("content", trim=True)
            case "content" if self._layout.calls:
                text, ended = self._until(CALL, last)
                parts.content += (kept := text.rstrip() if ended else text)
                self._gap, self._searched = text[len(kept) :], 0
                return ended and self._enter("call", trim=False)
            case "call":
                return self._call(parts, last)
            case "bare call" if not last:
                return False
        if self._state == "bare call" and isinstance(call := _parse(self._held), FunctionCall):
            parts.calls.append(call)
        else:
            parts.content += self._held
        self._held = ""
        return False

    def _enter(self, state: State, trim: bool) -> bool:
        self._state, self._trim = state, trim
        return True

    def _start(self, last: bool) -> bool:
        if (text := self._held.lstrip()).startswith(THINK):
            self._held = text.removeprefix(THINK)
            return self._enter("reasoning", trim=True)
        if THINK.startswith(text) and not last:
            return False
        opened = self._layout.reasoning == "opened"
        return self._enter("reasoning" if opened else "content", trim=opened)

    def _until(self, tag: str, last: bool) -> tuple[str, bool]:
        """Take the text before `tag`, and say whether the tag came."""
        text, found, self._held = self._held.partition(tag)
        if found or last:
            return text, bool(found)
        begun = next(size for size in range(len(tag) - 1, -1, -1) if text.endswith(tag[:size]))
        sure = text[: len(text) - begun].rstrip()
        self._held = text[len(sure) :]
        return sure, False

    def _call(self, parts: Parts, last: bool) -> bool:
        if (end := self._held.find(END_CALL, self._searched)) < 0 and not last:
            self._searched = max(self._searched, len(self._held) - len(END_CALL))
            return False
        body, size = (self._held, len(self._held)) if end < 0 else (self._held[:end], end + len(END_CALL))
        if (call := _parse(body)) == "in a string" and end >= 0:
            self._searched = end + 1
            return True
        if isinstance(call, FunctionCall):
            parts.calls.append(call)
        else:
            parts.content += self._gap + CALL + self._held[:size]
        self._held = self._held[size:]
        return self._enter("content", trim=isinstance(call, FunctionCall))


def _parse(body: str) -> FunctionCall | Literal["in a string"] | None:
    try:
        match call := from_json(body, allow_inf_nan=False):
            case {"name": str(name)} if name and isinstance(arguments := call.get("arguments", {}), dict):
                return FunctionCall(name=name, arguments=json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except ValueError as error:
        return "in a string" if "EOF while parsing a string" in str(error) else None
    return None
