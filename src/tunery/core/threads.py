"""Runs blocking work on threads, of which each owner has a few, so that no owner waits behind another's work."""

import asyncio
from collections.abc import Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

from anyio import CapacityLimiter, to_thread

Result = TypeVar("Result")

# All threads share Python's interpreter lock, so more of them would only take time from other owners.
THREADS_PER_OWNER = 4

_limiters: WeakValueDictionary[Hashable, CapacityLimiter] = WeakValueDictionary()


def limiter_of(owner: Hashable) -> CapacityLimiter:
    """Return the limiter that counts the owner's threads. It exists only while it is in use."""
    key = (asyncio.get_running_loop(), owner)  # a limiter works on only one event loop
    limiter = _limiters.get(key)
    if limiter is None:
        limiter = _limiters[key] = CapacityLimiter(THREADS_PER_OWNER)
    return limiter


async def run_for(owner: Hashable, work: Callable[[], Result]) -> Result:
    """Run `work` on one of the owner's threads, waiting until one is free.

    An owner is usually a tenant's id. Work that must not wait behind the tenant's other calls adds a word to that id.
    """
    return await to_thread.run_sync(work, limiter=limiter_of(owner))
