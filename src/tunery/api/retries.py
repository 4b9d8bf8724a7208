"""Gathers what `core.retries` needs to know about a request from OpenAI's client or ART's."""

import time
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
MAX_REFUSALS = 10_000
_TRY = "tunery.try"  # the key in the request's scope


@dataclass
class TrackTries:
    """An ASGI middleware that remembers when each refused first try arrived, so that its retry finds no older object.

    It keeps that in memory and runs outside `Guard`, because the usual causes are a rate limit and a database that is
    down. The body may then be unread, so a request is known only by its key, its path and its length.
    """

    app: ASGIApp
    _refused_at: dict[str, float] = field(default_factory=dict)  # oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        creates = scope.get("method") == "POST" and scope["path"] in CREATING_PATHS
        if not creates or COUNT_HEADER not in (headers := Headers(scope=scope)):
            return await self.app(scope, receive, send)
        request = digest(f"{headers.get('authorization')} {scope['path']} {headers.get('content-length')}")
        if headers[COUNT_HEADER] != "0":
            scope[_TRY] = {"is_retry": True, "since": self._refused_at.get(request, 0)}
            return await self.app(scope, receive, send)
        arrived_at = time.time()
        scope[_TRY] = {"is_retry": False, "since": arrived_at}

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start" and _is_retried(message["status"]):
                self._refused_at.pop(request, None)
                self._refused_at[request] = arrived_at
                if len(self._refused_at) > MAX_REFUSALS:
                    del self._refused_at[next(iter(self._refused_at))]
            await send(message)

        return await self.app(scope, receive, send_and_note)


def _is_retried(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


async def _keyless_try(request: Request, caller: TheCaller) -> retries.Try | None:
    return retries.Try(caller.key_id, **request.scope[_TRY]) if _TRY in request.scope else None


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
