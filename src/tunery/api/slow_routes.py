"""Runs a route's slow work through `core.slow_work`, and stops that work if the client leaves."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from typing import Any, TypeVar

from fastapi import Request

from tunery.core.slow_work import SlowWork, Work, client_left

T = TypeVar("T")

SLOW_GRADER = "Make the grader faster, or check the service that it calls."


def slow(advice: str) -> Callable[[Callable[..., T]], Callable[..., Awaitable[T]]]:
    """Declare that a route's whole function is slow work. `advice` goes into the error if it runs past its deadline."""

    def decorate(route: Callable[..., T]) -> Callable[..., Awaitable[T]]:
        @wraps(route)
        async def run(request: Request, **arguments: Any) -> T:
            return await run_slow(request, advice, partial(route, **arguments))

        # FastAPI passes what the signature names, so the request is added to the route's own parameters.
        signature = inspect.signature(route)
        request = inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY, annotation=Request)
        parameters = [*signature.parameters.values(), request]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return run

    return decorate


async def run_slow(request: Request, advice: str, function: Callable[[], T]) -> T:
    """Run the function as slow work of the request's tenant. The route must have read any body that it needs."""
    slow_work: SlowWork = request.app.state.grader_runs.slow_work
    work = Work(request.auth.tenant_id, advice)

    async def abandon_on_disconnect() -> None:
        await _disconnection(request)
        slow_work.abandon(work)

    result = asyncio.wrap_future(slow_work.submit(work, function))
    watcher = asyncio.create_task(abandon_on_disconnect())
    try:
        return await result
    except asyncio.CancelledError:  # the server is stopping
        slow_work.abandon(work)
        raise
    finally:
        watcher.cancel()


async def unless_client_leaves(request: Request, coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the coroutine's result, or cancel it and raise if the client leaves first."""
    task = asyncio.create_task(coroutine)
    watcher = asyncio.create_task(_disconnection(request))
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise client_left()
        return task.result()
    finally:
        task.cancel()
        watcher.cancel()


async def _disconnection(request: Request) -> None:
    """Return once the client has left."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
