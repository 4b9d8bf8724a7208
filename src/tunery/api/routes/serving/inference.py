"""Routes for chat and text completions, which hand each request to the gateway.

If the client disconnects, its generation is stopped.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, get_type_hints

from fastapi import Header, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import from_json
from starlette.types import Message, Receive, Scope, Send

from tunery.api.routing import StrictRoute, new_router
from tunery.schemas.inference import COLD_START_HEADER, ChatCompletion, ChatRequest, CompletionRequest, InferenceRequest
from tunery.serving.gateway.service import Gateway

# A stream is ended if its client reads nothing for this long, which frees its place in the pool.
STALLED_SECONDS = 60
# Watching for a disconnect costs an asyncio task, so it begins only for requests that take longer than this.
WATCH_AFTER_SECONDS = 0.1
ColdStart = Annotated[
    float | None,
    Header(alias=COLD_START_HEADER, ge=0, description="Shortens the wait for the model to start, to so many seconds."),
]


class _FastRoute(StrictRoute):
    """A route that saves time by parsing the body itself, without FastAPI's resolution of parameters.

    A request that is invalid, or has the cold-start header, goes through FastAPI as usual.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        fastapi_handler = super().get_route_handler()
        body_type = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            content = await request.body()
            if COLD_START_HEADER not in request.headers:
                with suppress(ValueError):
                    body = body_type.model_validate(from_json(content, allow_inf_nan=False))
                    return _Relay(request.app.state.gateway, body, None)
            return await fastapi_handler(request)

        return handle


router = new_router("/v1", "inference", _FastRoute)


@router.post("/chat/completions", response_model=ChatCompletion)
async def create_chat_completion(body: ChatRequest, request: Request, wait: ColdStart = None) -> Response:
    return _Relay(request.app.state.gateway, body, wait)


@router.post("/completions")
async def create_completion(body: CompletionRequest, request: Request, wait: ColdStart = None) -> Response:
    return _Relay(request.app.state.gateway, body, wait)


class _Relay(Response):
    """A response that forwards the request to the gateway, and the gateway's answer to the client.

    All the work is done while the response is being sent, because only then can a disconnect be seen.
    """

    def __init__(self, gateway: Gateway, request: InferenceRequest, cold_start_seconds: float | None) -> None:
        super().__init__()
        self._gateway = gateway
        self._request = request
        self._cold_start_seconds = cold_start_seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watchers: list[asyncio.Task[None]] = []

        async def watch_for_disconnect() -> None:
            await receive()  # the body has been read, so only a disconnect can come
            cancel_scope.reschedule(0)  # expiring the timeout cancels the relay

        timer = asyncio.get_running_loop().call_later(
            WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(watch_for_disconnect()))
        )
        try:
            async with asyncio.timeout(None) as cancel_scope:
                await self._relay(scope, receive, send)
        except TimeoutError:
            if not cancel_scope.expired():
                raise
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_timeout(message: Message) -> None:
            async with asyncio.timeout(STALLED_SECONDS):
                await send(message)

        exchange = await self._gateway.open(scope["auth"], self._request)
        try:
            answer = await exchange.start(self._cold_start_seconds)
            if isinstance(answer, bytes):
                await Response(answer, media_type="application/json")(scope, receive, send)
            else:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                stream = StreamingResponse(answer, 200, headers, "text/event-stream")
                with suppress(TimeoutError):
                    await stream.stream_response(send_with_timeout)
        finally:
            exchange.close()
