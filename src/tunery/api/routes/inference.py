"""Chat and completions. A client that leaves stops its generation."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import Header, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from tunery.api.routing import new_router
from tunery.schemas.inference import COLD_START_HEADER, ChatCompletion, ChatRequest, CompletionRequest, InferenceRequest
from tunery.serving.gateway import Gateway

router = new_router("/v1", "inference")

# A client that reads nothing for this long loses its answer, and its place in the pool.
STALLED_SECONDS = 60
ColdStart = Annotated[
    float | None, Header(alias=COLD_START_HEADER, ge=0, description="Shortens the wait for an engine.")
]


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
        relay = asyncio.create_task(self._relay(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([relay, departure], return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            relay.cancel()
            departure.cancel()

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
