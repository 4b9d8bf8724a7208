"""Holds one gateway's requests to their caps, however many come at once.

A request reserves the most that it could cost, until its charge is in the ledger. Another is let in only while what
is spent and reserved is under the cap, so the last one in is the only one that can cross it.
"""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.core.cache import BriefCache
from tunery.core.database import Database
from tunery.core.errors import ApiError

WAIT_SECONDS = 30
POLL_SECONDS = 0.05
_Owner = tuple[str, str]  # a tenant and, for a key's cap, the key


@dataclass(frozen=True)
class _Reading:
    spent: dict[str, float]
    settled_before: dict[_Owner, int]


class Reservations:
    """Amounts are whole micro-dollars, rounded up."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._readings: BriefCache[_Reading] = BriefCache()
        self._reserved: Counter[_Owner] = Counter()
        self._settled: Counter[_Owner] = Counter()  # it only grows, and shows what a reading may have missed

    async def check(self, caller: Caller) -> _Reading:
        allowance, reading = caller.allowance, _Reading({}, {})
        if allowance.caps:
            reading = await self._readings.get(frozenset(_owners(caller)), lambda: self._read(caller))
        if error := caps.refusal_of(allowance, reading.spent):
            # What a tenant pays is not its customers' business.
            discreet = ApiError(
                402, "This key has reached a spending limit. Ask whoever gave it to you.", code=error.code
            )
            raise discreet if caller.inference_only else error
        return reading

    async def reserve(self, caller: Caller, micros: int) -> None:
        """Near a cap it waits for the requests before it, since those may cost far less than they reserved."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not self._has_room(caller, await self.check(caller)):
            if time.monotonic() > deadline:
                message = "Requests in progress could use up what is left of the monthly cap. Try again shortly."
                raise ApiError(429, message, code="rate_limit_exceeded", retry_after=1)
            await asyncio.sleep(POLL_SECONDS)
        self._reserved.update(dict.fromkeys(_owners(caller), micros))

    def settle(self, caller: Caller, reserved: int, charged: int) -> None:
        """Call it once the charge is durable."""
        self._reserved.subtract(dict.fromkeys(_owners(caller), reserved))
        self._settled.update(dict.fromkeys(_owners(caller), charged))

    def _has_room(self, caller: Caller, reading: _Reading) -> bool:
        for cap in caller.allowance.caps:
            owner = caller.tenant_id, cap.key_id
            unseen = self._settled[owner] - reading.settled_before[owner] + self._reserved[owner]
            if round(reading.spent[cap.key_id]) + unseen >= cap.micros:
                return False
        return True

    def _read(self, caller: Caller) -> _Reading:
        before = {owner: self._settled[owner] for owner in _owners(caller)}
        with self._db.read() as session:
            return _Reading(caps.spent_this_month(session, caller.tenant_id, caller.allowance), before)


def _owners(caller: Caller) -> set[_Owner]:
    return {(caller.tenant_id, cap.key_id) for cap in caller.allowance.caps}
