"""Attempts: the database's record of each run of a workload.

A workload is a process or pod that runs for an owner: a job, a deployment, an evaluation or a pool (the inference
replicas that serve one model). Each run is one attempt with a token of its own, and a retry is a new attempt.
`core/workloads/` launches and watches them.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from sqlmodel import Session, col, select

from tunery.core import metrics
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import Lease, Row
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import HEARTBEAT_SECONDS, INTERNAL_ERROR, AttemptKind, Heartbeat

# A longer gap between heartbeats means that the server or the workload was down, so it is not counted.
LONGEST_COUNTED_GAP = 3 * HEARTBEAT_SECONDS


@dataclass(frozen=True)
class Ending:
    """Why an attempt is over.

    - `finished`: the workload sent its result
    - `crashed`: it exited, hung or never started
    - `interrupted`: Tunery or the cluster ended it, which does not use up a retry
    - `stopped`: its owner wants no more of it
    """

    reason: Literal["finished", "crashed", "interrupted", "stopped"]
    detail: str = ""  # completes "It stopped because ..."
    code: str | None = None  # set if another try would only end the same way
    repeated: bool = False  # whether the owner's last crash was at the same place in the code

    def failure_code(self, failures: int, max_retries: int) -> str | None:
        """Return the error code that the owner fails with, or None to retry. `failures` includes this attempt."""
        if self.repeated and failures > 1:  # so no work was saved between the two crashes
            return INTERNAL_ERROR
        return self.code or ("workload_failed" if failures > max_retries else None)


def latest(session: Session, owner_id: str, kind: AttemptKind | None = None) -> AttemptRow | None:
    query = select(AttemptRow).filter_by(owner_id=owner_id).order_by(col(AttemptRow.number).desc())
    if kind:
        query = query.filter_by(kind=kind)
    return session.exec(query.limit(1)).first()


def last_crash_place(session: Session, owner_id: str) -> str | None:
    """Return where in the code the owner's last crashed attempt failed, if it reported that."""
    query = select(AttemptRow).filter_by(owner_id=owner_id, end_reason="crashed")
    attempt = session.exec(query.order_by(col(AttemptRow.ended_at).desc()).limit(1)).first()
    crash = (attempt.result or {}).get("crash") if attempt else None
    return crash["place"] if crash else None


def current(session: Session, owner_id: str) -> AttemptRow | None:
    """Return the owner's latest attempt, unless it has ended."""
    attempt = latest(session, owner_id)
    return attempt if attempt and not attempt.ended_at else None


def unended(session: Session, owner_id: str) -> list[AttemptRow]:
    """Return the owner's attempts that have not ended, oldest first. Only a pool has more than one."""
    query = select(AttemptRow).filter_by(owner_id=owner_id, ended_at=None)
    return list(session.exec(query.order_by(col(AttemptRow.number))))


def begin(session: Session, kind: AttemptKind, owner_id: str, tenant_id: str | None) -> AttemptRow:
    """Add the owner's next attempt. Its workload is launched when it is first supervised."""
    previous = latest(session, owner_id)
    number = previous.number + 1 if previous else 1
    attempt = AttemptRow(id=new_id(f"{kind}-"), kind=kind, owner_id=owner_id, number=number, tenant_id=tenant_id)
    session.add(attempt)
    session.flush()
    return attempt


@contextmanager
def closing(lease: Lease[Row], attempt: AttemptRow, ending: Ending) -> Iterator[tuple[Session, Row, AttemptRow]]:
    """Close an attempt whose workload has been stopped, and revoke its token.

    Yields the transaction that does so, with the owner and the attempt as they are now.
    """
    with lease.write() as (session, owner):
        attempt = session.get_one(AttemptRow, attempt.id)
        metrics.ATTEMPTS_ENDED.labels(attempt.kind, ending.code or ending.reason).inc()
        attempt.ended_at = time.time()
        attempt.end_reason = ending.reason
        attempt.token_hash = None
        yield session, owner, attempt


def live(session: Session, attempt_id: str, token_hash: str | None, lock: bool = True) -> AttemptRow:
    """Return the attempt if the token is still valid for it, or raise 401.

    Every write by a workload checks this inside its own transaction, so an attempt that has ended can write nothing.
    """
    attempt = session.get(AttemptRow, attempt_id, with_for_update=lock or None)
    if attempt is None or not token_hash or attempt.token_hash != token_hash:
        raise ApiError(401, "This attempt has ended, or the token is not its own.", code="invalid_token")
    return attempt


def record_heartbeat(attempt: AttemptRow, beat: Heartbeat, now: float, billable: bool) -> None:
    """Record a heartbeat. The time between heartbeats, by the server's clock, is the only time that is ever billed."""
    gap = now - (attempt.heartbeat_at or now)
    if billable and 0 < gap <= LONGEST_COUNTED_GAP:
        attempt.observed_seconds += gap
    attempt.heartbeat_at = now
    if beat.progress != attempt.progress:
        attempt.progress = beat.progress
        attempt.progress_at = now
    # After an eviction Kubernetes starts another pod with the same token, whose ports must not be recorded.
    if beat.ports and not attempt.evicted_at:
        attempt.engine_port = beat.ports.engine
        attempt.agent_port = beat.ports.agent
        attempt.adapters = beat.adapters
