"""What every request passes before its body is read: an id, authentication, the audit log and a limit on size."""

import asyncio
import re
import time
from dataclasses import dataclass
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import cookie_parser
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tunery import console
from tunery.accounts import audit_log, sign_ins
from tunery.accounts.callers import OPERATOR, Caller, act_for, authenticate, is_configured
from tunery.api import logs, monitoring
from tunery.api.errors import error_response, refusal_for
from tunery.core import attempts
from tunery.core.cache import BriefCache
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.files import MAX_FILE_BYTES
from tunery.schemas.rollouts import MAX_REPORT_BYTES
from tunery.schemas.saved import MAX_BUNDLE_BYTES
from tunery.schemas.sign_ins import COOKIE, CSRF_HEADER, SIGN_IN_PATH
from tunery.schemas.tenants import ACT_FOR_HEADER
from tunery.schemas.trainers import MAX_ART_BYTES, MAX_STEP_BYTES

MB = 1024 * 1024
OPEN_PATHS = {"/healthz", "/openapi.json", "/v1/stripe/webhook", *console.OPEN_PATHS}
PRIVATE_PATHS = ("/internal", "/v1/admin", "/metrics")
ATTEMPT_PATH = re.compile(r"/internal/attempts/([^/]+)/")
INFERENCE_ROUTE = re.compile(r"POST /v1/(chat/)?completions|GET /v1/models(/.+)?")
OUTPUT_PATH = re.compile(r"/internal/attempts/[^/]+/outputs/")
REPORT_PATH = re.compile(r"/internal/attempts/[^/]+/(rollouts|answers|calls)")
_NO_SNIFFING = (b"x-content-type-options", b"nosniff")


def bearer_secret(headers: Headers) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise ApiError(401, "Send your key in the header 'Authorization: Bearer <key>'.", code="missing_api_key")
    return secret.strip()


def body_limit(path: str) -> int:
    if path == "/v1/files":
        return MAX_FILE_BYTES + MB  # room for the form around the file
    if path == "/v1/adapters":
        return 2048 * MB
    if path == "/v1/graders/bundles":
        return MAX_BUNDLE_BYTES + 2 * MB
    if path == "/v1/preview/training-jobs":
        return MAX_ART_BYTES
    if path.startswith("/v1/trainers/"):
        return MAX_STEP_BYTES
    if not path.startswith("/internal/"):
        return 4 * MB
    return 8192 * MB if OUTPUT_PATH.match(path) else MAX_REPORT_BYTES if REPORT_PATH.fullmatch(path) else 4 * MB


@dataclass(slots=True)
class _Passage:
    """One request on its way through."""

    id: str
    limit: int
    inner_receive: Receive
    inner_send: Send
    status: int = 0
    received: int = 0
    kept: bytes | None = None  # the start of the body, for the audit log

    @property
    def too_large(self) -> str:
        return f"The request's body is larger than this route's limit of {self.limit // MB} MB."

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode()), _NO_SNIFFING]
        await self.inner_send(message)

    async def receive(self) -> Message:
        message = await self.inner_receive()
        self.received += len(body := message.get("body", b""))
        if self.received > self.limit:
            raise HTTPException(413, self.too_large)  # FastAPI would report any other kind as a parse error
        if self.kept is not None:
            self.kept = (self.kept + body)[: audit_log.MAX_BODY_BYTES]
        return message


class Guard:
    def __init__(self, app: ASGIApp, platform: Platform, callers: BriefCache[Caller]) -> None:
        self._app = app
        self._platform = platform
        self._callers = callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        passage, started = _Passage(new_id("req-"), body_limit(scope["path"]), receive, send), time.monotonic()
        logs.request_id.set(passage.id)
        monitoring.open_requests.add(passage.id)
        try:
            await self._pass(scope, passage)
        except Exception as error:
            if passage.status:
                raise
            await error_response(refusal_for(error, passage.id))(scope, receive, passage.send)
        finally:
            monitoring.open_requests.discard(passage.id)
            monitoring.note_request(scope, passage.status, time.monotonic() - started)

    async def _pass(self, scope: Scope, passage: _Passage) -> None:
        method, path, headers = scope["method"], scope["path"], Headers(scope=scope)
        public = (port := self._platform.settings.public_port) and scope["server"][1] == port
        if public and path.startswith(PRIVATE_PATHS):
            raise ApiError(404, f"There is no route {method} {path:.200} at this address.")
        caller = scope["auth"] = (
            None if path in OPEN_PATHS else await self._authenticate(method, path, headers, bool(public))
        )
        if int(headers.get("content-length", 0)) > passage.limit:
            raise ApiError(413, passage.too_large)
        if method == "GET" or not (isinstance(caller, Caller) and caller.key_id == OPERATOR.key_id):
            return await self._app(scope, passage.receive, passage.send)
        address, passage.kept = scope["client"][0] if scope.get("client") else None, None if caller.tenant_id else b""
        await asyncio.to_thread(
            audit_log.begin, self._platform, passage.id, method, path, caller.tenant_id or None, address
        )
        try:
            return await self._app(scope, passage.receive, passage.send)
        finally:
            await asyncio.to_thread(
                audit_log.finish, self._platform, passage.id, passage.status or 500, passage.kept or b""
            )

    async def _authenticate(self, method: str, path: str, headers: Headers, public: bool) -> Caller | AttemptRow | None:
        if match := ATTEMPT_PATH.match(path):
            return await asyncio.to_thread(self._attempt, match[1], digest(bearer_secret(headers)))
        if path == "/metrics" and is_configured(self._platform.settings.metrics_key, digest(bearer_secret(headers))):
            return None
        if not (caller := await self._identify(method, path, headers)):
            return None
        for_admin, tenant = path.startswith("/v1/admin/") or path == "/metrics", headers.get(ACT_FOR_HEADER)
        if caller is not OPERATOR:
            if for_admin or tenant:
                raise ApiError(403, "This needs the admin key.")
            if caller.inference_only and not INFERENCE_ROUTE.fullmatch(f"{method} {path}"):
                raise ApiError(403, "This key can only call models.")
        elif public:
            raise ApiError(401, "This key is not valid.", code="invalid_api_key")
        elif not for_admin and path != SIGN_IN_PATH:
            if not tenant:
                raise ApiError(
                    403, "The admin key belongs to no tenant. Use a tenant's key, or name one with --tenant."
                )
            return await asyncio.to_thread(act_for, self._platform, unquote(tenant), method, path)
        return caller

    async def _identify(self, method: str, path: str, headers: Headers) -> Caller | None:
        """By its key, or else by the console's cookie, which can be given up whatever has become of its key."""
        if "authorization" in headers or not (cookie := cookie_parser(headers.get("cookie", "")).get(COOKIE)):
            secret_hash = digest(bearer_secret(headers))
            return await self._callers.get(secret_hash, lambda: authenticate(self._platform, secret_hash))
        if (method, path) != ("GET", SIGN_IN_PATH):  # which is how the console learns the token
            sign_ins.require_csrf_token(cookie, headers.get(CSRF_HEADER, ""))
        if (method, path) == ("DELETE", SIGN_IN_PATH):
            return None
        return await self._callers.get((COOKIE, cookie), lambda: sign_ins.caller_of(self._platform, cookie))

    def _attempt(self, attempt_id: str, token_hash: str) -> AttemptRow:
        with self._platform.db.read() as session:
            return attempts.live(session, attempt_id, token_hash, lock=False)
