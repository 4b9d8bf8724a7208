"""Relays one inference request to an engine and its answer back, and bills the tokens used.

The engine is always asked for a stream, and is read at its own pace and not the client's. The gateway therefore knows
at every moment what the engine has done, whenever the client leaves.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from pydantic_core import to_json

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.schemas.base import error_body
from tunery.schemas.inference import ChatRequest, InferenceRequest, StreamOptions
from tunery.serving.gateway import chat_requests
from tunery.serving.gateway.answer_memory import AnswerMemory
from tunery.serving.gateway.chat_responses import ChoiceRewriter
from tunery.serving.gateway.engine_stream import EngineStream
from tunery.serving.gateway.preparation import estimate_milliseconds
from tunery.serving.gateway.rate_limits import RateLimiter
from tunery.serving.gateway.request_billing import RequestBilling
from tunery.serving.gateway.schema_checks import schema_error
from tunery.serving.gateway.sharing import Sharing
from tunery.serving.gateway.upstream import MAX_SENDS, Upstream
from tunery.serving.gateway.whole_answer import WholeAnswer
from tunery.serving.models import Target
from tunery.serving.traffic.recording import Recording

log = logging.getLogger(__name__)

PIECE_BYTES = 64 * 1024  # the most of an answer that is handed to the HTTP server at once
# These fields of a request are not passed on as they are. The gateway translates them, or acts on them itself.
_NOT_FOR_ENGINES = {"stream_options", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
# For a whole answer, vLLM is asked to send the tokens after the first in chunks of this many, since each chunk costs
# the gateway time. The embedded engine makes too few tokens a second for that to matter.
_TOKENS_A_CHUNK = 32
_GRAMMAR_ERRORS = ("Grammar error: ", "Invalid grammar specification: ")


class Exchange:
    """One request and its answer. Call `start`, and then always `close`, once the answer has been sent.

    The request's charges are committed to the ledger before the last byte of the answer is sent.
    """

    def __init__(
        self,
        upstream: Upstream,
        billing: RequestBilling,
        limiter: RateLimiter,
        sharing: Sharing,
        caller: Caller,
        target: Target,
        request: InferenceRequest,
        recording: Recording | None,
    ) -> None:
        self._recording = recording
        self._chat = isinstance(request, ChatRequest)
        self._engine_request = chat_requests.EngineRequest({})
        self._rewriter = None
        self._render_seconds = 0.0
        if isinstance(request, ChatRequest):
            self._render_seconds = chat_requests.render_seconds(request, target)
            self._engine_request = chat_requests.translate(request, target)
            if not self._engine_request.layout.is_plain:
                self._rewriter = ChoiceRewriter(self._engine_request.layout, request.parallel_tool_calls)
        self._memory = AnswerMemory(sharing.answer_bytes, caller)
        self._memory.require_room_to_begin()
        self._slot = upstream.enter(caller, target)
        self._upstream = upstream
        self._billing = billing
        self._limiter = limiter
        self._sharing = sharing
        self._caller = caller
        self._target = target
        self._request = request
        self._id = new_id("chatcmpl-" if self._chat else "cmpl-")
        self._end_preparation: Callable[[], object] | None = None
        self._stream: EngineStream | None = None  # None until an engine has begun on the request
        self._reading: asyncio.Task[bytes] | None = None  # fills `_unsent`, for a client that asked for a stream
        self._unsent = bytearray()
        self._billable = request.stream  # whether the engine's work is charged even if the answer is not completed
        self._settled = False

    async def start(self, cold_start_seconds: float | None = None) -> bytes | AsyncIterator[bytes]:
        """Send the request to an engine, and return the whole answer or, for a stream, its server-sent events."""
        await self._billing.reserve(self._request)
        longest_wait = self._sharing.cold_start_seconds
        if cold_start_seconds is not None:
            longest_wait = min(longest_wait, cold_start_seconds)
        # The wait is shortened, or else the requests in line would each wait in turn for an engine that has died.
        wait = max(0, longest_wait - await self._begin_preparation(longest_wait))
        stream = await self._send(wait)
        if not self._request.stream:
            return await self._whole_answer(stream, longest_wait)
        # vLLM rejects a bad schema only after it has answered 200, and the caller should get a 400.
        chunks = await self._read(stream) if self._engine_request.schema else []
        if stream.error and not chunks:
            raise self._failure(stream)
        return self._events(stream, chunks)

    def close(self, client_left: bool = False) -> None:
        """Stop the engine if it is still generating, and bill its work if the client has left or has seen part of it.

        An engine reports no usage before a prompt's first token. Until then the request therefore runs on, in the
        background, and keeps its place. This never awaits, so a cancellation cannot interrupt it.
        """
        self._billable |= client_left
        if self._reading:
            self._reading.cancel()
        self._unsent.clear()
        self._memory.resize(0)
        if self._stream and self._stream.prefilling:
            task = asyncio.create_task(self._abandon(self._stream))
            self._sharing.abandoned.add(task)
            task.add_done_callback(self._sharing.abandoned.discard)
            task.add_done_callback(lambda _: self._leave())
        else:
            self._leave()

    async def _abandon(self, stream: EngineStream) -> None:
        """Wait for the first token of each prompt that the engine has begun on. It stops its work on all the rest."""
        several_prompts = len(self._request.prompt_sizes) > 1
        await stream.skip_prefill(await self._upstream.abandon(self._slot) if several_prompts else None)

    async def _begin_preparation(self, cold_start_seconds: float) -> float:
        """Check the request's schema, and wait for the tenant's turn to be prepared. Return the seconds of the wait."""
        tenant_id = self._caller.tenant_id
        schema = self._engine_request.schema
        grammar_seconds = 0.0
        if schema:
            param = self._engine_request.schema_param
            grammar_seconds = await self._sharing.schemas.check(tenant_id, schema, self._request.n, param)
        runs_vllm = self._upstream.runs_vllm(self._target)
        milliseconds = estimate_milliseconds(self._request, grammar_seconds, runs_vllm, self._render_seconds)
        if not milliseconds or self._target.deployment:  # a deployment's engines serve no one else
            return 0
        began = time.monotonic()
        # The line has no deadline, so a request joins it only once the pool has started.
        await self._upstream.wait_for_cold_start(self._target, cold_start_seconds)
        self._end_preparation = await self._sharing.preparation.enter(tenant_id, self._target.pool_id, milliseconds)
        return time.monotonic() - began

    def _note_prepared(self) -> None:
        if self._end_preparation:
            self._end_preparation()
            self._end_preparation = None

    async def _send(self, wait: float) -> EngineStream:
        """Send the request, and return once an engine has begun on it. Cancelling this costs the caller nothing."""
        request = self._request
        body = request.model_dump(exclude=_NOT_FOR_ENGINES, exclude_unset=True) | self._engine_request.fields
        body |= {"temperature": request.temperature, **_STREAMED}
        if not request.stream and self._upstream.runs_vllm(self._target):
            body["stream_interval"] = _TOKENS_A_CHUNK
        if self._engine_request.schema:
            body["structured_outputs"] = {"json": self._engine_request.schema}
        route = "/v1/chat/completions" if self._chat else "/v1/completions"
        try:
            response = await self._upstream.send(self._slot, route, body, wait)
        except ApiError as error:
            raise self._schema_error(error.message) or error from None
        self._stream = EngineStream(response, request)
        return self._stream

    async def _read(self, stream: EngineStream) -> list[dict[str, Any]]:
        chunks = await stream.read()
        if not stream.prefilling:
            self._note_prepared()
        return chunks

    async def _whole_answer(self, stream: EngineStream, wait: float) -> bytes:
        """Collect the answer and return its JSON. If the engine dies meanwhile, start again on another."""
        answer = await self._collect(stream)
        for _ in range(MAX_SENDS - 1):
            if stream.finished or stream.error:
                break
            stream.close()
            self._stream = None
            self._slot.release(failed=True)
            stream = await self._send(wait)
            answer = await self._collect(stream)
        if not stream.finished:
            failure = self._failure(stream)
            self._billable = failure.status == 400  # the request itself caused it
            raise failure
        content = answer.encode(self._to_response(answer.without_logprobs()))
        self._memory.resize(len(content))
        await self._bill_and_store(stream)
        return content

    async def _collect(self, stream: EngineStream) -> WholeAnswer:
        answer = WholeAnswer(self._chat)
        while chunks := await self._read(stream):
            for chunk in chunks:
                answer.add(chunk)
            self._hold(answer.size)
        return answer

    def _hold(self, size: int) -> None:
        """Count the answer's unsent bytes against their limits. An answer that is ended for its size is billed."""
        self._memory.resize(size)
        try:
            self._memory.require_within_limits()
        except ApiError:
            self._billable = True
            raise

    async def _events(self, stream: EngineStream, chunks: list[dict[str, Any]]) -> AsyncIterator[bytes]:
        """Yield a stream's events as fast as the client takes them, starting with `chunks`, which were read ahead."""
        changed = asyncio.Event()
        reading = self._reading = asyncio.create_task(self._read_events(stream, chunks, changed))
        reading.add_done_callback(lambda _: changed.set())
        while self._unsent or not reading.done():
            if self._unsent:
                piece = bytes(self._unsent[:PIECE_BYTES])
                del self._unsent[:PIECE_BYTES]
                self._memory.resize(len(self._unsent))
                yield piece
            else:
                changed.clear()
                await changed.wait()
        yield reading.result()

    async def _read_events(self, stream: EngineStream, chunks: list[dict[str, Any]], changed: asyncio.Event) -> bytes:
        """Add events to `_unsent` until the stream ends, bill the request, and only then return the last event."""
        options = self._request.stream_options or StreamOptions()
        try:
            while chunks or (chunks := await self._read(stream)):
                for chunk in chunks:
                    if chunk["choices"] and not (options.include_usage and options.continuous_usage_stats):
                        chunk["usage"] = None
                    if chunk["choices"] or options.include_usage:
                        self._unsent += _event(self._to_response(chunk))
                chunks = []
                changed.set()
                self._hold(len(self._unsent))
            if not stream.finished:
                raise self._failure(stream)
            last_event = b"data: [DONE]\n\n"
        except ApiError as error:
            last_event = _event(error_body(error.status, error.message, error.param, error.code))
        await self._bill_and_store(stream)
        return last_event

    def _failure(self, stream: EngineStream) -> ApiError:
        """Return the caller's error for a stream that ended without finishing."""
        if error := stream.error:
            message = str(error["message"])
            if refusal := self._schema_error(message):
                return refusal
            if error.get("code") == 400:  # vLLM checks some parameters only after it has answered 200
                return ApiError(400, message, error.get("param"))
            log.error("An engine failed in the middle of %s: %.500s", self._id, error)
        message = "The engine stopped in the middle of the answer. Try again."
        return ApiError(503, message, code="model_unavailable", retry_after=5)

    def _schema_error(self, message: str) -> ApiError | None:
        """Return a 400 error if the engine's message says that it cannot enforce the request's schema."""
        if self._engine_request.schema and message.startswith(_GRAMMAR_ERRORS):
            return schema_error(self._engine_request.schema_param, message.partition(": ")[2])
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

    async def _bill_and_store(self, stream: EngineStream) -> None:
        """Bill the request and store its recording. Both come before the last byte, so feedback can follow at once."""
        self._billable = True
        billed = self._settle(stream)
        if self._recording:
            await self._recording.save(self._id, stream.tokens.totals()["input_tokens"])
        if billed:
            await billed

    def _settle(self, stream: EngineStream) -> asyncio.Future[None] | None:
        """Let the engine go, count its work towards the rate limits, and queue the charge, if there is one."""
        self._settled = True
        stream.close()
        self._slot.release()
        used = stream.tokens.totals()
        self._limiter.spend(self._caller.limits, "tokens", sum(used.values()))
        return self._billing.charge(self._id, used) if self._billable else None

    def _leave(self) -> None:
        if self._stream and not self._settled:
            self._settle(self._stream)
        self._note_prepared()
        self._billing.close()
        self._upstream.leave(self._slot)


def _event(body: object) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"
