"""What every request passes before its body is read: an id, authentication and a limit on size."""

import asyncio
import logging
import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery.api.errors import error_response
from tunery.core import attempts
from tunery.core.cache import BriefCache
from tunery.core.callers import OPERATOR, Caller, act_for, authenticate
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.files import MAX_FILE_BYTES
from tunery.schemas.rollouts import MAX_REPORT_BYTES
from tunery.schemas.saved import MAX_BUNDLE_BYTES
from tunery.schemas.tenants import ACT_FOR_HEADER

log = logging.getLogger(__name__)

MB = 1024 * 1024
OPEN_PATHS = ("/healthz", "/openapi.json")
ATTEMPT_PATH = re.compile(r"/internal/attempts/([^/]+)/")
INFERENCE_ROUTE = re.compile(r"POST /v1/(chat/)?completions|GET /v1/models(/.+)?")
OUTPUT_PATH = re.compile(r"/internal/attempts/[^/]+/outputs/")
REPORT_PATH = re.compile(r"/internal/attempts/[^/]+/(rollouts|answers|calls)")


def body_limit(path: str) -> int:
    if path == "/v1/files":
        return MAX_FILE_BYTES + MB  # room for the form around the file
    if path == "/v1/adapters":
        return 2048 * MB
    if path == "/v1/graders/bundles":
        return MAX_BUNDLE_BYTES + 2 * MB
    if not path.startswith("/internal/"):
        return 4 * MB
    return 8192 * MB if OUTPUT_PATH.match(path) else MAX_REPORT_BYTES if REPORT_PATH.fullmatch(path) else 4 * MB


class Guard:
    def __init__(self, app: ASGIApp, platform: Platform, callers: BriefCache[Caller]) -> None:
        self._app = app
        self._platform = platform
        self._callers = callers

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
                scope["auth"] = await self._authenticate(scope["method"], scope["path"], headers)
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

    async def _authenticate(self, method: str, path: str, headers: Headers) -> Caller | AttemptRow:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.strip():
            raise ApiError(401, "Send your key in the header 'Authorization: Bearer <key>'.", code="missing_api_key")
        secret_hash = digest(secret.strip())
        if match := ATTEMPT_PATH.match(path):
            return await asyncio.to_thread(self._attempt, match[1], secret_hash)
        caller = await self._callers.get(secret_hash, lambda: authenticate(self._platform, secret_hash))
        for_admin, tenant = path.startswith("/v1/admin/"), headers.get(ACT_FOR_HEADER)
        if caller is not OPERATOR:
            if for_admin or tenant:
                raise ApiError(403, "This needs the admin key.")
            if caller.inference_only and not INFERENCE_ROUTE.fullmatch(f"{method} {path}"):
                raise ApiError(403, "This key can only call models.")
        elif not for_admin:
            if not tenant:
                raise ApiError(
                    403, "The admin key belongs to no tenant. Use a tenant's key, or name one with --tenant."
                )
            return await asyncio.to_thread(act_for, self._platform, unquote(tenant), method, path)
        return caller

    def _attempt(self, attempt_id: str, token_hash: str) -> AttemptRow:
        with self._platform.db.read() as session:
            return attempts.live(session, attempt_id, token_hash)
