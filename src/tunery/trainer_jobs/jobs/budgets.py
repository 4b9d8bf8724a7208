"""Holds a job to its own budget, and to its key's and its tenant's caps."""

import time

from sqlmodel import Session

from tunery.billing import caps, tariffs
from tunery.billing.tables import MILLION
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.tables import AttemptRow
from tunery.schemas.usage import in_dollars
from tunery.trainer_jobs.jobs import events
from tunery.trainer_jobs.jobs.tables import JobRow

PAUSES = {"budget_reached": "budget", "monthly_cap_reached": "monthly_cap", "payment_required": "payment"}


def micros_a_second(session: Session, base_model_id: str) -> float:
    return tariffs.for_model(session, catalog.get(session, base_model_id)).at(time.time())["training_seconds"] / MILLION


def refusal(session: Session, job: JobRow, running: AttemptRow | None = None) -> ApiError | None:
    """The time that will be billed at the next checkpoint counts already."""
    seconds = max(0, running.observed_seconds - running.billed_seconds) if running else 0
    unbilled = seconds * micros_a_second(session, job.base_model_id)
    if (
        job.budget_micros is not None
        and round(caps.spent(session, job.tenant_id, job.id) + unbilled) >= job.budget_micros
    ):
        advice = f"Raise it with: tunery jobs resume {job.id} --budget DOLLARS"
        return ApiError(
            402,
            f"The job has used its budget of {in_dollars(job.budget_micros)}. {advice}",
            "budget_micros",
            "budget_reached",
        )
    return caps.refusal(session, job.tenant_id, job.key_id, unbilled)


def pause_if_spent(session: Session, job: JobRow, running: AttemptRow | None = None) -> None:
    if not job.paused_for and (error := refusal(session, job, running)):
        job.paused_for = PAUSES[error.code or ""]
        events.say(session, job, error.message, "warn")
