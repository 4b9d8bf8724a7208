"""Runs plans for `AsyncTunery` without blocking the event loop.

Requests, pauses and the user's callbacks run on the loop. Everything that may touch a disk runs in a worker thread: the
plan's own code, the reading of an upload and the writing of a download.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import cast

import httpx

from tunery.sdk.errors import TuneryError
from tunery.sdk.transport.http import Exchange, reading_reply
from tunery.sdk.transport.plans import Callback, Effect, Finished, Pause, Plan, Request, T, advance


class AsyncTransport:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.http = http
        # The loop's default threads are the user's, and their being busy must not hold up a request.
        self._threads = ThreadPoolExecutor(thread_name_prefix="tunery")

    async def run(self, plan: Plan[T]) -> T:
        """Perform the plan's effects until it finishes, and return its result.

        If an effect fails with a TuneryError, the error is thrown into the plan, which may catch it.
        """
        outcome: bytes | TuneryError | None = None
        # Cancelling this task does not stop a step that a thread has begun, and a running generator cannot be closed.
        # The lock makes closing wait for that step.
        running = threading.Lock()

        def take_step() -> Effect | Finished[T]:
            with running:
                return advance(plan, outcome)

        def close() -> None:
            with running:
                plan.close()

        try:
            while True:
                step = await self._in_thread(take_step)
                if isinstance(step, Finished):
                    return step.result
                try:
                    outcome = await self._perform(step)
                except TuneryError as error:
                    outcome = error
        except BaseException:
            await self._in_thread(close)
            raise

    async def lines(self, request: Request) -> AsyncGenerator[str, None]:
        """Send the request, and yield the lines of the reply as they arrive."""
        async with aclosing(await self._send(request, stream=True)) as response:
            with reading_reply(self.http):
                async for line in response.aiter_lines():
                    yield line

    async def _in_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _perform(self, effect: Effect) -> bytes:
        if isinstance(effect, Pause):
            await asyncio.sleep(effect.seconds)
        elif isinstance(effect, Callback):
            effect.function(effect.argument)
        elif effect.on_line:
            async with aclosing(self.lines(effect)) as lines:
                async for line in lines:
                    effect.on_line(line)
        elif effect.save_to:
            async with aclosing(await self._send(effect, stream=True)) as response:
                with reading_reply(self.http):
                    async for chunk in response.aiter_bytes():
                        await self._in_thread(effect.save_to.write, chunk)
        else:
            return (await self._send(effect, stream=False)).content
        return b""

    async def _send(self, request: Request, stream: bool) -> httpx.Response:
        exchange = Exchange(self.http, request)
        while True:
            try:
                http_request = await self._build_upload(exchange) if request.files else exchange.build()
                response = await self.http.send(http_request, stream=stream)
                if response.is_success:
                    return response
                await response.aread()
                await asyncio.sleep(exchange.delay_after(response))
            except httpx.TransportError as error:
                await asyncio.sleep(exchange.delay_after(error))

    async def _build_upload(self, exchange: Exchange) -> httpx.Request:
        """Build a request that carries files. httpx measures the files and guesses their types, which blocks."""
        request = await self._in_thread(exchange.build)
        request.stream = _ThreadedBody(cast(Iterable[bytes], request.stream), self._threads)
        return request


class _ThreadedBody(httpx.AsyncByteStream):
    """A multipart body whose chunks are read in a worker thread. httpx would read the files on the event loop."""

    def __init__(self, body: Iterable[bytes], threads: ThreadPoolExecutor) -> None:
        self._body = body
        self._threads = threads

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = iter(self._body)
        loop = asyncio.get_running_loop()
        while (chunk := await loop.run_in_executor(self._threads, next, chunks, None)) is not None:
            yield chunk
