"""Plans: the form in which each SDK operation is written once, for both the sync client and the async client.

A plan is a generator. It yields effects (a `Request`, a `Pause` or a `Callback`), is sent the body of each reply, and
returns the operation's result. A transport performs the effects, either blocking or with asyncio.

The code between two yields may block, for instance to read a file: the async transport runs that code in a worker
thread. So a plan never calls a user's callback itself. It yields a `Callback`, which runs on the user's own thread.
"""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import IO, Any, Generic, TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from tunery.schemas.base import Deleted, Page
from tunery.sdk.errors import TuneryError

POLL_SECONDS = 0.5

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Request:
    """An HTTP request for the transport to send. `path` is relative to the server's `/v1`."""

    method: str
    path: str
    query: dict[str, Any] = field(default_factory=dict)
    json: object = None
    form: dict[str, str] | None = None
    files: dict[str, tuple[str, IO[bytes]]] | None = None
    creates: bool = False  # Send an Idempotency-Key, which makes the request safe to repeat.
    save_to: IO[bytes] | None = None  # Write the reply's body to this file, and do not hold it in memory.
    on_line: Callable[[str], None] | None = None  # Call this with each line of the reply as it arrives.
    slow: bool = False  # The reply may take hours, so set no timeout.


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class Callback:
    """A call to a user's function. On the async client it runs on the event loop, so it may use asyncio's objects."""

    function: Callable[[Any], None]
    argument: object


Effect = Request | Pause | Callback
Plan = Generator[Effect, bytes, T]


@dataclass(frozen=True)
class Finished(Generic[T]):
    """A plan's result. It stands in for StopIteration, which cannot pass through an asyncio future."""

    result: T


def advance(plan: Plan[T], outcome: bytes | TuneryError | None) -> Effect | Finished[T]:
    """Give a plan the outcome of its last effect (None at the start), and return its next effect or its result."""
    try:
        if outcome is None:
            return next(plan)
        return plan.throw(outcome) if isinstance(outcome, TuneryError) else plan.send(outcome)
    except StopIteration as end:
        return Finished(end.value)


def path_of(*parts: str) -> str:
    """Join `parts` into a URL path, escaping slashes and dots so that no part can reach another route."""
    return "".join("/" + quote(part, safe="").replace(".", "%2E") for part in parts)


def fetch(schema: type[Model], request: Request) -> Plan[Model]:
    """Send the request, and return its reply parsed as `schema`."""
    body = yield request
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        raise TuneryError(
            f"The reply to {request.path} does not look like a Tunery server's. Check TUNERY_BASE_URL."
        ) from error


def delete_at(*parts: str) -> Plan[Deleted]:
    """Delete the object whose route is made of `parts`."""
    return fetch(Deleted, Request("DELETE", path_of(*parts)))


def poll(
    get: Callable[[], Plan[T]], done: Callable[[T], bool], on_poll: Callable[[T], None] | None, timeout: float | None
) -> Plan[T]:
    """Call `get` until `done` accepts its result, and return that result. Raises TimeoutError after `timeout`."""
    started = time.monotonic()
    while True:
        latest = yield from get()
        if on_poll:
            yield Callback(on_poll, latest)
        if done(latest):
            return latest
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"Stopped waiting after {timeout:g} seconds. The work continues on the server.")
        yield Pause(POLL_SECONDS)


def fetch_all(schema: type[Model], path: str, limit: int | None = None, **query: Any) -> Plan[list[Model]]:
    """Return a list's items, following its pages to the end or until there are `limit` items."""
    # This is `Page[schema]`, which mypy refuses because `schema` is a variable.
    page_schema: Any = Page.__class_getitem__(schema)
    items: list[Model] = []
    while limit is None or len(items) < limit:
        page_size = 100 if limit is None else min(100, limit - len(items))
        page = yield from fetch(page_schema, Request("GET", path, {**query, "limit": page_size}))
        items += page.data
        if not page.has_more:
            break
        query["after"] = page.last_id
    return items
