"""What the sync and async transports share: the HTTP client's settings, and the rules for retrying a request."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from tunery.schemas.tenants import ACT_FOR_HEADER
from tunery.sdk.errors import TuneryError, UnreachableError, api_error
from tunery.sdk.transport.plans import Request

DEFAULT_URL = "http://127.0.0.1:8000"
MAX_TRIES = 4


def client_options(
    base_url: str | None, api_key: str | None, timeout: float, tenant: str | None = None
) -> dict[str, Any]:
    """Return the arguments for an httpx client. A setting that is not given is read from the environment."""
    url = base_url or os.environ.get("TUNERY_BASE_URL") or DEFAULT_URL
    key = (api_key or os.environ.get("TUNERY_API_KEY", "")).strip()
    if not key:
        raise TuneryError("There is no API key. Set TUNERY_API_KEY; an operator gets one with: tunery tenants create")
    if not (key.isascii() and key.isprintable()):
        raise TuneryError("The API key contains characters that a key cannot have. Copy it again.")
    if not url.startswith(("http://", "https://")):
        raise TuneryError(f"The server's URL, {url!r}, must start with http:// or https://.")
    tenant = tenant or os.environ.get("TUNERY_TENANT")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1") + "/v1",
        "headers": {"Authorization": f"Bearer {key}", **({ACT_FOR_HEADER: quote(tenant)} if tenant else {})},
        "timeout": httpx.Timeout(timeout, connect=10),
    }


class Exchange:
    """One request and its retries, which all carry the same idempotency key."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, request: Request) -> None:
        self._http = http
        self._request = request
        self._headers = {"Idempotency-Key": str(uuid.uuid4())} if request.creates else {}
        self._tries = 0

    def build(self) -> httpx.Request:
        """Build the httpx request for the next try, and count that try."""
        request = self._request
        self._tries += 1
        return self._http.build_request(
            request.method,
            request.path,
            params={name: value for name, value in request.query.items() if value is not None},
            json=request.json,
            data=request.form,
            files=request.files,
            headers=self._headers,
            timeout=httpx.Timeout(None, connect=10) if request.slow else httpx.USE_CLIENT_DEFAULT,
        )

    def delay_after(self, failure: httpx.Response | httpx.TransportError) -> float:
        """Return the seconds to wait before retrying, or raise the failure if a retry is unsafe or none is left."""
        repeatable = self._request.method == "GET" or self._request.creates
        delay = 0.25 * 2.0**self._tries
        error: TuneryError
        if isinstance(failure, httpx.Response):
            error = api_error(failure)
            # The server sends Retry-After only when it has done nothing and billed nothing, so any request may repeat.
            retry_after = failure.headers.get("Retry-After", "")
            should_retry = retry_after.isdecimal() or (repeatable and failure.is_server_error)
            delay = min(30, int(retry_after)) if retry_after.isdecimal() else delay
        else:
            error = _unreachable(self._http, failure)
            should_retry = repeatable or isinstance(failure, httpx.ConnectError)
        if not should_retry or self._tries == MAX_TRIES:
            raise error
        return delay


def _unreachable(http: httpx.Client | httpx.AsyncClient, error: httpx.TransportError) -> UnreachableError:
    return UnreachableError(f"No answer from {http.base_url} ({error!r}). Is `tunery serve` running there?")


@contextmanager
def reading_reply(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    """Raise UnreachableError if the connection breaks while a streamed reply is being read."""
    try:
        yield
    except httpx.TransportError as error:
        raise _unreachable(http, error) from error
