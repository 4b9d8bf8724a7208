"""Writes the gateway's charges to the ledger, and keeps them for as long as the database takes no writes."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from sqlalchemy.exc import DataError, IntegrityError

from tunery.billing import ledger, unwritten
from tunery.billing.ledger import Charge
from tunery.core import metrics
from tunery.core.database import UNREACHABLE, Database, storage_fault

RETRY_SECONDS = 0.2
# The longest that an answer's last byte waits for its charges. They are then logged, in case the server is killed.
HOLD_SECONDS = 5.0
CLOSE_SECONDS = 2.0
_STALLED = "the database does not answer"


@dataclass(slots=True)
class _Entry:
    """One request's charges, and the future that its answer waits for."""

    charges: list[Charge]
    future: asyncio.Future[None]
    queued_at: float


class LedgerWriter:
    """Writes charges by group commit, so that many requests share one disk sync.

    As soon as one commit ends, all the charges that arrived meanwhile go into the next. A commit that fails is tried
    until it succeeds, and `require_writable` refuses new work meanwhile, which limits how much can be owed.
    """

    def __init__(self, db: Database) -> None:
        self._db = db
        self._thread = ThreadPoolExecutor(1, "ledger")  # no other work can make a charge wait
        self._owed: list[_Entry] = []  # oldest first, including those of the commit in progress
        self._logged = 0  # how many of the oldest have been logged
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._fault: str | None = None
        self._closed = False

    def require_writable(self) -> None:
        ledger.require_writable(self._db)

    def record(self, charges: Sequence[Charge]) -> asyncio.Future[None]:
        """Queue the charges, and return a future that is done once they are committed, or else named in the log.

        They are written even if nobody awaits the future.
        """
        loop = asyncio.get_running_loop()
        entry = _Entry([charge for charge in charges if charge.quantity], loop.create_future(), time.monotonic())
        self._owed.append(entry)
        if self._closed:
            self._give_up()
            return entry.future
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        if self._timer is None:
            self._timer = loop.call_later(HOLD_SECONDS, self._release_overdue)
        return entry.future

    async def close(self) -> None:
        """Wait a moment for the charges that are owed to be written, and name the rest in the log."""
        await asyncio.sleep(0)  # requests that the shutdown has cancelled record their charges
        if self._task and not self._task.done():
            if self._db.reserve:
                self._db.reserve.release()
            await asyncio.wait([self._task], timeout=CLOSE_SECONDS)
            self._task.cancel()
        if self._timer:
            self._timer.cancel()
        self._closed = True
        self._give_up()
        self._thread.shutdown(wait=False)

    async def _drain(self) -> None:
        while self._owed:
            count = len(self._owed)
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._commit, _charges(self._owed))
            except Exception as error:
                self._report(storage_fault(error) or UNREACHABLE)
                await asyncio.sleep(RETRY_SECONDS)
            else:
                _release(self._owed[:count])
                del self._owed[:count]
                self._logged = max(0, self._logged - count)
                if self._fault:
                    self._report(None)

    def _commit(self, charges: Sequence[Charge]) -> None:
        """Write the charges. Give up on any that the ledger can never hold, which would keep out all the later ones."""
        try:
            with metrics.LEDGER_SECONDS.time(), self._db.write(exclusive=False) as session:
                ledger.append(session, ledger.outside_archive(session, charges))
        except (IntegrityError, DataError, OverflowError) as error:
            if len(charges) == 1:
                metrics.LOST_CHARGES.inc()
                unwritten.log_charges(charges, f"were refused by the database ({type(error).__name__})")
            else:
                for charge in charges:
                    self._commit([charge])
        else:
            for meter in {charge.meter for charge in charges}:
                metrics.TOKENS.labels(meter).inc(sum(each.quantity for each in charges if each.meter == meter))

    def _release_overdue(self) -> None:
        """Log the charges that have waited too long, and let their answers end. The charges stay owed."""
        now = time.monotonic()
        overdue = [entry for entry in self._owed[self._logged :] if now - entry.queued_at >= HOLD_SECONDS]
        if overdue:
            self._report(self._fault or _STALLED)
            unwritten.log_charges(_charges(overdue), f"are owed because {self._fault}, and will be tried until written")
            _release(overdue)
            self._logged += len(overdue)
        self._timer = None
        if waiting := self._owed[self._logged :]:
            delay = waiting[0].queued_at + HOLD_SECONDS - now
            self._timer = asyncio.get_running_loop().call_later(delay, self._release_overdue)

    def _report(self, fault: str | None) -> None:
        self._fault = fault
        self._db.report_fault("ledger", fault)
        metrics.OWED_CHARGES.set(len(_charges(self._owed)) if fault else 0)

    def _give_up(self) -> None:
        if charges := _charges(self._owed):
            metrics.LOST_CHARGES.inc(len(charges))
            unwritten.log_charges(charges, "could not be written before the server stopped")
        _release(self._owed)
        self._owed.clear()


def _charges(entries: Sequence[_Entry]) -> list[Charge]:
    return [charge for entry in entries for charge in entry.charges]


def _release(entries: Sequence[_Entry]) -> None:
    for entry in entries:
        if not entry.future.done():
            entry.future.set_result(None)
