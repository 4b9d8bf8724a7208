"""Attempts: launching a workload, hearing from it, and judging when it is over."""

import time
from dataclasses import dataclass
from typing import Any, Literal

from sqlmodel import Session, col, select

from tunery.core.compute import Observation, Workload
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


@dataclass(frozen=True)
class Ending:
    """`interrupted` is our doing and costs no retry. `stopped` is for an owner that wants no more of it."""

    reason: Literal["finished", "crashed", "interrupted", "stopped"]
    detail: str = ""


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
        return Ending("finished")
    if seen.state == "exited":
        return Ending("crashed", seen.detail)
    if seen.state == "absent" and attempt.launched_at:
        return Ending("interrupted", "the server was restarted")
    if now - max(attempt.heartbeat_at or attempt.created_at, up_since) > settings.heartbeat_timeout_seconds:
        return Ending("crashed", f"it sent no heartbeat for {settings.heartbeat_timeout_seconds:g} seconds")
    if now - max(attempt.progress_at or attempt.created_at, up_since) > settings.stall_timeout_seconds:
        return Ending("crashed", f"it made no progress for {settings.stall_timeout_seconds:g} seconds")
    return None


def supervise(platform: Platform, lease: Lease[Any], attempt: AttemptRow, hardware: HardwareProfile) -> Ending | None:
    """Launch the attempt if that is still to do, and say how it has ended, if it has."""
    seen = platform.compute.observe(attempt.id)
    ending = judge(attempt, seen, platform.settings, time.time(), platform.started_at)
    if ending or attempt.launched_at:
        return ending
    token = new_secret()
    if seen.state == "absent":
        with lease.write() as (session, _):
            session.get_one(AttemptRow, attempt.id).token_hash = digest(token)
    environment = {URL_VARIABLE: f"{platform.internal_url}/internal/attempts/{attempt.id}/", TOKEN_VARIABLE: token}
    host = platform.compute.start(Workload(attempt.id, ARGUMENTS[attempt.kind], environment, hardware))
    with lease.write() as (session, _):
        session.get_one(AttemptRow, attempt.id).sqlmodel_update({"launched_at": time.time(), "host": host})
    return None


def end(session: Session, attempt_id: str, ending: Ending) -> AttemptRow:
    """Close an attempt whose workload is stopped. From here on its token opens nothing."""
    attempt = session.get_one(AttemptRow, attempt_id)
    attempt.ended_at, attempt.end_reason, attempt.token_hash = time.time(), ending.reason, None
    return attempt


def live(session: Session, attempt_id: str, token_hash: str) -> AttemptRow:
    """The attempt that a workload speaks for. Every write checks this inside its own transaction."""
    attempt = session.get(AttemptRow, attempt_id, with_for_update=True)
    if attempt is None or attempt.token_hash != token_hash:
        raise ApiError(401, "This attempt has ended, or the token is not its own.", code="invalid_token")
    return attempt


def hear(attempt: AttemptRow, beat: Heartbeat, now: float) -> None:
    """Record a heartbeat. The time that we observe here is the only time that is ever billed.

    A replica's time counts only while it takes requests.
    """
    counts = attempt.kind != "engine" or attempt.serving
    if counts and attempt.heartbeat_at and 0 < (gap := now - attempt.heartbeat_at) <= LONGEST_COUNTED_GAP:
        attempt.observed_seconds += gap
    attempt.heartbeat_at = now
    if beat.progress != attempt.progress:
        attempt.progress, attempt.progress_at = beat.progress, now
    if beat.ports:
        attempt.engine_port, attempt.agent_port = beat.ports.engine, beat.ports.agent
        attempt.adapters = beat.adapters


def conclude(attempt: AttemptRow, result: Result) -> None:
    """A workload's first result stands."""
    if attempt.result is None:
        attempt.result = result.model_dump()
