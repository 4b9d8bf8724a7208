"""What the embedded engine's and the agent's HTTP servers share: an API key, and errors in OpenAI's format."""

import hmac
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from tunery.schemas.attempts import TENANT_HEADER
from tunery.schemas.base import InvalidInputError, error_body, explain

# vLLM reads its key from this variable. The embedded engine does too, so the agent starts both in the same way.
KEY_VARIABLE = "VLLM_API_KEY"
MAX_BODY_BYTES = 16 * 1024 * 1024


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> web.Response:
    return web.json_response(error_body(status, message, param, code), status=status)


def tenant_of(request: web.Request, body: dict[str, Any]) -> str:
    """Return whose share of the engine an inference request uses.

    A gateway of the previous release names no tenant. Its cache salt differs by tenant, and also by inference key.
    """
    return request.headers.get(TENANT_HEADER) or str(body.get("cache_salt", ""))


def application(api_key: str) -> web.Application:
    """Return an app that requires the key on every path but /health, and answers invalid input with a 400."""
    expected = f"Bearer {api_key}".encode()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path != "/health" and not hmac.compare_digest(authorization, expected):
            return error_response(401, "Wrong key.")
        try:
            return await handler(request)
        except (ValidationError, InvalidInputError) as error:
            invalid = explain(error.errors()) if isinstance(error, ValidationError) else error
            return error_response(400, invalid.message, invalid.param)

    return web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
