"""A job's estimate: made from earlier jobs before it starts, and from its own steps once it runs."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.billing import caps
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.memory.budget import DoesNotFitError
from tunery.memory.training import Method
from tunery.schemas.attempts import Admission, Result
from tunery.schemas.estimates import Estimate, Shape, Work
from tunery.schemas.graders import Judge, singles
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.usage import duration, in_dollars
from tunery.trainer_jobs.estimates.calibration import Pace
from tunery.trainer_jobs.estimates.forecast import Evidence, Forecast
from tunery.trainer_jobs.jobs import events, tasks
from tunery.trainer_jobs.jobs.budgets import micros_a_second
from tunery.trainer_jobs.jobs.tables import JobRow

LOOKED_AT = 30
POOLED = 5


def before_start(settings: Settings, session: Session, job: JobRow, shape: Shape) -> Estimate:
    forecast = _forecast(settings, session, job, shape, evidence := _evidence(session, job))
    notes = []
    if not evidence.speed:
        notes.append("No job has run on this base model here yet, so this is a rough guess from its size.")
    if _judges(job):
        notes.append(
            "Judges' tokens are added once the job runs" + ("." if evidence.grader else ", and so is their time.")
        )
    if tasks.environments(job):
        notes.append("Tools' results and the time that they take are added once the job runs.")
    estimate = _estimate(forecast, None, {}, micros_a_second(session, job.base_model_id), 0, 0)
    return estimate.model_copy(update={"basis": "earlier_jobs" if evidence.speed else "model_size", "notes": notes})


def announce(settings: Settings, session: Session, job: JobRow) -> None:
    if not (shape := shape_of(session, job)):
        return
    job.estimate = (estimate := before_start(settings, session, job, shape)).model_dump()
    said = [
        f"It should take about {duration(estimate.seconds)} and cost about {in_dollars(estimate.amount_micros, 2)}.",
        *estimate.notes,
    ]
    if over := job.budget_micros is not None and estimate.amount_micros > job.budget_micros:
        said.append(f"That is over its budget of {in_dollars(job.budget_micros or 0)}, at which it will pause.")
    events.say(session, job, " ".join(said), "warn" if over else "info")


def refine(settings: Settings, session: Session, job: JobRow, attempt: AttemptRow, work: Work) -> None:
    if not (shape := shape_of(session, job)):
        return
    own = Pace.model_validate(job.pace or {})
    forecast = _forecast(settings, session, job, shape, Evidence([own], [own], [own]))
    own.observe(work, shape, forecast.hardware, forecast.settings, forecast.supervised)
    job.pace, job.paced_at = own.model_dump(mode="json"), time.time()
    if not work.training:
        return
    rate, spent = micros_a_second(session, job.base_model_id), caps.spent(session, job.tenant_id, job.id)
    billed = session.exec(select(func.sum(AttemptRow.billed_seconds)).where(AttemptRow.owner_id == job.id)).one()
    unbilled = max(0, attempt.observed_seconds - attempt.billed_seconds)
    judges_to_come = (
        max(0, spent - billed * rate) * (forecast.steps - job.step) / max(1, job.step) if _judges(job) else 0
    )
    estimate = _estimate(
        forecast, job.step, own.lately, rate, billed + unbilled, spent + unbilled * rate + judges_to_come
    )
    job.estimate, job.finishes_at = estimate.model_dump(), time.time() + estimate.remaining_seconds


def note_checkpoint(job: JobRow, seconds: float) -> None:
    if job.pace:
        (own := Pace.model_validate(job.pace)).add("saving", seconds)
        job.pace = own.model_dump(mode="json")


def _estimate(
    forecast: Forecast, done: int | None, lately: dict[str, float], rate: float, seconds: float, micros: float
) -> Estimate:
    """`seconds` and `micros` are what is certain already."""
    left = forecast.remaining_seconds(done, lately)
    longest = replace(forecast, evidence=replace(forecast.evidence, answers=())).remaining_seconds(done, {})
    return Estimate(
        amount_micros=math.ceil(micros + left * rate),
        high_micros=math.ceil(micros + max(left, longest) * rate),
        seconds=math.ceil(seconds + left),
        remaining_seconds=math.ceil(left),
        steps=forecast.steps,
        prompt_tokens=round(forecast.shape.training.mean, 1),
        completion_tokens=round(lately.get("training tokens") or forecast.load("training").mean_answer, 1),
        basis="this_job",
    )


def _forecast(settings: Settings, session: Session, job: JobRow, shape: Shape, evidence: Evidence) -> Forecast:
    entry, hyperparameters = catalog.get(session, job.base_model_id), Hyperparameters(**job.hyperparameters)
    hardware = entry.hardware
    method: Method = "supervised" if job.method == "supervised" else "reinforcement"
    with suppress(DoesNotFitError):  # which its runner reports, if the memory has shrunk since it was admitted
        if plan := capacity.plan_job(settings, entry, hyperparameters, method, shape.longest_prompt):
            hardware = plan.hardware
    return Forecast(
        shape,
        hyperparameters,
        hardware,
        settings.checkpoint_seconds,
        evidence,
        job.method == "supervised",
    )


def _evidence(session: Session, job: JobRow) -> Evidence:
    """Speed is the installation's. What another tenant's answers and graders were like is not used."""
    paced = select(JobRow).where(JobRow.base_model_id == job.base_model_id, col(JobRow.paced_at).is_not(None))
    latest = paced.order_by(col(JobRow.paced_at).desc())
    own = session.exec(latest.where(JobRow.tenant_id == job.tenant_id).limit(LOOKED_AT)).all()
    own = [each for each in own if each.method == job.method]
    same_grader = [each for each in own if each.grader == job.grader]
    alike = [each for each in own if each.training_file_id == job.training_file_id] or same_grader or own
    kinds = (session.exec(latest.limit(POOLED)).all(), alike, same_grader)
    return Evidence(*([Pace.model_validate(each.pace) for each in jobs[:POOLED]] for jobs in kinds))


def shape_of(session: Session, job: JobRow) -> Shape | None:
    """There is none until admission has ended, or if an earlier version admitted the job."""
    return admission.shape if (admission := admission_of(session, job)) else None


def admission_of(session: Session, job: JobRow) -> Admission | None:
    admitted = attempts.latest(session, job.id, "admit")
    return Result.model_validate(admitted.result).admission if admitted and admitted.result else None


def _judges(job: JobRow) -> bool:
    return any(isinstance(each, Judge) for each in singles(*tasks.graders(job)))
