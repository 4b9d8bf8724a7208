"""Attempts: launching a workload, hearing from it, and judging when it is over."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from sqlmodel import Session, col, select

from tunery.core import metrics
from tunery.core.compute.types import Observation, Workload
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id, new_secret
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import HEARTBEAT_SECONDS, TOKEN_VARIABLE, URL_VARIABLE, AttemptKind, Heartbeat, Result
from tunery.schemas.models import HardwareProfile

ARGUMENTS = {
    "admit": ("-m", "tunery.runner", "admit"),
    "train": ("-m", "tunery.runner", "train"),
    "merge": ("-m", "tunery.runner", "merge"),
    "evaluate": ("-m", "tunery.runner", "evaluate"),
    "engine": ("-m", "tunery.engine.agent"),
}
# A longer gap between heartbeats means that the server or the workload was down, so it is not counted.
LONGEST_COUNTED_GAP = 3 * HEARTBEAT_SECONDS
# A registry that refuses for this long is not just busy.
IMAGE_PULL_SECONDS = 180
PREEMPTED = "the cluster took its machine back"


@dataclass(frozen=True)
class Ending:
    """`interrupted` is our doing and costs no retry. `stopped` is for an owner that wants no more of it.

    A crash with a `code` would only happen again.
    """

    reason: Literal["finished", "crashed", "interrupted", "stopped"]
    detail: str = ""
    code: str | None = None


def latest(session: Session, owner_id: str, kind: AttemptKind | None = None) -> AttemptRow | None:
    query = select(AttemptRow).where(AttemptRow.owner_id == owner_id).order_by(col(AttemptRow.number).desc())
    return session.exec((query.where(AttemptRow.kind == kind) if kind else query).limit(1)).first()


def current(session: Session, owner_id: str) -> AttemptRow | None:
    attempt = latest(session, owner_id)
    return attempt if attempt and not attempt.ended_at else None


def unended(session: Session, owner_id: str) -> list[AttemptRow]:
    query = select(AttemptRow).where(AttemptRow.owner_id == owner_id, col(AttemptRow.ended_at).is_(None))
    return list(session.exec(query.order_by(col(AttemptRow.number))))


def begin(session: Session, kind: AttemptKind, owner_id: str, tenant_id: str | None) -> AttemptRow:
    previous = latest(session, owner_id)
    number = previous.number + 1 if previous else 1
    attempt = AttemptRow(id=new_id(f"{kind}-"), kind=kind, owner_id=owner_id, number=number, tenant_id=tenant_id)
    session.add(attempt)
    session.flush()
    return attempt


def judge(attempt: AttemptRow, seen: Observation, settings: Settings, now: float, up_since: float) -> Ending | None:
    """How the attempt has ended, if it has. Silence while the server was down is not held against it."""
    if attempt.result is not None:
        return Ending("interrupted", PREEMPTED) if attempt.result.get("preempted") else Ending("finished")
    if seen.state == "exited" and (seen.code or not attempt.evicted_at):
        return Ending("crashed", seen.detail, seen.code)
    if seen.state == "absent" and attempt.launched_at:
        return Ending(
            "interrupted", "the server was restarted" if settings.compute == "local" else "its pod was removed"
        )
    silence = now - max(attempt.heartbeat_at or attempt.started_at, up_since)
    replaced = bool(attempt.host and seen.host and seen.host != attempt.host)
    # A pod's status lags behind its first heartbeats, so only a silent one is taken to be waiting again.
    requeued = (
        seen.state == "pending"
        and attempt.heartbeat_at
        and (seen.code == "queued" or silence > 2 * LONGEST_COUNTED_GAP)
    )
    if seen.state in ("preempted", "exited") or replaced or requeued:
        return Ending("interrupted", PREEMPTED)
    if seen.state == "pending":
        return None if attempt.heartbeat_at else _overdue(attempt, seen, settings, now)
    if silence > settings.heartbeat_timeout_seconds:
        reason: Literal["interrupted", "crashed"] = "interrupted" if seen.state == "stopping" else "crashed"
        return Ending(reason, f"it sent no heartbeat for {settings.heartbeat_timeout_seconds:g} seconds")
    if now - max(attempt.progress_at or attempt.started_at, up_since) > settings.stall_timeout_seconds:
        return Ending("crashed", f"it made no progress for {settings.stall_timeout_seconds:g} seconds")
    return None


def _overdue(attempt: AttemptRow, seen: Observation, settings: Settings, now: float) -> Ending | None:
    """Each reason has its own limit, so hours in a queue do not count against the container's start."""
    same_reason = attempt.waiting_since if seen.detail == attempt.waiting_for else None
    waited = now - ((same_reason or now) if attempt.launched_at else attempt.created_at)
    limits = {
        "queued": settings.queue_timeout_seconds,
        "image_pull": min(IMAGE_PULL_SECONDS, settings.pending_timeout_seconds),
    }
    if waited <= (limit := limits.get(seen.code or "", settings.pending_timeout_seconds)):
        return None
    return Ending("crashed", f"it waited {limit:g} seconds for {seen.detail}", seen.code)


