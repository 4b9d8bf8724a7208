"""Rewrites an engine's chat choices, whole or streamed, so that reasoning and tool calls leave `content`."""

from collections import Counter, defaultdict
from typing import Any

from tunery.answers import AnswerReader, Layout
from tunery.core.ids import new_id


class ChoiceWriter:
    def __init__(self, layout: Layout, parallel_calls: bool) -> None:
        self._readers: defaultdict[int, AnswerReader] = defaultdict(lambda: AnswerReader(layout))
        self._parallel_calls = parallel_calls
        self._calls: Counter[int] = Counter()

    def rewrite(self, choice: dict[str, Any]) -> None:
        """A streamed call is sent in one delta, once it is known to be whole and valid."""
        index, streamed = choice["index"], "delta" in choice
        message = choice["delta" if streamed else "message"]
        parts = self._readers[index].read(message.get("content") or "", last=bool(choice.get("finish_reason")))
        calls = []
        for call in parts.calls:
            if self._parallel_calls or not self._calls[index]:
                place = {"index": self._calls[index]} if streamed else {}
                calls.append({**place, "id": new_id("call_"), "type": "function", "function": call.model_dump()})
                self._calls[index] += 1
        message["content"] = parts.content or (None if calls or streamed else "")
        if parts.reasoning:
            message["reasoning"] = parts.reasoning
        if calls:
            message["tool_calls"] = calls
        if self._calls[index] and choice.get("finish_reason") == "stop":
            choice["finish_reason"] = "tool_calls"
