"""Limits requests and tokens per minute, with token buckets that hold a minute's allowance and refill evenly."""

import math
import time
from collections.abc import Callable, Sequence

from tunery.accounts.callers import RateLimit
from tunery.core.errors import ApiError


class RateLimiter:
    """One gateway's buckets. A bucket's whole state is the time at which it will be full again."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_at: dict[RateLimit, float] = {}
        self._swept_at = clock()

    def admit(self, limits: Sequence[RateLimit]) -> None:
        """Count a request, or refuse it with a 429 error. A refused request uses up nothing."""
        now = self._clock()
        if now - self._swept_at > 60:  # forget the buckets that are full
            self._full_at = {limit: at for limit, at in self._full_at.items() if at > now}
            self._swept_at = now
        # Seconds until each bucket has room for one more request or token, less a margin for rounding.
        waits = {limit: self._full_at.get(limit, now) - now - 60 + 60 / limit.per_minute - 1e-6 for limit in limits}
        worst = max(waits, key=waits.__getitem__) if waits else None
        if worst and waits[worst] > 0:
            owner = "key" if worst.owner_id.startswith("key-") else "account"
            seconds = math.ceil(waits[worst])
            message = (
                f"This {owner} is limited to {worst.per_minute:,} {worst.unit} a minute. Try again in {seconds} s."
            )
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=seconds)
        self._count_requests(limits, 1)

    async def admit_everywhere(self, limits: Sequence[RateLimit]) -> None:
        """Admit a request with regard to what all gateways have admitted. Here, this gateway is the only one."""
        self.admit(limits)

    def spend(self, limits: Sequence[RateLimit], unit: str, amount: int) -> None:
        """Take `amount` requests or tokens out of the buckets for that unit.

        Tokens are known only after the answer, so a bucket can go into debt, which later requests wait out.
        """
        for limit in limits:
            if limit.unit == unit:
                self._take(limit, amount)

    def _count_requests(self, limits: Sequence[RateLimit], requests: int) -> None:
        for limit in limits:
            if limit.unit != "tokens":
                self._take(limit, requests)

    def _take(self, limit: RateLimit, amount: int) -> None:
        now = self._clock()
        self._full_at[limit] = max(now, self._full_at.get(limit, now)) + 60 * amount / limit.per_minute
