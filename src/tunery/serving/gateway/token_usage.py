"""Counts what an engine has reported using for one request."""

from typing import Any

from tunery.schemas.inference import TokenUsage
from tunery.schemas.usage import Meter


class TokenTally:
    """A stream's chunks each carry the usage of their own choice alone, and only its last has the whole."""

    def __init__(self, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        self._inputs: dict[int, int] = {}
        self._outputs: dict[int, int] = {}

    def note_whole(self, body: dict[str, Any]) -> None:
        usage = TokenUsage.model_validate(body["usage"])
        self._inputs, self._outputs = {0: usage.prompt_tokens}, {0: usage.completion_tokens}

    def note_chunk(self, chunk: dict[str, Any]) -> None:
        if not chunk["choices"]:
            self.note_whole(chunk)
            return
        usage, index = TokenUsage.model_validate(chunk["usage"]), chunk["choices"][0]["index"]
        self._inputs[index // self._choices_per_prompt] = usage.prompt_tokens
        self._outputs[index] = usage.completion_tokens

    def used(self) -> dict[Meter, int]:
        return {"input_tokens": sum(self._inputs.values()), "output_tokens": sum(self._outputs.values())}
