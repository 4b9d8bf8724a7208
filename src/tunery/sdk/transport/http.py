"""Carries plans out over HTTP, with retries wherever a repeat can do no harm."""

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
TRIES = 4


def client_options(
    base_url: str | None, api_key: str | None, timeout: float, tenant: str | None = None
) -> dict[str, Any]:
    url = base_url or os.environ.get("TUNERY_BASE_URL") or DEFAULT_URL
    if not (key := (api_key or os.environ.get("TUNERY_API_KEY", "")).strip()):
        raise TuneryError("There is no API key. Set TUNERY_API_KEY; an operator gets one with: tunery tenants create")
    if not (key.isascii() and key.isprintable()):
        raise TuneryError("The API key holds characters that no key has. Copy it again.")
    if not url.startswith(("http://", "https://")):
        raise TuneryError(f"The server's URL must start with http:// or https://, unlike {url!r}.")
    tenant = tenant or os.environ.get("TUNERY_TENANT")
    return {
        "base_url": url.rstrip("/").removesuffix("/v1") + "/v1",
        "headers": {"Authorization": f"Bearer {key}", **({ACT_FOR_HEADER: quote(tenant)} if tenant else {})},
        "timeout": httpx.Timeout(timeout, connect=10),
    }


class Exchange:
    """One request, over all its tries."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, request: Request) -> None:
        self._http = http
        self._request = request
        self._headers = {"Idempotency-Key": str(uuid.uuid4())} if request.creates else {}
        self._tries = 0

    def build(self) -> httpx.Request:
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
        """Seconds to wait before the next try. If there should be none, this raises."""
        repeatable = self._request.method == "GET" or self._request.creates
        delay = 0.25 * 2.0**self._tries
        error: TuneryError
        if isinstance(failure, httpx.Response):
            error = api_error(failure)
            # The server sends Retry-After only when it did, and billed, nothing.
            asked = failure.headers.get("Retry-After", "")
            again = asked.isdecimal() or (repeatable and failure.is_server_error)
            delay = min(30, int(asked)) if asked.isdecimal() else delay
        else:
            error = _unreachable(self._http, failure)
            again = repeatable or isinstance(failure, httpx.ConnectError)
        if not again or self._tries == TRIES:
            raise error
        return delay


def _unreachable(http: httpx.Client | httpx.AsyncClient, error: httpx.TransportError) -> UnreachableError:
    return UnreachableError(f"No answer from {http.base_url} ({error!r}). Is `tunery serve` running there?")


@contextmanager
def reading_reply(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise _unreachable(http, error) from error
