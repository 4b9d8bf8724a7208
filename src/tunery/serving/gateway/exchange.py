"""Relays one inference request to an engine and its answer back, and bills the tokens used."""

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
from tunery.serving.gateway.chat_responses import ChoiceRewriter
from tunery.serving.gateway.rate_limits import RateLimiter
from tunery.serving.gateway.request_billing import RequestBilling
from tunery.serving.gateway.token_usage import TokenCounter
from tunery.serving.gateway.upstream import Upstream
from tunery.serving.models import Target
from tunery.serving.traffic.recording import Recording

log = logging.getLogger(__name__)

# The assumed length of an answer that the client did not wait for. It counts towards rate limits only.
ABANDONED_TOKENS = 256
# These fields of a request are not passed on as they are. The gateway translates them, or acts on them itself.
_NOT_FOR_ENGINES = {"stream_options", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"}
_GRAMMAR_ERRORS = ("Grammar error: ", "Invalid grammar specification: ")


class Exchange:
    """One request and its answer. Call `start`, and then always `close`.

    The request's charges are committed to the ledger before the last byte of the answer is sent.
    """

    def __init__(
        self,
        upstream: Upstream,
        billing: RequestBilling,
        limiter: RateLimiter,
        caller: Caller,
        target: Target,
        request: InferenceRequest,
        recording: Recording | None,
    ) -> None:
        self._recording = recording
        self._chat = isinstance(request, ChatRequest)
        self._engine_request = chat_requests.EngineRequest({})
        self._rewriter = None
        if isinstance(request, ChatRequest):
            self._engine_request = chat_requests.translate(request, target)
            if self._engine_request.layout != PLAIN:
                self._rewriter = ChoiceRewriter(self._engine_request.layout, request.parallel_tool_calls)
        self._slot = upstream.enter(caller, target)
        self._upstream = upstream
        self._billing = billing
        self._limiter = limiter
        self._caller = caller
        self._target = target
        self._request = request
        self._id = new_id("chatcmpl-" if self._chat else "cmpl-")
        self._response: aiohttp.ClientResponse | None = None
        self._tokens = TokenCounter(request.n)
        self._billed = False

    async def start(self, cold_start_seconds: float | None = None) -> bytes | AsyncIterator[bytes]:
        """Send the request to an engine, and return the whole answer or, for a stream, its server-sent events."""
        request = self._request
        await self._billing.reserve(request)
        body = request.model_dump(exclude=_NOT_FOR_ENGINES, exclude_unset=True) | self._engine_request.fields
        body |= {"stream": request.stream, "temperature": request.temperature}
        if request.stream:
            # Usage on every chunk is what lets a stream that the client drops be billed for its part.
            body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        route = "/v1/chat/completions" if self._chat else "/v1/completions"
        try:
            self._response = await self._upstream.send(self._slot, route, body, cold_start_seconds)
        except ApiError as error:
            raise self._schema_error(error.message) or error from None
        except asyncio.CancelledError:
            # The client got nothing, so it is not billed. The engine's work still counts towards its rate limit,
            # estimated at four characters to a token.
            sizes = request.prompt_sizes
            tokens = sum(sizes) // 4 + ABANDONED_TOKENS * request.n * len(sizes)
            self._limiter.spend(self._caller.limits, "tokens", tokens)
            raise
        if request.stream:
            return self._events(self._response, await self._first_line(self._response))
        answer = await self._response.json(loads=from_json)
        self._tokens.add_answer(answer)
        answer = self._to_response(answer)
        await self._bill_and_store()
        return to_json(answer)

    def close(self) -> None:
        """Stop the engine if it is still generating, and bill what was sent.

        This never awaits, so a cancellation cannot interrupt it.
        """
        if self._response:
            self._response.close()
        if self._response and not self._billed:
            self._bill()
        self._billing.close()
        self._upstream.leave(self._slot)

    async def _first_line(self, response: aiohttp.ClientResponse) -> bytes:
        """Read a stream's first line ahead of time if a schema is enforced, and otherwise return nothing.

        vLLM rejects a bad schema only after it has answered 200, and the caller should get a 400.
        """
        with suppress(aiohttp.ClientError):
            line = await response.content.readline() if self._engine_request.schema_param else b""
            error = line.startswith(b'data: {"error"') and self._schema_error(_error_message(line))
            if error:
                raise error
            return line
        return b""

    async def _events(self, response: aiohttp.ClientResponse, line: bytes) -> AsyncIterator[bytes]:
        """Relay a stream, starting with `line` if one was read ahead.

        The last event is held back until billing is done.
        """
        options = self._request.stream_options or StreamOptions()
        last_event = _event(error_body(503, "The engine stopped in the middle of the answer. Try again."))
        with suppress(aiohttp.ClientError, TimeoutError):
            while line or (line := await response.content.readline()):
                if line.startswith(b"data: [DONE]"):
                    last_event = b"data: [DONE]\n\n"
                elif line.startswith(b"data: "):
                    chunk = from_json(line[6:])
                    if "error" in chunk:
                        if error := self._schema_error(_error_message(line)):
                            last_event = _event(error_body(400, error.message, error.param))
                        else:
                            log.error("An engine failed in the middle of %s: %.500s", self._id, chunk)
                        break
                    self._tokens.add_chunk(chunk)
                    if chunk["choices"] and not (options.include_usage and options.continuous_usage_stats):
                        chunk["usage"] = None
                    if chunk["choices"] or options.include_usage:
                        yield _event(self._to_response(chunk))
                line = b""
        await self._bill_and_store()
        yield last_event

    def _schema_error(self, message: str) -> ApiError | None:
        """Return a 400 error if the engine's message says that it cannot enforce the request's schema."""
        param = self._engine_request.schema_param
        if param and message.startswith(_GRAMMAR_ERRORS):
            return ApiError(400, f"{param}: the schema cannot be enforced: {message.partition(': ')[2]}", param)
        return None

    def _to_response(self, body: dict[str, Any]) -> dict[str, Any]:
        """Turn an engine's answer or chunk into what the caller is sent, and add it to the recording, if any."""
        if self._rewriter:
            for choice in body["choices"]:
                self._rewriter.rewrite(choice)
        if self._recording:
            self._recording.collect(body)
        step = self._target.trainer_step
        if step is not None:  # a trainer's choices each carry all that is needed to train on them
            ids = body.get("prompt_token_ids")
            prompt = {"prompt_token_ids": ids} if ids else {}
            body["choices"] = [choice | prompt | {"trainer_step": step} for choice in body["choices"]]
        return {
            **body,
            "id": self._id,
            "model": self._request.model if self._caller.inference_only else self._target.name,
        }

    async def _bill_and_store(self) -> None:
        """Bill the request and store its recording. Both come before the last byte, so feedback can follow at once."""
        billed = self._bill()
        if self._recording:
            await self._recording.save(self._id, self._tokens.totals()["input_tokens"])
        await billed

    def _bill(self) -> asyncio.Future[None]:
        used = self._tokens.totals()
        self._billed = True
        self._limiter.spend(self._caller.limits, "tokens", sum(used.values()))
        return self._billing.charge(self._id, used)


def _error_message(line: bytes) -> str:
    return str(from_json(line[6:])["error"]["message"])


def _event(body: object) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
