"""What routes share: strict JSON parsing, and the values that they ask for by type."""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from tunery.accounts.callers import Caller
from tunery.core.platform import Platform
from tunery.core.scope import Paging
from tunery.grading.grader_runs import GraderRuns
from tunery.schemas.base import ErrorReply


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Unlike the standard library's parser, this refuses deep nesting and halves of surrogate pairs."""
        try:
            return from_json(await self.body(), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}.") from None


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            request.__class__ = _StrictRequest  # a new request would lose a body that has been read
            return await handle(request)

        return handle_strictly


def new_router(prefix: str, tag: str, route_class: type[StrictRoute] = StrictRoute) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=route_class, responses={"4XX": {"model": ErrorReply}})


def paging(default: int, most: int, first: Literal["asc", "desc"] = "desc") -> Any:
    async def parse(
        limit: Annotated[int, Query(ge=1, le=most)] = default,
        after: str | None = None,
        order: Literal["asc", "desc"] = first,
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


async def _changes_names(request: Request) -> AsyncIterator[None]:
    yield
    request.app.state.routes.clear()


async def _changes_access(request: Request) -> AsyncIterator[None]:
    yield
    request.app.state.callers.clear()


# These drop a cache once the change is committed, and before the caller hears of it.
ChangesAccess = Depends(_changes_access, scope="function")
ChangesNames = Depends(_changes_names, scope="function")
ThePlatform = Annotated[Platform, Depends(_platform)]
TheCaller = Annotated[Caller, Depends(_caller)]
TheGraderRuns = Annotated[GraderRuns, Depends(_grader_runs)]
IdempotencyKey = Annotated[str | None, Header(max_length=255)]
ShortPaging = Annotated[Paging, paging(20, 1000)]
