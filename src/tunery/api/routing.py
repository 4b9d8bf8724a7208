"""What all routes share: their kind of router, and FastAPI dependencies such as `TheCaller`."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Hashable
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from tunery.accounts.callers import Caller
from tunery.api.fair_shares import thread_owner
from tunery.core import threads
from tunery.core.platform import Platform
from tunery.core.scope import Paging
from tunery.grading.grader_runs import GraderRuns
from tunery.schemas.base import ErrorReply


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Parse the body. Unlike the standard library's parser, this refuses deep nesting and unpaired surrogates."""
        try:
            return from_json(await self.body(), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from None


class StrictRoute(APIRoute):
    """A route whose JSON body is parsed by `_StrictRequest`. A plain function runs on the caller's own threads."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, endpoint if iscoroutinefunction(endpoint) else _on_callers_threads(endpoint), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            request.__class__ = _StrictRequest  # a new request would lose a body that has been read
            return await handle(request)

        return handle_strictly


def _on_callers_threads(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a plain function, so that a tenant's calls of it leave FastAPI's threads to workloads and the operator."""

    @wraps(endpoint)
    async def run(**arguments: Any) -> Any:
        owner = thread_owner.get()
        if not owner:
            return await run_in_threadpool(endpoint, **arguments)
        reply = await threads.run_for(owner, partial(endpoint, **arguments))
        if isinstance(reply, StreamingResponse):
            reply.body_iterator = _in_turns(owner, reply.body_iterator)
        return reply

    return run


async def _in_turns(owner: Hashable, chunks: AsyncIterable[Any]) -> AsyncIterator[Any]:
    """Count the making of each chunk of a download as work on one of the owner's threads."""
    iterator = aiter(chunks)
    while True:
        async with threads.limiter_of(owner):
            chunk = await anext(iterator, None)
        if chunk is None:
            return
        yield chunk


def new_router(prefix: str, tag: str, route_class: type[StrictRoute] = StrictRoute) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=route_class, responses={"4XX": {"model": ErrorReply}})


def paging(default_limit: int, max_limit: int, default_order: Literal["asc", "desc"] = "desc") -> Any:
    """Return a dependency that reads the query parameters `limit`, `after` and `order` into a `Paging`."""

    async def parse(
        limit: Annotated[int, Query(ge=1, le=max_limit)] = default_limit,
        after: str | None = None,
        order: Literal["asc", "desc"] = default_order,
    ) -> Paging:
        return Paging(limit, after, order)

    return Depends(parse)


async def _platform(request: Request) -> Platform:
    platform: Platform = request.app.state.platform
    return platform


async def _caller(request: Request) -> Caller:
    caller: Caller = request.auth
    return caller


async def _grader_runs(request: Request) -> GraderRuns:
    runs: GraderRuns = request.app.state.grader_runs
    return runs


async def _changes_model_routes(request: Request) -> AsyncIterator[None]:
    yield
    request.app.state.model_routes.clear()


async def _changes_access(request: Request) -> AsyncIterator[None]:
    yield
    request.app.state.callers.clear()


# A route that changes keys, permissions or limits declares `ChangesAccess`. A route that changes what a model name
# resolves to (the model, its price, or whether a cap has stopped its deployment) declares `ChangesModelRoutes`. Each
# makes the change hold on this server before the reply is sent. The other servers follow within a second.
ChangesAccess = Depends(_changes_access, scope="function")
ChangesModelRoutes = Depends(_changes_model_routes, scope="function")
ThePlatform = Annotated[Platform, Depends(_platform)]
TheCaller = Annotated[Caller, Depends(_caller)]
TheGraderRuns = Annotated[GraderRuns, Depends(_grader_runs)]  # runs graders in the API, and lends scratch folders
IdempotencyKey = Annotated[str | None, Header(max_length=255)]  # see `core.idempotency`
ShortPaging = Annotated[Paging, paging(20, 1000)]
