"""Leases on database rows, by which any number of servers share background work with no broker and no leader.

A reconciler is a thread that looks after one table. It claims a row whose `next_run_at` has come, takes one short step
on it, and releases it with the time of its next step. If the server dies, the lease expires and another takes over.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

from sqlalchemy import Executable, bindparam, case, or_, update
from sqlmodel import Session, col, select

from tunery.core import metrics
from tunery.core.database import Database
from tunery.core.ids import new_id
from tunery.core.tables import Leased

log = logging.getLogger(__name__)
Row = TypeVar("Row", bound=Leased)

LEASE_SECONDS = 15.0
POLL_SECONDS = 0.1
# An idle reconciler polls less often. Otherwise a server with nothing to do would use a tenth of a slow core.
IDLE_AFTER_SECONDS = 5.0
IDLE_POLL_SECONDS = 0.5
ERROR_DELAY_SECONDS = 2.0


class LeaseLostError(Exception):
    """The lease ran out and another reconciler has the row."""


@dataclass(frozen=True)
class Lease(Generic[Row]):
    """The sole right, for a while, to take a step on one row."""

    db: Database
    row: Row  # as it was when claimed

    @contextmanager
    def write(self) -> Iterator[tuple[Session, Row]]:
        """Open a transaction and yield it with the row as it is now. Raise `LeaseLostError` if the lease is lost."""
        with self.db.write() as session:
            row = session.get(type(self.row), self.row.id, with_for_update=True)
            if row is None or row.lease_token != self.row.lease_token:
                raise LeaseLostError
            yield session, row

    def extend(self, seconds: float) -> None:
        """Keep the lease for `seconds` from now, for a step that is known to be long. A pending `wake` is kept."""
        with self.write() as (_, row):
            woken = row.next_run_at != row.lease_expires_at
            row.lease_expires_at = time.time() + seconds
            row.next_run_at = row.next_run_at if woken else row.lease_expires_at


# Takes one short step on a leased row, and returns the seconds until the next step, or None to sleep until woken.
Step = Callable[[Lease[Row]], float | None]


def wake(row: Leased) -> None:
    """Have the reconciler step the row at once, or straight after the step that it is now taking on the row."""
    row.next_run_at = time.time()


@cache
def _any_due(table: type[Leased]) -> Executable:
    return select(table.id).where(col(table.next_run_at) <= bindparam("now")).limit(1)


def claim(db: Database, table: type[Row]) -> Lease[Row] | None:
    """Lease the row that has been due the longest, or return None if no row is both due and free."""
    now = time.time()
    # Nearly every poll finds nothing, and should then neither build a statement nor block the writes for billing.
    with db.engine.connect() as connection:
        if not connection.execute(_any_due(table), {"now": now}).first():
            return None
    free = or_(col(table.lease_expires_at).is_(None), col(table.lease_expires_at) <= now)
    due = select(table.id).where(col(table.next_run_at) <= now, free).order_by(col(table.next_run_at)).limit(1)
    # The row is due again when the lease expires, in case its holder dies. So while a row is leased, any other value
    # of `next_run_at` means that it has been woken.
    expiry = now + LEASE_SECONDS
    take = (
        update(table)
        .where(col(table.id) == due.with_for_update(key_share=True, skip_locked=True).scalar_subquery())
        .values(lease_token=new_id(""), lease_expires_at=expiry, next_run_at=expiry)
        .returning(table)
    )
    with db.write(exclusive=False) as session:
        row = session.scalars(take).first()
    return Lease(db, row) if row else None


def release(lease: Lease[Row], delay: float | None) -> None:
    """Give up the lease. The row is due after `delay` seconds (never, for None), unless it was woken meanwhile."""
    table = type(lease.row)
    woken = col(table.next_run_at) != col(table.lease_expires_at)
    next_run_at = case((woken, table.next_run_at), else_=None if delay is None else time.time() + delay)
    with lease.db.write(exclusive=False) as session:
        session.exec(
            update(table)
            .where(col(table.id) == lease.row.id, col(table.lease_token) == lease.row.lease_token)
            .values(lease_token=None, lease_expires_at=None, next_run_at=next_run_at)
        )


def step_once(db: Database, table: type[Row], step: Step[Row]) -> bool:
    """Step the row that has been due the longest. Return False if no row is due."""
    if not (lease := claim(db, table)):
        return False
    try:
        with metrics.STEP_SECONDS.labels(table.__tablename__).time():
            release(lease, step(lease))
    except LeaseLostError:
        log.warning("The lease on %s ran out in the middle of a step", lease.row.id)
    except Exception:
        metrics.STEP_FAILURES.labels(table.__tablename__).inc()
        log.exception("A step on %s failed and will be tried again", lease.row.id)
        release(lease, ERROR_DELAY_SECONDS)
    return True


def reconciler(
    db: Database, table: type[Row], step: Step[Row], poll: float = POLL_SECONDS
) -> AbstractContextManager[None]:
    """Step the table's rows on a thread for as long as the context is open."""
    stepped_at = time.monotonic()

    def work() -> float:
        nonlocal stepped_at
        if step_once(db, table, step):
            stepped_at = time.monotonic()
            return 0
        idle = time.monotonic() - stepped_at > IDLE_AFTER_SECONDS
        return max(poll, IDLE_POLL_SECONDS) if idle else poll

    return repeating(f"reconcile-{table.__tablename__}", work)


@contextmanager
def repeating(name: str, work: Callable[[], float]) -> Iterator[None]:
    """Call `work` on a thread for as long as the context is open. `work` returns the seconds until its next call."""
    stopping = threading.Event()

    def loop() -> None:
        while not stopping.is_set():
            try:
                stopping.wait(work())
            except Exception:
                log.exception("%s failed and will be tried again", name)
                stopping.wait(ERROR_DELAY_SECONDS)

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
