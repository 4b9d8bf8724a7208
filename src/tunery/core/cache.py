"""Keeps a lookup's answer for a second, so that the hot path seldom reaches the database."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

SECONDS = 1.0


class BriefCache(Generic[Value]):
    """Callers that miss together share one lookup. None and errors are never kept, so something new works at once."""

    def __init__(self) -> None:
        self._lookups: dict[Hashable, asyncio.Future[Value]] = {}
        self._expires_at = 0.0

    async def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        if time.monotonic() >= self._expires_at:
            self.clear()
        if not (lookup := self._lookups.get(key)):
            lookups = self._lookups
            lookup = lookups[key] = asyncio.get_running_loop().run_in_executor(None, load)

            def forget_if_empty(done: asyncio.Future[Value]) -> None:
                if done.cancelled() or done.exception() or done.result() is None:
                    del lookups[key]

            lookup.add_done_callback(forget_if_empty)
        return lookup.result() if lookup.done() else await asyncio.shield(lookup)

    def clear(self) -> None:
        self._lookups, self._expires_at = {}, time.monotonic() + SECONDS
