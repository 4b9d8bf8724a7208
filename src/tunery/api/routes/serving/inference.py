"""Routes for chat and text completions, which hand each request to the gateway.

If the client disconnects, its generation is stopped. A request counts towards its limits until its answer is sent.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Annotated, Any, get_type_hints

from fastapi import Header, Request, Response
from fastapi.responses import StreamingResponse
from pydantic_core import from_json
from starlette.types import Receive, Scope, Send

from tunery.api.routing import StrictRoute, new_router
from tunery.schemas.inference import COLD_START_HEADER, ChatCompletion, ChatRequest, CompletionRequest, InferenceRequest
from tunery.serving.gateway.exchange import PIECE_BYTES, Exchange
from tunery.serving.gateway.service import Gateway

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

        exchange = await self._gateway.open(scope["auth"], self._request)
        timer = asyncio.get_running_loop().call_later(
            WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(watch_for_disconnect()))
        )
        try:
            async with asyncio.timeout(None) as cancel_scope:
                await self._relay(exchange, send)
        except TimeoutError:
            if not cancel_scope.expired():
                raise
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
            exchange.close(client_left=cancel_scope.expired())

    async def _relay(self, exchange: Exchange, send: Send) -> None:
        """Send the answer, and return only when all but its last piece has left the server."""
        answer = await exchange.start(self._cold_start_seconds)
        if not isinstance(answer, bytes):
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            await StreamingResponse(answer, 200, headers, "text/event-stream").stream_response(send)
            return
        head = [(b"content-length", b"%d" % len(answer)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": head})
        # Each `send` first waits until the client has taken the earlier pieces.
        for start in range(0, len(answer), PIECE_BYTES):
            end = start + PIECE_BYTES
            await send({"type": "http.response.body", "body": answer[start:end], "more_body": end < len(answer)})
