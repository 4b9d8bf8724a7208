"""Request and token rate limits, as buckets that hold a minute's allowance and refill evenly."""

import math
import time
from collections.abc import Callable, Sequence

from tunery.accounts.callers import RateLimit
from tunery.core.errors import ApiError


class RateLimiter:
    """It keeps, for each bucket, the time at which it will be full again."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._full_at: dict[RateLimit, float] = {}
        self._swept_at = clock()

    def admit(self, limits: Sequence[RateLimit]) -> None:
        """Count a request, or refuse it. A refused request uses up nothing."""
        now = self._clock()
        if now - self._swept_at > 60:
            self._full_at, self._swept_at = {limit: at for limit, at in self._full_at.items() if at > now}, now
        # Seconds until there is room for one more, less a margin for rounding.
        waits = {limit: self._full_at.get(limit, now) - now - 60 + 60 / limit.per_minute - 1e-6 for limit in limits}
        if waits and waits[worst := max(waits, key=waits.__getitem__)] > 0:
            whose, seconds = "key" if worst.owner_id.startswith("key-") else "account", math.ceil(waits[worst])
            message = (
                f"This {whose} is limited to {worst.per_minute:,} {worst.unit} a minute. Try again in {seconds} s."
            )
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=seconds)
        self.spend(limits, "requests", 1)

    def spend(self, limits: Sequence[RateLimit], unit: str, amount: int) -> None:
        """Tokens are known only after the answer, so a bucket can go into debt, which later requests wait out."""
        now = self._clock()
        for limit in limits:
            if limit.unit == unit:
                self._full_at[limit] = max(now, self._full_at.get(limit, now)) + 60 * amount / limit.per_minute
