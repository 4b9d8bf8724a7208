"""Carries plans out over HTTP, with retries wherever a repeat can do no harm."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing, contextmanager
from typing import Any, TypeVar
from urllib.parse import quote

import httpx

from tunery.schemas.tenants import ACT_FOR_HEADER
from tunery.sdk.errors import TuneryError, UnreachableError, api_error
from tunery.sdk.transport.plans import Pause, Plan, Request

T = TypeVar("T")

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


class _Exchange:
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
def _reading(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise _unreachable(http, error) from error


class Transport:
    def __init__(self, http: httpx.Client) -> None:
        self.http = http

    def run(self, plan: Plan[T]) -> T:
        with closing(plan):
            try:
                effect = next(plan)
                while True:
                    try:
                        body = self._perform(effect)
                    except TuneryError as error:
                        effect = plan.throw(error)
                    else:
                        effect = plan.send(body)
            except StopIteration as end:
                result: T = end.value
                return result

    def lines(self, request: Request) -> Iterator[str]:
        with closing(self._send(request, stream=True)) as response, _reading(self.http):
            yield from response.iter_lines()

    def _perform(self, effect: Request | Pause) -> bytes:
        if isinstance(effect, Pause):
            time.sleep(effect.seconds)
        elif effect.on_line:
            for line in self.lines(effect):
                effect.on_line(line)
        elif effect.save_to:
            with closing(self._send(effect, stream=True)) as response, _reading(self.http):
                effect.save_to.writelines(response.iter_bytes())
        else:
            return self._send(effect, stream=False).content
        return b""

    def _send(self, request: Request, stream: bool) -> httpx.Response:
        exchange = _Exchange(self.http, request)
        while True:
            try:
                response = self.http.send(exchange.build(), stream=stream)
                if response.is_success:
                    return response
                response.read()
                time.sleep(exchange.delay_after(response))
            except httpx.TransportError as error:
                time.sleep(exchange.delay_after(error))


class AsyncTransport:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http

    async def run(self, plan: Plan[T]) -> T:
        with closing(plan):
            try:
                effect = next(plan)
                while True:
                    try:
                        body = await self._perform(effect)
                    except TuneryError as error:
                        effect = plan.throw(error)
                    else:
                        effect = plan.send(body)
            except StopIteration as end:
                result: T = end.value
                return result

    async def lines(self, request: Request) -> AsyncGenerator[str, None]:
        async with aclosing(await self._send(request, stream=True)) as response:
            with _reading(self.http):
                async for line in response.aiter_lines():
                    yield line

    async def _perform(self, effect: Request | Pause) -> bytes:
        if isinstance(effect, Pause):
            await asyncio.sleep(effect.seconds)
        elif effect.on_line:
            async with aclosing(self.lines(effect)) as lines:
                async for line in lines:
                    effect.on_line(line)
        elif effect.save_to:
            async with aclosing(await self._send(effect, stream=True)) as response:
                with _reading(self.http):
                    async for chunk in response.aiter_bytes():
                        effect.save_to.write(chunk)
        else:
            return (await self._send(effect, stream=False)).content
        return b""

    async def _send(self, request: Request, stream: bool) -> httpx.Response:
        exchange = _Exchange(self.http, request)
        while True:
            try:
                response = await self.http.send(exchange.build(), stream=stream)
                if response.is_success:
                    return response
                await response.aread()
                await asyncio.sleep(exchange.delay_after(response))
            except httpx.TransportError as error:
                await asyncio.sleep(exchange.delay_after(error))
