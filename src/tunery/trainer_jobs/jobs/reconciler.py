"""The job reconciler: one short step at a time, it takes a job from admission to its end."""

import time
from dataclasses import replace

from sqlmodel import Session

from tunery.accounts.webhooks import service as webhooks
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import AttemptKind, EventReport
from tunery.schemas.jobs import FINISHED, Level
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.schemas.webhooks import EventType
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.estimates import service as estimates
from tunery.trainer_jobs.jobs import budgets, events, queue
from tunery.trainer_jobs.jobs.metering import bill_training, refund_judges
from tunery.trainer_jobs.jobs.references import hold
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.jobs.transitions import CANCELLED, RESUMED, Transition, after_attempt, failure, paused
from tunery.trainer_jobs.review import rollouts
from tunery.trainer_jobs.trainers import steps

WATCH_SECONDS = 1.0
QUEUE_SECONDS = 5.0  # a freed slot wakes the next job, so this only refreshes reasons and deadlines
BEHIND_SECONDS = 60.0  # the same for a tenant's later jobs, or looking at a long queue leaves no time to move it
WEBHOOKS: dict[str, EventType] = {
    "succeeded": "fine_tuning.job.succeeded",
    "failed": "fine_tuning.job.failed",
    "cancelled": "fine_tuning.job.cancelled",
    "paused": "fine_tuning.job.paused",
}


def step(platform: Platform, lease: Lease[JobRow]) -> float | None:
    job = lease.row
    if job.finished_at:
        delays = [expire(platform, lease) for expire in (rollouts.expire, checkpoints.expire)]
        delay = min((each for each in delays if each is not None), default=None)
    else:
        with platform.db.read() as session:
            attempt = attempts.current(session, job.id)
            idle = job.method == "external" and not job.paused_for and steps.is_idle(session, job)
        if idle:
            with lease.write() as (session, row):
                row.paused_for = row.paused_for or ("idle" if steps.is_idle(session, row) else None)
        delay = _watch(platform, lease, attempt) if attempt else _wait_for_turn(platform, lease)
    if job.sweep_requested_at:
        checkpoints.sweep(platform, lease)
    return delay


def _wait_for_turn(platform: Platform, lease: Lease[JobRow]) -> float | None:
    limit = platform.settings.queue_timeout_seconds
    with lease.write() as (session, job):
        if (kind := _kind(job)) == "train" and job.status != "paused":
            budgets.pause_if_spent(session, job)
        if job.cancel_requested_at:
            _apply(session, job, CANCELLED)
        elif job.status == "paused":
            if job.paused_for:
                return None
            _apply(session, job, RESUMED)
        elif job.paused_for and kind == "train":
            _apply(session, job, paused(job, job.step))
        elif not (reason := queue.take_slot(session, platform.settings, job, kind)):
            attempts.begin(session, kind, job.id, job.tenant_id)
            if kind == "train":
                job.status = "running"
                job.finishes_at = time.time() + job.estimate["remaining_seconds"] if job.estimate else None
                events.say(session, job, "Training started.")
        elif time.time() - (job.waiting_since or 0) > limit:
            message = f"The job waited {limit:g} seconds for {reason}. Submit it again, or ask the operator for room."
            _apply(session, job, failure("queue_timeout", message))
        else:
            if reason != job.waiting_for:
                _note_waiting(session, job, reason, job.waiting_since)
            return min(QUEUE_SECONDS if queue.is_head(session, job, kind) else BEHIND_SECONDS, limit)
    return 0


