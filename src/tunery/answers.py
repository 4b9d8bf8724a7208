"""Splits a model's answer into reasoning, content and tool calls, as it streams.

Reasoning lies between `<think>` tags, and each tool call is JSON between `<tool_call>` tags. Serving and training both
parse answers with this module, so a grader sees what a client would.
"""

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
    """The reasoning, content and tool calls of an answer, or of a piece of one."""

    reasoning: str = ""
    content: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


@dataclass(frozen=True)
class Layout:
    """What an answer may hold besides content, which tells the reader which tags to look for."""

    # `opened` means that the answer starts inside its reasoning, whether or not it writes the opening tag.
    reasoning: Literal["possible", "opened"] | None = None
    # `bare` means that the whole answer is one call, with no tags.
    calls: Literal["tagged", "bare"] | None = None

    @classmethod
    def of(cls, entry: CatalogEntry, thinking: bool, tools: bool = False) -> "Layout":
        """Return the layout of this model's answers, with thinking on or off, and with or without tools."""
        opened = entry.thinking == "always" or (entry.opens_thinking and thinking)
        possible: Literal["possible"] | None = None if entry.thinking == "never" else "possible"
        return cls("opened" if opened else possible, "tagged" if tools else None)


PLAIN = Layout()


class AnswerReader:
    """Parses one answer, a piece of text at a time.

    The result is the same however the text is cut into pieces. A tool call that is not valid JSON is kept as content.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._state: State = "start" if layout.reasoning else "content"
        if layout.calls == "bare":
            self._state = "bare call"
        self._buffer = ""  # text that has been read but not yet returned
        self._space_before_call = ""  # put back into the content if the call proves invalid
        self._searched = 0  # where in the buffer to resume the search for a call's closing tag
        self._skip_space = False  # whether white space that comes next is dropped

    def read(self, text: str, last: bool) -> Parts:
        """Return the parts that `text` adds. Set `last` on the answer's final piece.

        An unfinished call, or text that may be the start of a tag, is held back until later text settles what it is.
        """
        self._buffer += text
        parts = Parts()
        while self._step(parts, last):
            pass
        return parts

    def _step(self, parts: Parts, last: bool) -> bool:
        """Move what can be settled from the buffer into `parts`. Return whether another step could settle more."""
        if self._skip_space:
            self._buffer = self._buffer.lstrip()
            self._skip_space = not self._buffer
        match self._state:
            case "start":
                return self._read_start(last)
            case "reasoning":
                text, ended = self._take_until(END_THINK, last)
                parts.reasoning += text.rstrip() if ended or last else text
                return ended and self._enter("content", skip_space=True)
            case "content" if self._layout.calls:
                text, ended = self._take_until(CALL, last)
                content = text.rstrip() if ended else text
                parts.content += content
                self._space_before_call = text[len(content) :]
                self._searched = 0
                return ended and self._enter("call", skip_space=False)
            case "call":
                return self._read_call(parts, last)
            case "bare call" if not last:
                return False
        call = _parse_call(self._buffer) if self._state == "bare call" else None
        if isinstance(call, FunctionCall):
            parts.calls.append(call)
        else:
            parts.content += self._buffer
        self._buffer = ""
        return False

    def _enter(self, state: State, skip_space: bool) -> bool:
        """Change state, and return True so that parsing continues."""
        self._state = state
        self._skip_space = skip_space
        return True

    def _read_start(self, last: bool) -> bool:
        """Decide whether the answer opens with reasoning. Return False if more text is needed to tell."""
        text = self._buffer.lstrip()
        if text.startswith(THINK):
            self._buffer = text.removeprefix(THINK)
            return self._enter("reasoning", skip_space=True)
        if THINK.startswith(text) and not last:
            return False
        opened = self._layout.reasoning == "opened"
        return self._enter("reasoning" if opened else "content", skip_space=opened)

    def _take_until(self, tag: str, last: bool) -> tuple[str, bool]:
        """Remove and return the buffer's text before `tag`, and whether the tag was found.

        Until the tag comes, trailing white space and anything that may begin the tag stay in the buffer.
        """
        text, found_tag, self._buffer = self._buffer.partition(tag)
        if found_tag or last:
            return text, bool(found_tag)
        partial_tag_length = next(size for size in range(len(tag) - 1, -1, -1) if text.endswith(tag[:size]))
        settled = text[: len(text) - partial_tag_length].rstrip()
        self._buffer = text[len(settled) :]
        return settled, False

    def _read_call(self, parts: Parts, last: bool) -> bool:
        """Parse the call in the buffer once its closing tag has come. Return False if more text is needed."""
        end = self._buffer.find(END_CALL, self._searched)
        if end < 0 and not last:
            self._searched = max(self._searched, len(self._buffer) - len(END_CALL))
            return False
        size = len(self._buffer) if end < 0 else end + len(END_CALL)
        call = _parse_call(self._buffer if end < 0 else self._buffer[:end])
        if call == "in a string" and end >= 0:  # this closing tag is part of an argument
            self._searched = end + 1
            return True
        if isinstance(call, FunctionCall):
            parts.calls.append(call)
        else:
            parts.content += self._space_before_call + CALL + self._buffer[:size]
        self._buffer = self._buffer[size:]
        return self._enter("content", skip_space=isinstance(call, FunctionCall))


def _parse_call(body: str) -> FunctionCall | Literal["in a string"] | None:
    """Return the tool call in this JSON, or None if it is not one, or "in a string" if it stops inside a string."""
    try:
        match call := from_json(body, allow_inf_nan=False):
            case {"name": str(name)} if name:
                arguments = call.get("arguments", {})
                if isinstance(arguments, dict):
                    encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    return FunctionCall(name=name, arguments=encoded)
    except ValueError as error:
        return "in a string" if "EOF while parsing a string" in str(error) else None
    return None
