"""Chat and completions. A client that leaves stops its generation."""

import asyncio

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from tunery.api.routing import new_router
from tunery.schemas.inference import ChatCompletion, ChatRequest, CompletionRequest, InferenceRequest
from tunery.serving.gateway import Gateway

router = new_router("/v1", "inference")


@router.post("/chat/completions", response_model=ChatCompletion)
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    return _Relay(request.app.state.gateway, body)


@router.post("/completions")
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    return _Relay(request.app.state.gateway, body)


class _Relay(Response):
    """The whole exchange runs while the response is being sent, which is when a disconnect can be seen."""

    def __init__(self, gateway: Gateway, request: InferenceRequest) -> None:
        super().__init__()
        self._gateway = gateway
        self._request = request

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
        exchange = await self._gateway.open(scope["auth"], self._request)
        try:
            answer = await exchange.start()
            if isinstance(answer, bytes):
                await Response(answer, media_type="application/json")(scope, receive, send)
            else:
                headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                await StreamingResponse(answer, 200, headers, "text/event-stream").stream_response(send)
        finally:
            exchange.close()
