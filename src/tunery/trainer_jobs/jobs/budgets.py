"""Pauses a job that has used up its own budget, a monthly spending cap, or its tenant's storage quota.

It also decides which key a job spends under, and so whose cap applies.
"""

import time
from dataclasses import replace

from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller, actor_of
from tunery.accounts.keys import live_keys
from tunery.accounts.storage_refusal import storage_error
from tunery.accounts.tables import KeyRow
from tunery.billing import caps, tariffs
from tunery.billing.tables import MILLION
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.tables import AttemptRow
from tunery.schemas.actors import Actor
from tunery.schemas.usage import in_dollars
from tunery.trainer_jobs.jobs import events, metering
from tunery.trainer_jobs.jobs.tables import JobRow

# The value of `JobRow.paused_for` for each error code of `refusal`.
PAUSES = {
    "budget_reached": "budget",
    "monthly_cap_reached": "monthly_cap",
    "payment_required": "payment",
    "storage_quota_reached": "storage",
}


def micros_per_second(session: Session, base_model_id: str) -> float:
    """Return the current price of a second of training on one GPU, in micro-dollars."""
    return tariffs.for_model(session, catalog.get(session, base_model_id)).at(time.time())["training_seconds"] / MILLION


def refusal(session: Session, job: JobRow, running: AttemptRow | None = None) -> ApiError | None:
    """Return the error that says why the job may not go on, or None if it may.

    The time of a `running` attempt counts as spent, though it is not billed until the next checkpoint. So does its
    work on later steps, which a cancellation would bill.
    """
    unbilled = _unbilled(session, job, running) if running else 0
    budget = job.budget_micros
    if budget is not None and round(caps.spent(session, job.tenant_id, job.id) + unbilled) >= budget:
        message = (
            f"The job has used its budget of {in_dollars(budget)}. "
            f"Raise it with: tunery jobs resume {job.id} --budget DOLLARS"
        )
        return ApiError(402, message, "budget_micros", "budget_reached")
    unbilled += _unbilled_beside(session, job)
    return caps.spending_error(session, job.tenant_id, job.key_id, unbilled) or storage_error(session, job.tenant_id)


def _unbilled(session: Session, job: JobRow, running: AttemptRow) -> float:
    return metering.unbilled_gpu_seconds(job, running) * micros_per_second(session, job.base_model_id)


def _unbilled_beside(session: Session, job: JobRow) -> float:
    """Return what the key's other running jobs have used and not been billed, so that each cannot spend a whole cap."""
    others = (
        select(JobRow, AttemptRow)
        .join(AttemptRow, col(AttemptRow.owner_id) == JobRow.id)
        .where(JobRow.status == "running", JobRow.tenant_id == job.tenant_id, JobRow.key_id == job.key_id)
        .where(JobRow.id != job.id, AttemptRow.kind == "train", col(AttemptRow.ended_at).is_(None))
    )
    return sum(_unbilled(session, other, attempt) for other, attempt in session.exec(others).all())


def assign_payer(session: Session, job: JobRow, caller: Caller) -> bool:
    """Choose the key that pays for a job which the caller resumes or sends a step to. Return whether it changed."""
    key_id = _next_payer(session, job, caller)
    if key_id == job.key_id:
        return False
    if running := attempts.current(session, job.id):
        metering.bill_training(session, job, running)  # the time so far belongs to the former payer
    job.key_id = key_id
    payer = Actor(**actor_of(session, replace(caller, key_id=key_id)))
    events.say(session, job, f"From now on the job is billed to {payer}.")
    return True


def _next_payer(session: Session, job: JobRow, caller: Caller) -> str:
    """Return the id of the key that is to pay.

    A train key always pays, or it could escape its cap through another key's job. A full key takes a job back from a
    train key: the key that started the job pays, or the caller does if that key is unknown or no longer live.
    """
    if not caller.has_scope("full"):
        return caller.key_id
    payer = session.get(KeyRow, job.key_id)
    if not payer or payer.scope != "train":
        return job.key_id
    starter_id = job.created_by["key_id"] if job.created_by else caller.key_id
    starter = session.exec(live_keys(job.tenant_id).where(KeyRow.id == starter_id)).first()
    return starter.id if starter else caller.key_id


def pause_if_spent(session: Session, job: JobRow, running: AttemptRow | None = None) -> None:
    if not job.paused_for and (error := refusal(session, job, running)):
        job.paused_for = PAUSES[error.code or ""]
        message = error.message
        # A budget's own advice resumes the job, and a trainer's next step wakes it. Nothing else lifts the pause.
        if job.paused_for != "budget" and job.method != "external":
            message += f" Then run: tunery jobs resume {job.id}"
        events.say(session, job, message, "warn")


def explain_room_left(session: Session, job: JobRow, ended: AttemptRow, refunded_micros: int) -> None:
    """Tell the tenant if a job that pauses at a limit is under it again, because some of its work was discarded."""
    limit = {"budget": "its budget", "monthly_cap": "the monthly cap"}.get(job.paused_for or "")
    has_unbilled_time = metering.unbilled_gpu_seconds(job, ended) >= ended.billed_gpus  # less is only rounding
    if not (limit and (refunded_micros or has_unbilled_time)) or refusal(session, job):
        return
    uncharged = in_dollars(round(refunded_micros + _unbilled(session, job, ended)))
    message = (
        f"The job reached {limit} with {uncharged} of work on steps that it had not finished or saved. "
        f"That work is discarded and is not charged, so a little of {limit} is left. "
        "Resume the job to spend that, or raise the limit first."
    )
    events.say(session, job, message)
