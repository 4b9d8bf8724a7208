"""Gathers what `core.retries` needs to know about a request from OpenAI's client or ART's."""

import asyncio
import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery.api.routing import IdempotencyKey, TheCaller, ThePlatform
from tunery.core import retries
from tunery.core.idempotency import RequestKey
from tunery.core.ids import digest
from tunery.core.threads import run_for

COUNT_HEADER = "x-stainless-retry-count"  # the number of earlier tries. These clients send it with every request
# The routes at which these clients create an object.
CREATING_PATHS = ("/v1/files", "/v1/fine_tuning/jobs", "/v1/preview/models", "/v1/preview/training-jobs")
# The bodies of these routes are small, are the same in each try, and are read before the route's dependencies run.
HASHED_PATHS = ("/v1/fine_tuning/jobs", "/v1/preview/models")
READ_SECONDS = 1  # how long a refusal waits for the rest of such a body
MAX_REFUSALS = 10_000
_TRY = "tunery.try"  # the key in the request's scope


class _HashedBody:
    """Wraps one request's `receive`, to hash its body as it is read. It keeps none of the body."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._hash = hashlib.sha256()
        self._ended = False
        self.hash: str | None = None  # None until the whole body has been read

    async def receive(self) -> Message:
        message = await self._receive()
        self._hash.update(message.get("body", b""))
        self._ended = not message.get("more_body")
        if self._ended and message["type"] == "http.request":
            self.hash = self._hash.hexdigest()
        return message

    async def read_rest(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(READ_SECONDS):
                while not self._ended:
                    await self.receive()


@dataclass
class TrackTries:
    """An ASGI middleware that remembers when each refused first try arrived, so that its retry finds no older object.

    It keeps that in memory and runs outside `Guard`, because the usual causes are a rate limit and a database that is
    down. A request is known by its key, its path, its length and, where its body was hashed, that hash.
    """

    app: ASGIApp
    _refused_at: dict[tuple[str, str | None], float] = field(default_factory=dict)  # oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        creates = scope.get("method") == "POST" and scope["path"] in CREATING_PATHS
        if not creates or COUNT_HEADER not in (headers := Headers(scope=scope)):
            return await self.app(scope, receive, send)
        request = digest(f"{headers.get('authorization')} {scope['path']} {headers.get('content-length')}")
        is_retry = headers[COUNT_HEADER] != "0"
        is_hashed = scope["path"] in HASHED_PATHS
        body = _HashedBody(receive)
        arrived_at = time.time()

        def describe_try(api_key_id: str) -> retries.Try:
            refused_at = max(self._refused_at.get((request, body_hash), 0) for body_hash in (None, body.hash))
            return retries.Try(api_key_id, is_retry, since=refused_at if is_retry else arrived_at)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start" and _is_retried(message["status"]) and not is_retry:
                if is_hashed:
                    await body.read_rest()
                self._note_refusal((request, body.hash), arrived_at)
            await send(message)

        scope[_TRY] = describe_try
        return await self.app(scope, body.receive if is_hashed else receive, send_and_note)

    def _note_refusal(self, request: tuple[str, str | None], arrived_at: float) -> None:
        self._refused_at.pop(request, None)
        self._refused_at[request] = arrived_at
        if len(self._refused_at) > MAX_REFUSALS:
            del self._refused_at[next(iter(self._refused_at))]


def _is_retried(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


async def _keyless_try(request: Request, caller: TheCaller) -> retries.Try | None:
    return request.scope[_TRY](caller.key_id) if _TRY in request.scope else None


KeylessTry = Annotated[retries.Try | None, Depends(_keyless_try)]


async def _key_or_try(keyless_try: KeylessTry, idempotency_key: IdempotencyKey = None) -> RequestKey:
    return idempotency_key or keyless_try


async def _shows_receipt(request: Request, platform: ThePlatform, caller: TheCaller) -> None:
    if COUNT_HEADER in request.headers:
        (object_id,) = request.path_params.values()
        await run_for(
            caller.tenant_id, partial(retries.forget, platform.db, caller.tenant_id, caller.key_id, object_id)
        )


KeyOrTry = Annotated[RequestKey, Depends(_key_or_try)]
# A route that these clients call with the id of an object that they have created declares `ShowsReceipt`.
ShowsReceipt = Depends(_shows_receipt)
