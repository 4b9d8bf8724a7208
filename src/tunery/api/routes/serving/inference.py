"""Chat and completions. A client that leaves stops its generation."""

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

# A client that reads nothing for this long loses its answer, and its place in the pool.
STALLED_SECONDS = 60
# Watching for a disconnect costs a task, which an answer that comes sooner is spared.
WATCH_AFTER_SECONDS = 0.1
ColdStart = Annotated[
    float | None, Header(alias=COLD_START_HEADER, ge=0, description="Shortens the wait for an engine.")
]


class _HotRoute(StrictRoute):
    """A plain, valid request skips FastAPI's solving of parameters. Any other takes the usual way."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        usual, kind = super().get_route_handler(), get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            content = await request.body()
            if COLD_START_HEADER not in request.headers:
                with suppress(ValueError):
                    body = kind.model_validate(from_json(content, allow_inf_nan=False))
                    return _Relay(request.app.state.gateway, body, None)
            return await usual(request)

        return handle


router = new_router("/v1", "inference", _HotRoute)


@router.post("/chat/completions", response_model=ChatCompletion)
async def create_chat_completion(body: ChatRequest, request: Request, wait: ColdStart = None) -> Response:
    return _Relay(request.app.state.gateway, body, wait)


@router.post("/completions")
async def create_completion(body: CompletionRequest, request: Request, wait: ColdStart = None) -> Response:
    return _Relay(request.app.state.gateway, body, wait)


class _Relay(Response):
    """The whole exchange runs while the response is being sent, which is when a disconnect can be seen."""

    def __init__(self, gateway: Gateway, request: InferenceRequest, wait: float | None) -> None:
        super().__init__()
        self._gateway = gateway
        self._request = request
        self._wait = wait

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watchers: list[asyncio.Task[None]] = []

        async def watch() -> None:
            await receive()  # the body has been read, so only a disconnect can come
            departure.reschedule(0)

        timer = asyncio.get_running_loop().call_later(
            WATCH_AFTER_SECONDS, lambda: watchers.append(asyncio.create_task(watch()))
        )
        try:
            async with asyncio.timeout(None) as departure:
                await self._relay(scope, receive, send)
        except TimeoutError:
            if not departure.expired():
                raise
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_soon(message: Message) -> None:
            async with asyncio.timeout(STALLED_SECONDS):
                await send(message)

        exchange = await self._gateway.open(scope["auth"], self._request)
        try:
            answer = await exchange.start(self._wait)
            if isinstance(answer, bytes):
                await Response(answer, media_type="application/json")(scope, receive, send)
            else:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                with suppress(TimeoutError):
                    await StreamingResponse(answer, 200, headers, "text/event-stream").stream_response(send_soon)
        finally:
            exchange.close()
