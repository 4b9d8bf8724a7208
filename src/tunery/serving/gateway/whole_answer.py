"""Joins the chunks of an engine's stream into the answer to a request that is not streamed."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

_BYTES_A_TOKEN_ID = 40  # as a Python integer in a list


@dataclass
class _Choice:
    """One choice so far. Its logprobs are kept as JSON, since as Python objects they would take ten times the room."""

    fields: dict[str, Any] = field(default_factory=lambda: {"finish_reason": None})
    text: bytearray = field(default_factory=bytearray)
    logprobs: dict[str, bytearray] = field(default_factory=dict)  # each list's items, without its brackets


class WholeAnswer:
    """An answer that grows chunk by chunk. `size` is about how many bytes of memory it takes up."""

    def __init__(self, chat: bool) -> None:
        self.size = 0
        self._chat = chat
        self._fields: dict[str, Any] = {}
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def add(self, chunk: dict[str, Any]) -> None:
        for part in chunk.pop("choices"):
            self._extend(self._choices[part["index"]], part)
        self._fields |= {name: value for name, value in chunk.items() if value is not None}

    def without_logprobs(self) -> dict[str, Any]:
        """Return the answer's body, except for its choices' logprobs, which `encode` adds."""
        choices = []
        for _, choice in sorted(self._choices.items()):
            text = choice.text.decode()
            content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
            choices.append(choice.fields | content)
        return self._fields | {"object": "chat.completion" if self._chat else "text_completion", "choices": choices}

    def encode(self, body: dict[str, Any]) -> bytes:
        """Return the JSON of a body that came from `without_logprobs`, with each choice's logprobs put in."""
        others = {name: value for name, value in body.items() if name != "choices"}
        parts: list[bytes | bytearray] = [to_json(others).removesuffix(b"}"), b',"choices":[']
        for position, choice in enumerate(body["choices"]):
            parts += [b"," if position else b"", to_json(choice).removesuffix(b"}"), b',"logprobs":']
            logprobs = self._choices[choice["index"]].logprobs
            for number, (name, items) in enumerate(logprobs.items()):
                parts += [b"," if number else b"{", to_json(name), b":[", items, b"]"]
            parts.append(b"}}" if logprobs else b"null}")
        return b"".join([*parts, b"]}"])

    def _extend(self, choice: _Choice, part: dict[str, Any]) -> None:
        text = ((part.pop("delta").get("content") if self._chat else part.pop("text")) or "").encode()
        choice.text += text
        self.size += len(text)
        for name, values in (part.pop("logprobs", None) or {}).items():
            items = choice.logprobs.setdefault(name, bytearray())
            if values:
                more = (b"," if items else b"") + to_json(values)[1:-1]
                items += more
                self.size += len(more)
        token_ids = part.pop("token_ids", None)
        if token_ids is not None:
            choice.fields.setdefault("token_ids", []).extend(token_ids)
            self.size += _BYTES_A_TOKEN_ID * len(token_ids)
        choice.fields |= {name: value for name, value in part.items() if value is not None}
