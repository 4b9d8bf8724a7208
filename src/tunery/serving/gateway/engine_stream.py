"""Reads an engine's answer, which is always a stream of server-sent events, and counts its tokens."""

from contextlib import suppress
from typing import Any

import aiohttp
from pydantic_core import from_json

from tunery.schemas.inference import InferenceRequest
from tunery.serving.gateway.token_usage import TokenCounter


class EngineStream:
    """One answer from an engine. If it has ended and is neither `finished` nor has an `error`, it was cut off."""

    def __init__(self, response: aiohttp.ClientResponse, request: InferenceRequest) -> None:
        self.tokens = TokenCounter(request.n)
        self.ended = False
        self.finished = False
        self.error: dict[str, Any] | None = None  # as the engine sent it
        self._response = response
        self._prompts = len(request.prompt_sizes)
        self._partial_line = bytearray()

    @property
    def prefilling(self) -> bool:
        """Whether the engine has yet to report the first token for one of the request's prompts."""
        return not (self.ended or self.finished) and self.tokens.prompts_seen < self._prompts

    async def read(self) -> list[dict[str, Any]]:
        """Return the next chunks, or none at the end. Cancelling a call loses nothing."""
        chunks: list[dict[str, Any]] = []
        while not (chunks or self.ended):
            data = b""
            # aiohttp's `readline` refuses a line as long as a prompt's token ids, or many tokens' logprobs, can be.
            with suppress(aiohttp.ClientError, TimeoutError):
                data = await self._response.content.readany()
            self._partial_line += data
            if not data:
                self.ended = True
            elif b"\n" in data:
                *lines, self._partial_line = self._partial_line.split(b"\n")
                chunks = self._parse(lines)
        return chunks

    async def skip_prefill(self, prompts: int | None = None) -> None:
        """Read on, and keep only the counts, until the engine has reported so many prompts, or else every one."""
        if prompts is not None:
            self._prompts = prompts
        while self.prefilling:
            await self.read()

    def close(self) -> None:
        """Stop the engine, if it is still generating."""
        self.ended = True
        self._response.close()

    def _parse(self, lines: list[bytearray]) -> list[dict[str, Any]]:
        chunks = []
        for line in lines:
            if line.startswith(b"data: [DONE]"):
                self.finished = True  # the body's end is still to be read, so that the connection can be used again
            elif line.startswith(b"data: "):
                chunk = from_json(line[6:])
                if "error" in chunk:
                    self.error = chunk["error"]
                    if "usage" in chunk:  # the embedded engine's, if the request itself caused the error
                        self.tokens.add_chunk(chunk | {"choices": []})
                    self.ended = True
                    break
                self.tokens.add_chunk(chunk)
                chunks.append(chunk)
        return chunks
