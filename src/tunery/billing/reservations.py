"""Keeps one gateway's concurrent requests within their monthly caps.

A request reserves the most that it could cost, until its charge is in the ledger. A new request is admitted only while
the amount spent plus the amount reserved is under the cap. So only the last request admitted can cross the cap.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from sqlmodel import col, select

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.billing.months import this_month
from tunery.billing.tables import SpendRow
from tunery.core.cache import BriefCache
from tunery.core.database import Database
from tunery.core.errors import ApiError

WAIT_SECONDS = 30
POLL_SECONDS = 0.05
# The spending of all owners that made a request within this long is read in one query.
RECENT_SECONDS = 60
_Owner = tuple[str, str]  # a tenant id, and a key id that is empty for a cap on the whole tenant


@dataclass(frozen=True)
class _Snapshot:
    """The spending that was read from the database, and what this gateway had settled just before that read."""

    spent: dict[_Owner, float]
    settled_before: dict[_Owner, int]


class Reservations:
    """The amounts that requests in progress have reserved, in whole micro-dollars, rounded up."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._snapshots: BriefCache[_Snapshot] = BriefCache()
        self._seen_at: dict[_Owner, float] = {}
        self._reserved: Counter[_Owner] = Counter()
        # All that this gateway has charged. Its growth since a snapshot is spending that the snapshot may have missed.
        self._settled: Counter[_Owner] = Counter()

    async def check(self, caller: Caller) -> _Snapshot:
        """Raise a 402 error if the caller is suspended or has reached a cap. Otherwise return its spending.

        The spending is cached, and may be a second old.
        """
        allowance = caller.allowance
        snapshot = _Snapshot({}, {})
        if allowance.caps:
            snapshot = await self._snapshot_of(_owners(caller))
        spent = {cap.key_id: snapshot.spent[caller.tenant_id, cap.key_id] for cap in allowance.caps}
        if error := caps.allowance_error(allowance, spent):
            # An inference key belongs to a tenant's customer, who must not learn what the tenant pays.
            without_amounts = ApiError(
                402, "This key has reached a spending limit. Ask whoever gave it to you.", code=error.code
            )
            raise without_amounts if caller.inference_only else error
        return snapshot

    async def reserve(self, caller: Caller, micros: int) -> None:
        """Reserve `micros` against each of the caller's caps.

        Near a cap this waits for earlier requests to settle, since they may cost far less than they reserved.
        """
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._has_room(caller, await self.check(caller)):
            if time.monotonic() > deadline:
                message = "Requests in progress could use up what is left of the monthly cap. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
            await asyncio.sleep(POLL_SECONDS)
        self._reserved.update(dict.fromkeys(_owners(caller), micros))

    def settle(self, caller: Caller, reserved: int, charged: int) -> None:
        """Release a reservation and count the actual charge. Call this only once the charge is committed."""
        self._reserved.subtract(dict.fromkeys(_owners(caller), reserved))
        self._settled.update(dict.fromkeys(_owners(caller), charged))

    def _has_room(self, caller: Caller, snapshot: _Snapshot) -> bool:
        for cap in caller.allowance.caps:
            owner = caller.tenant_id, cap.key_id
            not_in_snapshot = self._settled[owner] - snapshot.settled_before[owner] + self._reserved[owner]
            if round(snapshot.spent[owner]) + not_in_snapshot >= cap.micros:
                return False
        return True

    async def _snapshot_of(self, owners: set[_Owner]) -> _Snapshot:
        """Return a snapshot that covers these owners: that of all recent owners, or their own if they are new."""
        self._seen_at.update(dict.fromkeys(owners, time.monotonic()))
        recent = await self._snapshots.get("recent", self._read_recent)
        if owners <= recent.spent.keys():
            return recent
        return await self._snapshots.get(frozenset(owners), lambda: self._read(owners))

    def _read_recent(self) -> _Snapshot:
        since = time.monotonic() - RECENT_SECONDS
        seen_at = self._seen_at.copy()  # the event loop adds to the original meanwhile
        for owner, at in seen_at.items():
            if at < since:
                self._seen_at.pop(owner, None)
        return self._read(seen_at)

    def _read(self, owners: Collection[_Owner]) -> _Snapshot:
        settled_before = {owner: self._settled[owner] for owner in owners}
        spent = dict.fromkeys(owners, 0.0)
        query = select(SpendRow.tenant_id, SpendRow.owner_id, SpendRow.micros).where(
            col(SpendRow.tenant_id).in_({tenant_id for tenant_id, _ in owners}), SpendRow.month == this_month()
        )
        if len(owners) <= 2:  # one caller's owners, which are not worth reading all of the tenant's keys for
            query = query.where(col(SpendRow.owner_id).in_([key_id for _, key_id in owners]))
        with self._db.read() as session:
            for tenant_id, key_id, micros in session.exec(query):
                if (tenant_id, key_id) in spent:
                    spent[tenant_id, key_id] = micros
        return _Snapshot(spent, settled_before)


def _owners(caller: Caller) -> set[_Owner]:
    return {(caller.tenant_id, cap.key_id) for cap in caller.allowance.caps}
