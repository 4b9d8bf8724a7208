"""Rewrites an engine's chat answer, whole or streamed, moving reasoning and tool calls out of `content`."""

from collections import Counter, defaultdict
from typing import Any

from tunery.answers.layout import Layout
from tunery.answers.reader import AnswerReader
from tunery.core.ids import new_id


class ChoiceRewriter:
    """Parses the choices of one answer. It keeps each choice's state from one chunk of a stream to the next."""

    def __init__(self, layout: Layout, parallel_calls: bool) -> None:
        self._readers: defaultdict[int, AnswerReader] = defaultdict(lambda: AnswerReader(layout))
        self._parallel_calls = parallel_calls
        self._call_counts: Counter[int] = Counter()

    def rewrite(self, choice: dict[str, Any]) -> None:
        """Rewrite one choice in place. A streamed tool call is sent in one delta, once it is complete and valid."""
        index = choice["index"]
        streamed = "delta" in choice
        message = choice["delta" if streamed else "message"]
        parts = self._readers[index].read(message.get("content") or "", last=bool(choice.get("finish_reason")))
        calls = []
        for call in parts.calls:
            if self._parallel_calls or not self._call_counts[index]:
                position = {"index": self._call_counts[index]} if streamed else {}
                calls.append({**position, "id": new_id("call_"), "type": "function", "function": call.model_dump()})
                self._call_counts[index] += 1
        message["content"] = parts.content or (None if calls or streamed else "")
        if parts.reasoning:
            message["reasoning"] = parts.reasoning
        if calls:
            message["tool_calls"] = calls
        if self._call_counts[index] and choice.get("finish_reason") == "stop":
            choice["finish_reason"] = "tool_calls"
