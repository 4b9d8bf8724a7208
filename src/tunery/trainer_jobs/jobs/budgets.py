"""Pauses a job that has used up its own budget, a monthly spending cap, or its tenant's storage quota.

It also decides which key a job spends under, and so whose cap applies.
"""

import time

from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller, actor_of
from tunery.accounts.storage_refusal import storage_error
from tunery.accounts.tables import KeyRow
from tunery.billing import caps, tariffs
from tunery.billing.tables import MILLION
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.tables import AttemptRow
from tunery.schemas.actors import Actor
from tunery.schemas.usage import in_dollars
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow

# The value of `JobRow.paused_for` for each error code of `refusal`.
PAUSES = {
    "budget_reached": "budget",
    "monthly_cap_reached": "monthly_cap",
    "payment_required": "payment",
    "storage_quota_reached": "storage",
}


def micros_per_second(session: Session, base_model_id: str) -> float:
    """Return the current price of a second of training, in micro-dollars."""
    return tariffs.for_model(session, catalog.get(session, base_model_id)).at(time.time())["training_seconds"] / MILLION


def refusal(session: Session, job: JobRow, running: AttemptRow | None = None) -> ApiError | None:
    """Return the error that says why the job may not go on, or None if it may.

    The time of a `running` attempt counts as spent, though it is not billed until the next checkpoint.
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
    return max(0, running.observed_seconds - running.billed_seconds) * micros_per_second(session, job.base_model_id)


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
    """Choose the key that pays for a job which the caller sets going again, and return whether that is a change.

    A train key pays for whatever it sets going, or it could escape its cap through another key's job. For a full key,
    the job spends under the key that started it.
    """
    if not caller.has_scope("full"):
        key_id = caller.key_id
    elif job.created_by:
        key_id = job.created_by["key_id"]
    else:  # the job is older than train keys, so any train key that pays for it has taken it over
        payer = session.get(KeyRow, job.key_id)
        key_id = caller.key_id if payer and payer.scope == "train" else job.key_id
    if key_id == job.key_id:
        return False
    job.key_id = key_id
    actor = Actor(**(job.created_by if job.created_by and key_id != caller.key_id else actor_of(session, caller)))
    events.say(session, job, f"From now on the job is billed to {actor}.")
    return True


def pause_if_spent(session: Session, job: JobRow, running: AttemptRow | None = None) -> None:
    if not job.paused_for and (error := refusal(session, job, running)):
        job.paused_for = PAUSES[error.code or ""]
        message = error.message
        # A budget's own advice resumes the job, and a trainer's next step wakes it. Nothing else lifts the pause.
        if job.paused_for != "budget" and job.method != "external":
            message += f" Then run: tunery jobs resume {job.id}"
        events.say(session, job, message, "warn")
