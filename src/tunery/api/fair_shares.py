"""Keeps each tenant to its share of one server: its rate of calls, its threads, and the bodies that it has parsed.

Inference has rate limits of its own, in the gateway, and needs no threads.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Hashable
from contextvars import ContextVar

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError

MB = 1024 * 1024
# A smaller body costs no more than the rest of its request, and is not counted.
SMALL_BODY_BYTES = 16 * 1024
MAX_BYTES_PER_TENANT = 256 * MB
MAX_BYTES_PER_INFERENCE_KEY = 64 * MB
# Parsing a body stops the event loop, so a tenant's bodies are spaced out. The slowest parse at about twice this rate.
PARSED_BYTES_PER_SECOND = 8 * MB

# Whose threads the current request's route runs on (see `core.threads`). Requests from no tenant have None.
thread_owner: ContextVar[Hashable] = ContextVar("thread_owner", default=None)


def threads_of(caller: Caller) -> Hashable:
    """Return the owner of a caller's threads. A tenant's own calls do not wait behind its customers'."""
    return (caller.tenant_id, "customers") if caller.inference_only else caller.tenant_id


class Bodies:
    """The request bodies that one server holds in memory. Uploads go to disk, and are not among them."""

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()  # bytes, by tenant id or key id
        self._parsed_until: dict[str, float] = {}  # when each tenant's next body may be parsed

    def hold(self, caller: Caller, size: int) -> None:
        """Count bytes that have arrived, or refuse them with a 429 error."""
        limits = _limits(caller)
        for owner, limit in limits.items():
            if self._held[owner] + size > limit:
                message = (
                    f"Your requests in progress have {limit // MB} MB of bodies, which is the limit. Try again shortly."
                )
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
        self._held.update(dict.fromkeys(limits, size))

    def release(self, caller: Caller, size: int) -> None:
        self._held -= Counter(dict.fromkeys(_limits(caller), size))

    async def wait_to_parse(self, caller: Caller, size: int) -> None:
        """Wait until the tenant's earlier bodies have had their time. A body that comes alone does not wait."""
        now = time.monotonic()
        self._parsed_until = {tenant_id: at for tenant_id, at in self._parsed_until.items() if at > now}
        turn_at = self._parsed_until.get(caller.tenant_id, now)
        self._parsed_until[caller.tenant_id] = turn_at + size / PARSED_BYTES_PER_SECOND
        await asyncio.sleep(turn_at - now)


def _limits(caller: Caller) -> dict[str, int]:
    key_limit = {caller.key_id: MAX_BYTES_PER_INFERENCE_KEY} if caller.inference_only else {}
    return {caller.tenant_id: MAX_BYTES_PER_TENANT, **key_limit}
