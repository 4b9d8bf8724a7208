"""One request and its answer, relayed from an engine and metered."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

from tunery.accounts.callers import Caller
from tunery.answers import PLAIN
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.schemas.base import error_body
from tunery.schemas.inference import ChatRequest, InferenceRequest, StreamOptions
from tunery.serving.gateway import chat_requests
from tunery.serving.gateway.choices import ChoiceWriter
from tunery.serving.gateway.rate_limits import RateLimiter
from tunery.serving.gateway.request_billing import Tab
from tunery.serving.gateway.token_usage import TokenTally
from tunery.serving.gateway.upstream import Upstream
from tunery.serving.models import Target
from tunery.serving.traffic.recording import Recording

log = logging.getLogger(__name__)

ABANDONED_TOKENS = 256
_NOT_FOR_ENGINES = {"stream_options", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"}
_GRAMMAR_ERRORS = ("Grammar error: ", "Invalid grammar specification: ")


class Exchange:
    """Its usage is durable before the answer's last byte is sent."""

    def __init__(
        self,
        upstream: Upstream,
        tab: Tab,
        limiter: RateLimiter,
        caller: Caller,
        target: Target,
        request: InferenceRequest,
        recording: Recording | None,
    ) -> None:
        self._recording = recording
        self._chat = isinstance(request, ChatRequest)
        self._asking, self._writer = chat_requests.Asking({}), None
        if isinstance(request, ChatRequest):
            self._asking = chat_requests.ask(request, target)
            if self._asking.layout != PLAIN:
                self._writer = ChoiceWriter(self._asking.layout, request.parallel_tool_calls)
        self._place = upstream.enter(caller, target)
        self._upstream = upstream
        self._tab = tab
        self._limiter = limiter
        self._caller = caller
        self._target = target
        self._request = request
        self._id = new_id("chatcmpl-" if self._chat else "cmpl-")
        self._response: aiohttp.ClientResponse | None = None
        self._tally = TokenTally(request.n)
        self._billed = False

    async def start(self, cold_start_seconds: float | None = None) -> bytes | AsyncIterator[bytes]:
        """The whole answer, or its server-sent events."""
        await self._tab.reserve(request := self._request)
        body = request.model_dump(exclude=_NOT_FOR_ENGINES, exclude_unset=True) | self._asking.fields
        body |= {"stream": request.stream, "temperature": request.temperature}
        if request.stream:
            # Usage on every chunk is what lets a stream that the client drops be billed for its part.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        route = "/v1/chat/completions" if self._chat else "/v1/completions"
        try:
            self._response = await self._upstream.send(self._place, route, body, cold_start_seconds)
        except ApiError as error:
            raise self._schema_refusal(error.message) or error from None
        except asyncio.CancelledError:
            # The client left with nothing, so there is no bill, but the engine's work still counts as a rate.
            sizes = request.prompt_sizes
            self._limiter.spend(
                self._caller.limits, "tokens", sum(sizes) // 4 + ABANDONED_TOKENS * request.n * len(sizes)
            )
            raise
        if request.stream:
            return self._events(self._response, await self._first_line(self._response))
        answer = await self._response.json(loads=from_json)
        self._tally.note_whole(answer)
        answer = self._for_caller(answer)
        await self._settle()
        return to_json(answer)

    def close(self) -> None:
        """Stop the engine if it is still writing, and bill what was sent. It never waits, so it cannot be cut short."""
        if self._response:
            self._response.close()
        if self._response and not self._billed:
            self._bill()
        self._tab.close()
        self._upstream.leave(self._place)

    async def _first_line(self, response: aiohttp.ClientResponse) -> bytes:
        """vLLM refuses a schema only after a stream's 200, and the caller should get a 400."""
        with suppress(aiohttp.ClientError):
            line = await response.content.readline() if self._asking.schema_param else b""
            if line.startswith(b'data: {"error"') and (refusal := self._schema_refusal(_error_message(line))):
                raise refusal
            return line
        return b""

    async def _events(self, response: aiohttp.ClientResponse, line: bytes) -> AsyncIterator[bytes]:
        options = self._request.stream_options or StreamOptions()
        last = _event(error_body(503, "The engine stopped in the middle of the answer. Try again."))
        with suppress(aiohttp.ClientError, TimeoutError):
            while line or (line := await response.content.readline()):
                if line.startswith(b"data: [DONE]"):
                    last = b"data: [DONE]\n\n"
                elif line.startswith(b"data: "):
                    if "error" in (chunk := from_json(line[6:])):
                        if refusal := self._schema_refusal(_error_message(line)):
                            last = _event(error_body(400, refusal.message, refusal.param))
                        else:
                            log.error("An engine failed in the middle of %s: %.500s", self._id, chunk)
                        break
                    self._tally.note_chunk(chunk)
                    if chunk["choices"] and not (options.include_usage and options.continuous_usage_stats):
                        chunk["usage"] = None
                    if chunk["choices"] or options.include_usage:
                        yield _event(self._for_caller(chunk))
                line = b""
        await self._settle()
        yield last

    def _schema_refusal(self, message: str) -> ApiError | None:
        if (param := self._asking.schema_param) and message.startswith(_GRAMMAR_ERRORS):
            return ApiError(400, f"{param}: the schema cannot be enforced: {message.partition(': ')[2]}", param)
        return None

    def _for_caller(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._writer:
            for choice in body["choices"]:
                self._writer.rewrite(choice)
        if self._recording:
            self._recording.note(body)
        if (step := self._target.trainer_step) is not None:  # so that a choice alone can be trained on
            prompt = {"prompt_token_ids": ids} if (ids := body.get("prompt_token_ids")) else {}
            body["choices"] = [choice | prompt | {"trainer_step": step} for choice in body["choices"]]
        return {
            **body,
            "id": self._id,
            "model": self._request.model if self._caller.inference_only else self._target.name,
        }

    async def _settle(self) -> None:
        """It is stored before its last byte too, so that feedback can follow at once."""
        billed = self._bill()
        if self._recording:
            await self._recording.save(self._id, self._tally.used()["input_tokens"])
        await billed

    def _bill(self) -> asyncio.Future[None]:
        used, self._billed = self._tally.used(), True
        self._limiter.spend(self._caller.limits, "tokens", sum(used.values()))
        return self._tab.charge(self._id, used)


def _error_message(line: bytes) -> str:
    return str(from_json(line[6:])["error"]["message"])


def _event(body: object) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
