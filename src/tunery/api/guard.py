"""What every request passes before its body is read: an id, authentication and a limit on size."""

import asyncio
import logging
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery.api.errors import error_response
from tunery.core import attempts
from tunery.core.cache import BriefCache
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.tenants import OPERATOR, Caller, authenticate
from tunery.schemas.files import MAX_FILE_BYTES

log = logging.getLogger(__name__)

MB = 1024 * 1024
OPEN_PATHS = ("/healthz", "/openapi.json")
ATTEMPT_PATH = re.compile(r"/internal/attempts/([^/]+)/")
OUTPUT_PATH = re.compile(r"/internal/attempts/[^/]+/outputs/")


def body_limit(path: str) -> int:
    if path == "/v1/files":
        return MAX_FILE_BYTES + MB  # room for the form around the file
    if path == "/v1/adapters":
        return 2048 * MB
    return 8192 * MB if OUTPUT_PATH.match(path) else 4 * MB


class Guard:
    def __init__(self, app: ASGIApp, platform: Platform) -> None:
        self._app = app
        self._platform = platform
        self._callers: BriefCache[Caller | None] = BriefCache()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, started = new_id("req-"), False
        headers, limit, received = Headers(scope=scope), body_limit(scope["path"]), 0
        too_large = f"The request's body is larger than this route's limit of {limit // MB} MB."

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)  # FastAPI would report any other kind as a parse error
            return message

        try:
            if scope["path"] not in OPEN_PATHS:
                scope["auth"] = await self._authenticate(scope["path"], headers.get("authorization", ""))
            if int(headers.get("content-length", 0)) > limit:
                raise ApiError(413, too_large)
            return await self._app(scope, receive_within_limit, send_with_id)
        except ApiError as error:
            refusal = error
        except Exception:
            if started:
                raise
            log.exception("%s failed", request_id)
            refusal = ApiError(500, f"The server failed. Its log has the cause, under {request_id}.")
        return await error_response(refusal)(scope, receive, send_with_id)

    async def _authenticate(self, path: str, authorization: str) -> Caller | AttemptRow:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise ApiError(401, "Send your key in the header 'Authorization: Bearer <key>'.", code="missing_api_key")
        secret_hash = digest(secret.strip())
        if match := ATTEMPT_PATH.match(path):
            return await asyncio.to_thread(self._attempt, match[1], secret_hash)
        caller = await self._callers.get(secret_hash, lambda: authenticate(self._platform, secret_hash))
        if caller is None:
            raise ApiError(401, "This key is not valid.", code="invalid_api_key")
        if path.startswith("/v1/admin/") and caller is not OPERATOR:
            raise ApiError(403, "This route needs the admin key.")
        if caller is OPERATOR and not path.startswith("/v1/admin/"):
            raise ApiError(403, "The admin key opens only /v1/admin. Get a tenant's key: tunery tenants create NAME")
        return caller

    def _attempt(self, attempt_id: str, token_hash: str) -> AttemptRow:
        with self._platform.db.read() as session:
            return attempts.live(session, attempt_id, token_hash)
