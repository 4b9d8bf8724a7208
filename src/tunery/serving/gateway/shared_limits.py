"""Holds rate limits over all the gateways of an installation, through buckets in PostgreSQL.

Each gateway decides from its own copy of a bucket, and once a second settles with the database: one statement adds what
it has spent to all the shared buckets, and reads them back. In between, it may spend a small share of a limit unasked.
A request beyond that share waits for the database's answer. What gateways overspend is debt, which is waited out.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import text
from sqlalchemy.exc import SQLAlchemyError

from tunery.accounts.callers import RateLimit
from tunery.core.database import Database
from tunery.core.errors import ApiError
from tunery.core.threads import run_for
from tunery.serving.gateway import tables  # noqa: F401 - it declares the table that the SQL below uses
from tunery.serving.gateway.rate_limits import RateLimiter

log = logging.getLogger(__name__)

SETTLE_SECONDS = 1.0
# The share of a limit that a gateway may spend unasked. Ten gateways can therefore pass a limit by a fifth at most.
UNASKED_SHARE = 0.02
# What a request is assumed to need of that share, since its tokens are known only after the answer.
ASSUMED_TOKENS = 1000
# A request waits no longer than this for the database. After that, the gateway's own buckets decide.
WAIT_SECONDS = 1.0

# Rows are locked in the order of their names, so that two gateways never deadlock.
_SETTLE = text("""
    INSERT INTO rate_buckets (name, full_at)
    SELECT name, date_part('epoch', now()) + seconds
    FROM unnest(CAST(:names AS text[]), CAST(:seconds AS float8[])) AS spent (name, seconds) ORDER BY name
    ON CONFLICT (name) DO UPDATE
    SET full_at = excluded.full_at + greatest(0, rate_buckets.full_at - date_part('epoch', now()))
    RETURNING name, full_at - date_part('epoch', clock_timestamp())
""")
_FORGET_FULL = text("""
    DELETE FROM rate_buckets WHERE name IN (
        SELECT name FROM rate_buckets WHERE full_at < date_part('epoch', now()) - 60 FOR UPDATE SKIP LOCKED
    )
""")


def open_limiter(db: Database) -> RateLimiter:
    """Return the limiter that suits the database. Only one server can use a SQLite database."""
    return RateLimiter() if db.is_sqlite else SharedRateLimiter(db)


class SharedRateLimiter(RateLimiter):
    """One gateway's copies of the shared buckets."""

    def __init__(self, db: Database, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(clock)
        self._db = db
        # What the database has not been told yet. A limit with nothing spent is listed to have its bucket read.
        self._unsent: Counter[RateLimit] = Counter()
        self._sending: Counter[RateLimit] = Counter()
        self._forgot_at = clock()
        self._task: asyncio.Task[None] | None = None
        self._hurry = asyncio.Event()
        self._settled = asyncio.Event()  # set once the database has been told all that is in `_unsent`

    async def admit_everywhere(self, limits: Sequence[RateLimit]) -> None:
        for limit in limits:  # even a refused request keeps this gateway's copy fresh
            self._take(limit, 0)
        self.admit(limits)
        if not any(map(self._must_ask, limits)):
            return
        self._hurry.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await self._settled.wait()
        # The request is judged again, now that the buckets hold what the other gateways have spent.
        self._count_requests(limits, -1)
        try:
            self.admit(limits)
        except ApiError:
            self._hurry.set()  # the other gateways should not go on counting a refused request
            raise

    def spend(self, limits: Sequence[RateLimit], unit: str, amount: int) -> None:
        super().spend(limits, unit, amount)
        if any(limit.unit == unit and self._must_ask(limit) for limit in limits):
            self._hurry.set()

    def _must_ask(self, limit: RateLimit) -> bool:
        """Return whether this gateway has used up the share of the limit that it may spend unasked."""
        expected = ASSUMED_TOKENS if limit.unit == "tokens" else 0
        return self._unsent[limit] + self._sending[limit] + expected > UNASKED_SHARE * limit.per_minute

    def _take(self, limit: RateLimit, amount: int) -> None:
        super()._take(limit, amount)
        self._unsent[limit] += amount
        if self._task is None or self._task.done():
            self._hurry = asyncio.Event()
            self._settled = asyncio.Event()
            self._task = asyncio.create_task(self._keep_settling())

    async def _keep_settling(self) -> None:
        while self._unsent:
            with suppress(TimeoutError):
                async with asyncio.timeout(SETTLE_SECONDS):
                    await self._hurry.wait()
            self._hurry.clear()
            settled = self._settled
            self._settled = asyncio.Event()
            self._sending = self._unsent
            self._unsent = Counter()
            try:
                seconds_to_full = await run_for(self, partial(self._settle, self._sending))
            except SQLAlchemyError as error:
                log.warning("Rate limits could not be shared with the other servers (%s)", type(error).__name__)
            else:
                now = self._clock()
                for limit, seconds in seconds_to_full.items():
                    self._full_at[limit] = now + seconds + 60 * self._unsent[limit] / limit.per_minute
            finally:
                self._sending = Counter()
                settled.set()

    def _settle(self, spent: Mapping[RateLimit, int]) -> dict[RateLimit, float]:
        """Take what was spent out of the shared buckets, and return the seconds until each is full again."""
        limits = {f"{limit.owner_id}/{limit.unit}/{limit.per_minute}": limit for limit in spent}
        seconds = [60 * spent[limit] / limit.per_minute for limit in limits.values()]
        with self._db.write(exclusive=False) as session:
            connection = session.connection()
            connection.exec_driver_sql("SET LOCAL synchronous_commit = off")  # a crash may refill the buckets
            rows = connection.execute(_SETTLE, {"names": list(limits), "seconds": seconds}).all()
            if self._clock() - self._forgot_at > 60:
                self._forgot_at = self._clock()
                connection.execute(_FORGET_FULL)
        return {limits[name]: seconds_to_full for name, seconds_to_full in rows}
