"""The reconciler of training clients' models. It tells a model's job when to pause and when to end.

It also fails the operations that can no longer run, and deletes the checkpoints whose time is up.
"""

import time
from dataclasses import dataclass
from typing import Literal

from sqlmodel import Session, col, select

from tunery.core.leases import Lease, wake
from tunery.core.platform import Platform
from tunery.tinker_api.checkpoints import retention
from tunery.tinker_api.tables import SamplerRow, SessionRow
from tunery.tinker_api.training.log import Log, log_of
from tunery.tinker_api.training.tables import ModelRow
from tunery.trainer_jobs.jobs import budgets, events, queue
from tunery.trainer_jobs.jobs.tables import EventRow, JobRow

# How long a model with nothing to do keeps its slot: at most, if another job waits for it, and if that job is another
# of its tenant's models, which will give the slot back as readily.
IDLE_SECONDS = 300.0
IDLE_FOR_JOB_SECONDS = 30.0
IDLE_FOR_MODEL_SECONDS = 1.0
GAP_SECONDS = 15.0  # how long later requests wait for one that has not arrived
# A client that is killed never closes its session. This outlasts a lost connection, or a stop in a debugger.
ABANDONED_SECONDS = 1800.0
WATCH_SECONDS = 1.0
ASLEEP_SECONDS = 15.0

Action = Literal["clear", "fail", "skip", "close", "pause"]
Rival = Literal["model", "job"]


@dataclass(frozen=True)
class Standing:
    """What decides a model's next action."""

    status: str  # its job's, or "ending" once that has been told to end
    paused_for: str | None
    pending: int
    has_gap: bool  # whether the pending operations wait for one that has not arrived
    idle_seconds: float  # since an operation last came or ended
    is_abandoned: bool  # whether it was unloaded, or its session is over
    waiting: Rival | None  # what it should give its slot to


def next_action(standing: Standing) -> Action | None:
    if standing.status in ("succeeded", "failed", "cancelled"):
        return "clear"
    if standing.status == "ending":
        return None
    is_stopped = standing.status == "paused" and standing.paused_for is not None
    if standing.is_abandoned and (is_stopped or not standing.pending):
        return "close"
    if standing.pending:
        if is_stopped and standing.paused_for != "request":
            return "fail"
        return "skip" if standing.has_gap and standing.idle_seconds >= GAP_SECONDS else None
    patience = {"model": IDLE_FOR_MODEL_SECONDS, "job": IDLE_FOR_JOB_SECONDS, None: IDLE_SECONDS}[standing.waiting]
    return "pause" if not standing.paused_for and standing.idle_seconds >= patience else None


def step(platform: Platform, lease: Lease[ModelRow]) -> float | None:
    """Take a model's next action. Return the seconds until the next call, or None if nothing is left to do."""
    with platform.db.read() as session:
        log = log_of(session, session.get_one(ModelRow, lease.row.id))
        standing = _standing(platform, log)
        session_is_over = _session_is_over(platform, session, log.model)
    if action := next_action(standing):
        with lease.write() as (session, model):
            log = log_of(session, model)
            if next_action(_standing(platform, log)) == action:
                _act(log, action)
    expiry = retention.expire(platform, lease, session_is_over)
    if action == "clear":
        return expiry
    is_asleep = standing.status == "paused" and standing.paused_for and not (standing.pending or action)
    return ASLEEP_SECONDS if is_asleep else WATCH_SECONDS


def _standing(platform: Platform, log: Log) -> Standing:
    job = log.job
    model = log.model
    pending, _ = log.pending_totals()
    return Standing(
        status="ending" if job.cancel_requested_at and not job.finished_at else job.status,
        paused_for=job.paused_for,
        pending=pending,
        has_gap=bool(pending) and not log.get(model.next_number),
        idle_seconds=time.time() - model.active_at,
        is_abandoned=bool(model.unloaded_at) or _session_is_over(platform, log.session, model),
        waiting=None if pending or job.paused_for else _who_waits(log.session, model),
    )


def _session_is_over(platform: Platform, session: Session, model: ModelRow) -> bool:
    """Return whether the model's client has gone. Its silence while the server was down does not count."""
    row = session.get(SessionRow, model.session_id)
    if not row or row.finished_at:
        return True
    return time.time() - max(row.heartbeat_at, model.requested_at, platform.started_at) > ABANDONED_SECONDS


def _who_waits(session: Session, model: ModelRow) -> Rival | None:
    """Return what waits for a slot that this model holds or, if it is itself the one that waits, would take.

    A loop that is sampling is not idle, so it does not give way to its tenant's ordinary jobs, which may take hours.
    """
    could_use_slot = queue.could_use_slot_of(model.tenant_id)
    query = select(JobRow.tenant_id, JobRow.tinker_model_id).where(JobRow.status == "queued", could_use_slot)
    waiting = session.exec(query.where(col(JobRow.waiting_for).is_not(None)).distinct()).all()
    own = [model_id for tenant_id, model_id in waiting if tenant_id == model.tenant_id]
    if any(own):
        return "model"
    return "job" if len(waiting) > len(own) or (own and not _is_sampling(session, model)) else None


def _is_sampling(session: Session, model: ModelRow) -> bool:
    of_session = select(SamplerRow.id).where(SamplerRow.session_id == model.session_id)
    recent = of_session.where(col(SamplerRow.sampled_at) > time.time() - IDLE_SECONDS)
    return session.exec(recent.limit(1)).first() is not None


def _act(log: Log, action: Action) -> None:
    job = log.job
    match action:
        case "clear":
            reason = job.error["message"] if job.error else f"It is {job.status}."
            log.fail_pending(f"The training client's job, {job.id}, has ended. {reason}")
            log.clear()
        case "fail":
            log.fail_pending(f"The request was not run. {_why_paused(log)}")
        case "skip":
            message = f"Request {log.model.next_number} never arrived, so the later ones go on without it."
            events.say(log.session, job, message, "warn")
            log.skip_gap()
        case "close":
            job.closed_at = job.cancel_requested_at = time.time()
            job.fine_tuned_model = retention.last_named_model(log.session, log.model)
            wake(job)
        case "pause":
            job.paused_for = "idle"
            wake(job)


def _why_paused(log: Log) -> str:
    """Return the limit that the job has reached, or else the warning with which it paused."""
    if refusal := budgets.refusal(log.session, log.job):
        return refusal.message
    warnings = select(EventRow.message).where(EventRow.job_id == log.job.id, EventRow.level == "warn")
    return log.session.exec(warnings.order_by(col(EventRow.number).desc()).limit(1)).first() or "Send it again."
