"""The change log, and a cache that keeps a lookup's result until the log says that it is out of date.

Triggers in the database write the log, so it misses no change, whichever program makes it. Each entry has a topic:

| Topic                | Written when                                                   |
|----------------------|----------------------------------------------------------------|
| a key's id           | the key changes                                                |
| a tenant's id        | the tenant changes                                             |
| `models/<tenant id>` | one of the tenant's aliases or adapters changes                |
| `catalog`            | a base model or the price book changes                         |

The triggers number entries in the order of their commits, with no gaps, and keep only the latest 10,000. SQLite drops a
table's triggers when a migration rebuilds the table, so such a migration must create them again.
"""

import random
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from sqlalchemy import BigInteger, func
from sqlmodel import Field, SQLModel, col, select

from tunery.core.cache import BriefCache
from tunery.core.database import Database

Value = TypeVar("Value")

CATALOG = "catalog"
# A change made through any server holds on all of them within this long.
POLL_SECONDS = 0.5
# A value is dropped after this long or up to twice as long, so that unused values go and the others do not go together.
KEEP_SECONDS = 300


class ChangeRow(SQLModel, table=True):
    __tablename__ = "changes"

    number: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})
    topic: str


def models_of(tenant_id: str) -> str:
    """Return the topic for a tenant's aliases and adapters."""
    return f"models/{tenant_id}"


@dataclass(frozen=True, slots=True)
class _Kept(Generic[Value]):
    value: Value
    topics: Sequence[str]
    expires_at: float


class WatchedCache(Generic[Value]):
    """An async cache of database lookups, which costs two queries a second however many values it holds."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._kept: dict[Hashable, _Kept[Value]] = {}
        self._lookups: BriefCache[Value] = BriefCache()
        self._polls: BriefCache[tuple[float, list[tuple[int, str]]]] = BriefCache()
        self._number: int | None = None  # of the last entry of the log that was read
        self._polled_at = -POLL_SECONDS
        self._cleared_at = 0.0
        self._swept_at = 0.0

    async def get(
        self,
        key: Hashable,
        load: Callable[[], Value],
        topics_of: Callable[[Value], Sequence[str]] = lambda _: (),
        owner: Hashable = None,
    ) -> Value:
        """Return the value for `key`. If it is not cached, `load` runs on a thread of `owner`'s, or of this cache's.

        `topics_of` gives the topics that a value depends on. A value with none is kept for under a second.
        """
        now = time.monotonic()
        due = max(self._cleared_at, now - POLL_SECONDS)
        while self._polled_at < due:
            await self._catch_up()
        kept = self._kept.get(key)
        if kept and now < kept.expires_at:
            return kept.value
        number = self._number
        value = await self._lookups.get((key, number), load, owner)
        topics = topics_of(value)
        if topics and number == self._number:  # otherwise the value may have changed while it was being read
            self._kept[key] = _Kept(value, topics, now + KEEP_SECONDS * (1 + random.random()))
        return value

    def clear(self) -> None:
        """Make the next `get` read the change log first, so that it sees every change committed so far."""
        self._cleared_at = time.monotonic()
        self._lookups.clear()

    async def _catch_up(self) -> None:
        """Read the log's new entries, and drop the values that depend on them. Concurrent callers share one query."""
        previous = self._polled_at
        polled_at, entries = await self._polls.get(previous, partial(self._poll, self._number))
        if self._polled_at != previous:  # another caller has already dealt with these entries
            return
        self._polled_at = polled_at
        if entries and entries[0][0] - 1 != self._number:  # the entries in between have been deleted
            self._kept = {}
        if entries or polled_at - self._swept_at > KEEP_SECONDS:
            changed = {topic for _, topic in entries}
            self._kept = {
                key: kept
                for key, kept in self._kept.items()
                if polled_at < kept.expires_at and changed.isdisjoint(kept.topics)
            }
            self._swept_at = polled_at
        if entries:
            self._number = entries[-1][0]

    def _poll(self, after: int | None) -> tuple[float, list[tuple[int, str]]]:
        """Return the time and the entries after a number. The first poll needs only the number of the last entry."""
        started_at = time.monotonic()
        with self._db.read() as session:
            if after is None:
                return started_at, [(session.exec(select(func.max(ChangeRow.number))).one() or 0, "")]
            unread = select(ChangeRow.number, ChangeRow.topic).where(ChangeRow.number > after)
            return started_at, list(session.exec(unread.order_by(col(ChangeRow.number))))
