"""Turns messages into tokens, and tokens into text.

Checking a dataset, training and the embedded engine all use this module, so they see the same tokens. Chat templates
are rendered by transformers, as vLLM's are. `tunery.catalog.chat_templates` says why the control plane has a renderer
of its own.
"""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tunery.schemas.base import InvalidInputError
from tunery.schemas.messages import Turn

# Byte-level BPE spells each byte as a printable character.
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Tokenizer:
    """A model's tokenizer and chat template. `hf_tokenizer` is transformers' tokenizer."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self.hf_tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if chat_template:
            self.hf_tokenizer.chat_template = chat_template

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self.hf_tokenizer.added_tokens_decoder
        return {token_id: token.content for token_id, token in added.items() if token.special}

    def special_ids_except(self, markers: Collection[str]) -> set[int]:
        """Return the ids of the special tokens that are not among `markers`. In an answer, these can only end it."""
        return {token_id for token_id, text in self._special_tokens.items() if text not in markers}

    def render(
        self,
        messages: Sequence[Turn],
        enable_thinking: bool = False,
        tools: list[dict[str, Any]] | None = None,
        json_answer: bool = False,
    ) -> list[int]:
        """Return the token ids of the prompt that asks for the assistant's next turn.

        `json_answer` tells the template that a schema will hold the answer from its first token.
        """
        text = self.render_text(messages, enable_thinking, tools, add_generation_prompt=True, json_answer=json_answer)
        return self.encode(text, add_special_tokens=False)

    def render_text(
        self,
        messages: Sequence[Turn],
        enable_thinking: bool,
        tools: list[dict[str, Any]] | None,
        add_generation_prompt: bool,
        json_answer: bool = False,
    ) -> str:
        """Return the chat template's text for the messages. A generation prompt opens the assistant's turn."""
        try:
            text: str = self.hf_tokenizer.apply_chat_template(
                [message.for_template() for message in messages],
                add_generation_prompt=add_generation_prompt,
                enable_thinking=enable_thinking,
                tools=tools,
                json_answer=json_answer,
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise InvalidInputError(f"messages: the model's chat template refuses them: {error}", "messages") from None
        return text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, `encode_batch` releases the GIL.
        (encoding,) = self.hf_tokenizer.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return str(self.hf_tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which may be only part of a character."""
        text = self.decode([token_id], skip_special_tokens=False)
        if "\ufffd" not in text:
            return text.encode()
        spelling = self.hf_tokenizer.backend_tokenizer.id_to_token(token_id)
        if match := re.fullmatch("<0x(..)>", spelling):
            return bytes.fromhex(match[1])
        if set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()


class TextStream:
    """Decodes an answer token by token. It releases only whole characters, and no part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], skip_special_tokens: bool = True) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._skip_special_tokens = skip_special_tokens
        self._decoder = DecodeStream(skip_special_tokens=skip_special_tokens)
        self._token_ids: list[int] = []
        self._decoded_length = 0
        self._held_back = ""

    def push(self, token_id: int | None, last: bool) -> str:
        """Add a token, and return the text that can be released. Pass None for an end token, which has no text."""
        new_text = ""
        if token_id is not None:
            self._token_ids.append(token_id)
            new_text = self._decoder.step(self._tokenizer.hf_tokenizer.backend_tokenizer, token_id) or ""
        if last:
            new_text = self._tokenizer.decode(self._token_ids, self._skip_special_tokens)[self._decoded_length :]
        self._decoded_length += len(new_text)
        text = self._held_back + new_text
        if stop_positions := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(stop_positions)]
        safe_length = len(text) if last else self._start_of_possible_stop(text)
        self._held_back = text[safe_length:]
        return text[:safe_length]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(starts, len(text))
