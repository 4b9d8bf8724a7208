"""Caches the results of database lookups for up to a second, so that inference requests seldom reach the database."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tunery.core.threads import run_for

Value = TypeVar("Value")

SECONDS = 1.0


class BriefCache(Generic[Value]):
    """An async cache that is emptied every second. Concurrent misses on one key share one lookup, run in a thread.

    None and exceptions are never cached, so a newly created key or model works at once. A lookup that began before
    `clear` is never served after it. cachetools has no async support, so its `TTLCache` could replace only the expiry.
    """

    def __init__(self) -> None:
        self._lookups: dict[Hashable, asyncio.Future[Value]] = {}
        self._expires_at = 0.0

    async def get(self, key: Hashable, load: Callable[[], Value], owner: Hashable = None) -> Value:
        """Return the value for `key`. If it is not cached, `load` runs on a thread of `owner`'s, or of this cache's."""
        if time.monotonic() >= self._expires_at:
            self.clear()
        lookups = self._lookups  # `clear` may replace the attribute before the callback below runs
        lookup = lookups.get(key)
        if not lookup:
            lookup = lookups[key] = asyncio.create_task(run_for(owner or self, load))

            def forget_if_empty(done: asyncio.Future[Value]) -> None:
                if done.cancelled() or done.exception() or done.result() is None:
                    del lookups[key]

            lookup.add_done_callback(forget_if_empty)
        return lookup.result() if lookup.done() else await asyncio.shield(lookup)

    def clear(self) -> None:
        self._lookups = {}
        self._expires_at = time.monotonic() + SECONDS
