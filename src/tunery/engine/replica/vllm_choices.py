"""Splits a streamed request into one request for each choice, and joins their streams into the one that was asked for.

Sent whole, a request could not be given fewer sequences than it has choices. vLLM would also start them together, and
several of them would each prefill the same prompt.
"""

from typing import Any

from pydantic_core import from_json, to_json

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


def prompts_of(body: Json) -> list[Json]:
    """Return the request once for each of its prompts."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and not isinstance(prompt[0], int):
        return [body | {"prompt": one} for one in prompt]
    return [body]


def choices_of(body: Json) -> list[Json]:
    """Return a request for each choice of one prompt. Their seeds are those that vLLM would give the choices."""
    choices = [body | {"n": 1} for _ in range(body.get("n", 1))]
    if body.get("seed") is not None:
        for index, choice in enumerate(choices):
            choice["seed"] = (body["seed"] + index + 2**63) % 2**64 - 2**63  # it must fit in 64 bits
    return choices


def estimated_tokens(body: Json) -> int:
    """Return about how many tokens a request's one prompt has."""
    prompt = body.get("prompt")
    if isinstance(prompt, list):
        return len(prompt)
    return len(to_json([prompt, body.get("messages"), body.get("chat_template_kwargs")])) // 4


class ChoiceError(Exception):
    """vLLM has refused or failed one choice. `body` is its error, which the gateway is given as it is."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status, body)
        self.status = status
        self.body = body


class JoinedStream:
    """Rewrites the events of the choices' streams as those of one stream, with `n` choices for each prompt."""

    def __init__(self, n: int) -> None:
        self._n = n
        self._usage_chunk: Json | None = None
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

    def event(self, index: int, line: bytes) -> bytes:
        """Return what to send for a line of choice `index`'s stream, which may be nothing."""
        if not line.startswith(b"data: {"):
            return b""
        chunk = from_json(line[6:])
        if "error" in chunk:
            raise ChoiceError(500, to_json(chunk))
        if chunk["choices"]:
            chunk["choices"][0]["index"] = index
            return event(to_json(chunk))
        self._usage_chunk = chunk
        usage = chunk["usage"]
        self._completion_tokens += usage["completion_tokens"]
        if index % self._n == 0:  # a prompt counts once, however many choices it has
            self._prompt_tokens += usage["prompt_tokens"]
            self._cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return b""

    def ending(self) -> bytes:
        """Return the last events: the whole request's usage, if it was asked for, and the mark of the end."""
        if not self._usage_chunk:
            return DONE
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }
        return event(to_json(self._usage_chunk | {"usage": usage})) + DONE


def event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
