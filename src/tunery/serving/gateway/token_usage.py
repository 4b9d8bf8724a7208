"""Counts the tokens that an engine reports for one request."""

from typing import Any

from tunery.schemas.inference import TokenUsage
from tunery.schemas.usage import Meter


class TokenCounter:
    """One request's input and output tokens so far.

    Each chunk of a stream reports the running usage of its own choice alone. Only the last chunk, which has no choices,
    reports the whole request's.
    """

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._inputs: dict[int, int] = {}  # by prompt
        self._outputs: dict[int, int] = {}  # by choice

    def add_chunk(self, chunk: dict[str, Any]) -> None:
        usage = TokenUsage.model_validate(chunk["usage"])
        if not chunk["choices"]:
            self._inputs = {0: usage.prompt_tokens}
            self._outputs = {0: usage.completion_tokens}
            return
        index = chunk["choices"][0]["index"]
        self._inputs[index // self._choices_per_prompt] = usage.prompt_tokens
        self._outputs[index] = usage.completion_tokens

    @property
    def prompts_seen(self) -> int:
        return len(self._inputs)

    def totals(self) -> dict[Meter, int]:
        return {"input_tokens": sum(self._inputs.values()), "output_tokens": sum(self._outputs.values())}
