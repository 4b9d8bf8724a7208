"""Keeps a lookup's answer for a second, so that the hot path seldom reaches the database."""

import asyncio
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

SECONDS = 1.0


class BriefCache(Generic[Value]):
    """None and errors are never kept, so that something new is usable at once."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}
        self._expires_at = 0.0

    async def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        if time.monotonic() >= self._expires_at:
            self.clear()
        # Held across the wait, so that an answer read before a `clear` is dropped with the rest.
        values = self._values
        if key in values:
            return values[key]
        if (value := await asyncio.to_thread(load)) is not None:
            values[key] = value
        return value

    def clear(self) -> None:
        self._values, self._expires_at = {}, time.monotonic() + SECONDS
