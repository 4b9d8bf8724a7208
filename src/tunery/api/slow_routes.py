"""Runs a route's slow work through `core.slow_work`, and stops that work if the client leaves."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, TypeVar

from fastapi import Request

from tunery.core.slow_work import SlowWork, Work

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
        await disconnection(request)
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


async def disconnection(request: Request) -> None:
    """Return once the client has left."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
