"""Every error leaves in OpenAI's shape."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException

from tunery.core.errors import ApiError, OutageError
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.base import InvalidInputError, error_body, explain

log = logging.getLogger(__name__)


def error_response(error: ApiError) -> JSONResponse:
    headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    elif error.status in (409, 429):
        headers["x-should-retry"] = "false"  # OpenAI's clients would repeat these, to no purpose
    return JSONResponse(error_body(error.status, error.message, error.param, error.code), error.status, headers)


def refusal_for(error: Exception, request_id: str) -> ApiError:
    """An outage has no Retry-After, which would promise that nothing was done."""
    if isinstance(error, ApiError):
        return error
    log.error("%s failed", request_id, exc_info=error)
    if isinstance(error, OutageError | OperationalError | PoolTimeoutError):
        return ApiError(503, "The server cannot reach its storage. Try again shortly.", code="storage_unavailable")
    return ApiError(500, f"The server failed. Its log has the cause, under {request_id}.")


def install(app: FastAPI) -> None:
    for kind in (ApiError, InvalidInputError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)


async def _handle(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = explain(error.errors(), skip=1)
        if error.message in ("must be a JSON object", "this field is required"):
            error = InvalidInputError("The body must be a JSON object, sent as Content-Type: application/json.")
    if isinstance(error, InvalidInputError):
        error = ApiError(
            400, error.message, error.param, "does_not_fit" if isinstance(error, DoesNotFitError) else None
        )
    if isinstance(error, HTTPException):
        route = f"There is no route {request.method} {request.scope['path']:.200}."
        error = ApiError(error.status_code, route if error.status_code in (404, 405) else error.detail)
    assert isinstance(error, ApiError)
    return error_response(error)