def supervise(platform: Platform, lease: Lease[Any], attempt: AttemptRow, hardware: HardwareProfile) -> Ending | None:
    """Launch the attempt if that is still to do, and say how it has ended, if it has."""
    seen, now = platform.compute.observe(attempt.id), time.time()
    if seen.state not in ("running", "absent"):  # it may have given its result since the row was read
        with platform.db.read() as session:
            attempt.result = session.get_one(AttemptRow, attempt.id).result
    refused = seen.state == "absent" and not attempt.launched_at and platform.settings.compute != "local"
    judged = Observation("pending", "the cluster to accept it", "unschedulable") if refused else seen
    if ending := judge(attempt, judged, platform.settings, now, max(platform.started_at, platform.db.failed_at)):
        return ending
    changes = _changes(attempt, seen, now) if attempt.launched_at else _launch(platform, lease, attempt, hardware, seen)
    if changes:
        with lease.write() as (session, _):
            session.get_one(AttemptRow, attempt.id).sqlmodel_update(changes)
    return None


def _launch(
    platform: Platform, lease: Lease[Any], attempt: AttemptRow, hardware: HardwareProfile, seen: Observation
) -> dict[str, Any]:
    """A try that was cut short may have started it, and then its token must stand."""
    token = new_secret()
    if seen.state == "absent":
        with lease.write() as (session, _):
            session.get_one(AttemptRow, attempt.id).token_hash = digest(token)
    environment = {URL_VARIABLE: f"{platform.internal_url}/internal/attempts/{attempt.id}/", TOKEN_VARIABLE: token}
    host = platform.compute.start(
        Workload(attempt.id, ARGUMENTS[attempt.kind], environment, hardware, attempt.tenant_id)
    )
    return {"launched_at": time.time(), "pending_at": time.time(), "host": host}


def _changes(attempt: AttemptRow, seen: Observation, now: float) -> dict[str, Any]:
    pending = seen.state == "pending" and not attempt.heartbeat_at
    waiting_for = seen.detail if pending and seen.detail else None  # a wait with no reason is too short to mention
    wanted: dict[str, Any] = {"waiting_for": waiting_for, "host": attempt.host or seen.host}
    # A long wait's end is marked by its reason changing, so only a short one needs its time kept exactly.
    stale = now - (attempt.pending_at or 0) > (10 if waiting_for else 0)
    if waiting_for != attempt.waiting_for or (pending and stale):
        wanted |= {"pending_at": now}
    if waiting_for != attempt.waiting_for:
        wanted |= {"waiting_since": now}
    if seen.state == "stopping":
        wanted |= {"evicted_at": attempt.evicted_at or now, "draining_at": attempt.draining_at or now}
    return {name: value for name, value in wanted.items() if value != getattr(attempt, name)}


def end(session: Session, attempt_id: str, ending: Ending) -> AttemptRow:
    """Close an attempt whose workload is stopped. From here on its token opens nothing."""
    attempt = session.get_one(AttemptRow, attempt_id)
    metrics.ATTEMPTS_ENDED.labels(attempt.kind, ending.code or ending.reason).inc()
    attempt.ended_at, attempt.end_reason, attempt.token_hash = time.time(), ending.reason, None
    return attempt


def live(session: Session, attempt_id: str, token_hash: str, lock: bool = True) -> AttemptRow:
    """The attempt that a workload speaks for. Every write checks this inside its own transaction."""
    attempt = session.get(AttemptRow, attempt_id, with_for_update=lock or None)
    if attempt is None or attempt.token_hash != token_hash:
        raise ApiError(401, "This attempt has ended, or the token is not its own.", code="invalid_token")
    return attempt


def hear(attempt: AttemptRow, beat: Heartbeat, now: float) -> None:
    """Record a heartbeat. The time that we observe here is the only time that is ever billed.

    A replica's time counts only while it takes requests.
    """
    counts = attempt.serving if attempt.kind == "engine" else not beat.held_up
    if counts and attempt.heartbeat_at and 0 < (gap := now - attempt.heartbeat_at) <= LONGEST_COUNTED_GAP:
        attempt.observed_seconds += gap
    attempt.heartbeat_at = now
    if beat.progress != attempt.progress:
        attempt.progress, attempt.progress_at = beat.progress, now
    if beat.ports and not attempt.evicted_at:  # after that, its Deployment's next pod has the same token
        attempt.engine_port, attempt.agent_port = beat.ports.engine, beat.ports.agent
        attempt.adapters = beat.adapters


def conclude(attempt: AttemptRow, result: Result) -> None:
    """A workload's first result stands."""
    if attempt.result is None:
        attempt.result = result.model_dump()
