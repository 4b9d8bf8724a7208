"""Each SDK operation is written once, as a plan: a generator that yields its requests and pauses.

A transport carries a plan out, blocking or with asyncio.
"""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from tunery.schemas.base import Page
from tunery.sdk.errors import TuneryError

POLL_SECONDS = 0.5

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, Any] = field(default_factory=dict)
    json: object = None
    form: dict[str, str] | None = None
    files: dict[str, tuple[str, IO[bytes]]] | None = None
    creates: bool = False  # gets an Idempotency-Key, which makes it safe to send again
    save_to: IO[bytes] | None = None  # takes the reply's body, in place of memory
    on_line: Callable[[str], None] | None = None  # takes each line of the reply as it arrives
    slow: bool = False  # the reply may take hours, so it has no time limit


@dataclass(frozen=True)
class Pause:
    seconds: float


# A plan is sent the body of each reply.
Plan = Generator[Request | Pause, bytes, T]


def path_of(*parts: str) -> str:
    """A route whose parts stay one part each, whatever they hold."""
    return "".join("/" + quote(part, safe="").replace(".", "%2E") for part in parts)


def fetch(kind: type[Model], request: Request) -> Plan[Model]:
    body = yield request
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise TuneryError(f"The reply to {request.path} is not Tunery's. Check TUNERY_BASE_URL.") from error


def poll(
    get: Callable[[], Plan[T]], done: Callable[[T], bool], on_poll: Callable[[T], None] | None, timeout: float | None
) -> Plan[T]:
    started = time.monotonic()
    while True:
        latest = yield from get()
        if on_poll:
            on_poll(latest)
        if done(latest):
            return latest
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"It did not finish in {timeout:g} seconds. It goes on.")
        yield Pause(POLL_SECONDS)


def fetch_all(kind: type[Model], path: str, limit: int | None = None, **query: Any) -> Plan[list[Model]]:
    """Follow a list's pages to its end, or until there are `limit` items."""
    page_of: Callable[[type[Model]], Any] = Page.__class_getitem__
    items: list[Model] = []
    while limit is None or len(items) < limit:
        size = 100 if limit is None else min(100, limit - len(items))
        page = yield from fetch(page_of(kind), Request("GET", path, {**query, "limit": size}))
        items += page.data
        if not page.has_more:
            break
        query["after"] = page.last_id
    return items