def _watch(platform: Platform, lease: Lease[JobRow], attempt: AttemptRow) -> float:
    job, settings = lease.row, platform.settings
    ending: Ending | None
    if job.cancel_requested_at:
        ending = Ending("stopped")
    elif job.paused_for and attempt.waiting_for and attempt.kind == "train":
        ending = Ending("interrupted", "a pause was asked for before it had a machine")
    elif time.time() - attempt.started_at > settings.attempt_timeout_seconds:
        limit = settings.attempt_timeout_seconds
        ending = (
            Ending("interrupted", f"its runner had run for {limit:g} seconds")
            if job.method == "external"
            else Ending(
                "stopped", f"The job ran for {limit:g} seconds, the limit. Start a new one from its checkpoint."
            )
        )
    else:
        with platform.db.read() as session:
            hardware = catalog.get(session, job.base_model_id).hardware
            spent = attempt.kind == "train" and not job.paused_for and budgets.refusal(session, job, attempt)
        if spent:
            with lease.write() as (session, row):
                budgets.pause_if_spent(session, row, session.get_one(AttemptRow, attempt.id))
        hardware = hardware if attempt.kind == "train" else HARDWARE_PROFILES["cpu"]
        if not (ending := attempts.supervise(platform, lease, attempt, hardware)):
            if attempt.waiting_for != job.waiting_for:
                with lease.write() as (session, job):
                    _note_waiting(session, job, attempt.waiting_for, attempt.id)
            return WATCH_SECONDS
    # Stopped before the slot is freed, so that the limits hold for processes and not just for rows.
    platform.compute.stop(attempt.id)
    with lease.write() as (session, job):
        attempt = attempts.end(session, attempt.id, ending)
        checkpoint_step = checkpoints.committed_step(session, job)
        transition = after_attempt(job, attempt, ending, checkpoint_step, settings.max_retries)
        if transition.billed:
            bill_training(session, job, attempt)
        elif transition.status != "succeeded":
            refund_judges(session, job, attempt)
        if transition.retry:
            job.step = checkpoint_step
            job.failures += ending.reason != "interrupted"
        _apply(session, job, transition)
        if transition.total_steps:
            estimates.announce(platform.settings, session, job)
    return 0


def _note_waiting(session: Session, job: JobRow, reason: str | None, stay: object) -> None:
    """One event for each stay, in our queue or in the cluster's."""
    job.waiting_for = reason
    if reason:
        events.record(session, job, EventReport(key=f"waiting-{stay}", message=f"Waiting for {reason}."))


def _apply(session: Session, job: JobRow, transition: Transition) -> None:
    queue.leave(session, job, _kind(job))
    if job.method == "external" and transition.status in ("paused", *FINISHED):
        if transition.status != "paused" or job.paused_for != "request":  # then they wait for its resumption
            steps.abandon(session, job, transition.message)
        if transition.error and job.total_steps:  # a trainer outlives a step that fails
            job.paused_for, job.failures = "idle", 0
            transition = replace(paused(job, job.step), warning=f"A step failed. {transition.message}")
    job.status, message = transition.status, transition.message
    if transition.total_steps:
        job.total_steps, job.failures = transition.total_steps, 0
    if transition.status in FINISHED:
        job.finished_at = time.time()
        job.error = transition.error.model_dump() if transition.error else None
        hold(session, job.id)
    elif transition.status == "paused":
        for checkpoint in checkpoints.of_job(session, job)[-1:]:
            checkpoint.paused = True
    else:
        job.waiting_since = time.time()
    if transition.status == "succeeded" and (last := checkpoints.last_adapter(session, job)):
        checkpoints.publish(session, job, last)
        message = f"{message} Its model is {job.fine_tuned_model}"
    level: Level = "error" if transition.error else "warn" if transition.retry else "info"
    events.say(session, job, message, level)
    if transition.warning:
        events.say(session, job, transition.warning, "warn")
    if kind := WEBHOOKS.get(job.status):
        paused_for = {"paused_for": job.paused_for} if job.status == "paused" else {}
        webhooks.emit(session, job.tenant_id, kind, {"id": job.id, "step": job.step, **paused_for})
    checkpoints.request_sweep(job)


def _kind(job: JobRow) -> AttemptKind:
    return "admit" if job.status == "validating_files" else "train"
