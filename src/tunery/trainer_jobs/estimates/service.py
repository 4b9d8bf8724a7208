"""Estimates a job's time and cost: from earlier jobs before it starts, and from its own steps once it runs.

A job's `Shape` is the size of its model and prompts, as measured by admission, the job's first workload.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.billing import caps
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.memory.budget import DoesNotFitError
from tunery.memory.demand import Method
from tunery.memory.layouts import unplanned_layout
from tunery.schemas.attempts import Admission, Result
from tunery.schemas.estimates import Estimate, Shape, Work
from tunery.schemas.graders import Judge, singles
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import FULL_BITS
from tunery.schemas.pool_layouts import PoolLayout
from tunery.schemas.usage import duration, in_dollars
from tunery.trainer_jobs.estimates.calibration import Calibration, without_explanation
from tunery.trainer_jobs.estimates.forecast import Evidence, Forecast
from tunery.trainer_jobs.jobs import events, metering, tasks
from tunery.trainer_jobs.jobs.budgets import micros_per_second
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.pools import compute, replicas, shares
from tunery.trainer_jobs.pools.tables import training_pool_id

RECENT_JOBS = 30  # how many of the latest jobs are searched for similar ones
JOBS_AVERAGED = 5  # how many jobs each kind of evidence is taken from


@dataclass(frozen=True)
class _SoFar:
    """The time and the cost that are already known of a job."""

    seconds: float = 0
    billed_gpu_seconds: float = 0  # with those that its next checkpoint will bill
    micros: float = 0


def before_start(settings: Settings, session: Session, job: JobRow, shape: Shape) -> Estimate:
    """Return the estimate for a job that has not taken a step, with notes on what the estimate leaves out."""
    forecast = _forecast(settings, session, job, shape)
    if forecast.shared and (layout := _shared_layout(settings, session, job)):
        forecast = replace(forecast, layout=layout)
    evidence = _evidence(session, job, forecast.layout)
    forecast = replace(forecast, evidence=evidence)
    notes = []
    if not evidence.speed:
        notes.append("No job has run on this base model here yet, so this is a rough guess from its size.")
    elif _gpus_of(evidence.speed[0]) != forecast.gpus:
        notes.append(f"No job has run on {forecast.gpus} GPUs here yet, so the speed is scaled from jobs on one.")
    if forecast.gpus > 1:
        notes.append(f"It trains on {forecast.gpus} GPUs, and each is billed.")
    if _has_judges(job):
        notes.append(
            "Judges' tokens are added once the job runs" + ("." if evidence.grader else ", and so is their time.")
        )
    if tasks.environments(job):
        notes.append("Tools' results and the time that they take are added once the job runs.")
    if compute.of(job) == "shared" and not forecast.shared:
        notes.append("The operator requires dedicated compute for this account.")
    rate = micros_per_second(session, job.base_model_id)
    estimate = _estimate(forecast, done=None, lately={}, rate=rate, so_far=_SoFar())
    return estimate.model_copy(update={"basis": "earlier_jobs" if evidence.speed else "model_size", "notes": notes})


def announce(settings: Settings, session: Session, job: JobRow) -> None:
    """Store the first estimate of a job that has just been admitted, and add it to the job's events."""
    shape = shape_of(session, job)
    if not shape:
        return
    estimate = before_start(settings, session, job, shape)
    job.estimate = estimate.model_dump()
    sentences = [
        f"It should take about {duration(estimate.seconds)} and cost about {in_dollars(estimate.amount_micros, 2)}.",
        *estimate.notes,
    ]
    over_budget = job.budget_micros is not None and estimate.amount_micros > job.budget_micros
    if over_budget:
        sentences.append(f"That is over its budget of {in_dollars(job.budget_micros or 0)}, at which it will pause.")
    events.say(session, job, " ".join(sentences), "warn" if over_budget else "info")


def refine(settings: Settings, session: Session, job: JobRow, attempt: AttemptRow, work: Work) -> None:
    """Add one step's timings to the job's measured speeds, and estimate the job again from those alone."""
    shape = shape_of(session, job)
    if not shape:
        return
    measured = Calibration.model_validate(job.pace or {})
    measured.move_to(_layout_of(replicas.replica_of(session, attempt)))
    forecast = replace(
        _forecast(settings, session, job, shape),
        evidence=Evidence([measured], [measured], [measured]),
        shared=shares.is_by_share(attempt),  # an earlier release's runner has no share
        layout=measured.layout,
    )
    billed = metering.billed_gpu_seconds(session, job)
    ran_for = session.exec(select(func.sum(AttemptRow.billed_seconds)).where(AttemptRow.owner_id == job.id)).one()
    if measured.elapsed is None:
        measured.elapsed = ran_for  # an earlier release billed a job for as long as it had run
    measured.observe(work, shape, forecast.hardware, forecast.settings, forecast.supervised, forecast.shared)
    if work.first and not forecast.shared:
        rounds = sum(each.seconds for each in (work.training, work.validation) if each)
        measured.add("unbilled start", max(0, work.other_seconds - max(0, attempt.observed_seconds - rounds)))
    job.pace = measured.model_dump(mode="json")
    job.paced_at = time.time()
    if not work.training:
        return
    rate = micros_per_second(session, job.base_model_id)
    spent = caps.spent(session, job.tenant_id, job.id)
    unbilled = metering.unbilled_gpu_seconds(job, attempt)
    graded_steps = min(forecast.steps, max(1, job.step) + job.max_staleness)
    # Whatever was not spent on training time was spent on judges, and they will cost as much in each step to come.
    judges_to_come = (
        max(0, spent - billed * rate) * (forecast.steps - graded_steps) / graded_steps if _has_judges(job) else 0
    )
    so_far = _SoFar(
        seconds=max(ran_for + unbilled / attempt.billed_gpus, measured.elapsed or 0),
        billed_gpu_seconds=billed + unbilled,
        micros=spent + unbilled * rate + judges_to_come,
    )
    estimate = _estimate(forecast, job.step, measured.lately, rate, so_far)
    job.estimate = estimate.model_dump()
    job.finishes_at = time.time() + estimate.remaining_seconds


def note_discarded(job: JobRow, steps: int) -> None:
    """Add the time of the steps that must be run again to the time that the job has left."""
    if job.estimate and job.total_steps and steps > 0:
        again = job.estimate["seconds"] * steps / job.total_steps
        job.estimate = job.estimate | {"remaining_seconds": round(job.estimate["remaining_seconds"] + again)}


def note_checkpoint(job: JobRow, seconds: float) -> None:
    """Add the time that a checkpoint took to save to the job's measured speeds."""
    if job.pace:
        measured = Calibration.model_validate(job.pace)
        measured.add_overhead("saving", seconds, shared="turns" in measured.ratios)
        job.pace = measured.model_dump(mode="json")


def _estimate(forecast: Forecast, done: int | None, lately: dict[str, float], rate: float, so_far: _SoFar) -> Estimate:
    """Add the forecast of the remaining steps to the time and cost that are already known.

    `done` counts the finished steps, and is None before the job starts. `lately` holds those steps' moving averages,
    and `rate` is the price of training in micro-dollars for a second of one GPU.
    """
    left = forecast.remaining_seconds(done, lately)
    to_bill = forecast.gpus * forecast.billed_seconds(done, lately)
    # With no evidence of answers' lengths, the forecast assumes that every answer runs to the token limit.
    at_the_limit = replace(forecast, evidence=replace(forecast.evidence, answers=()))
    longest = forecast.gpus * at_the_limit.billed_seconds(done, {})
    return Estimate(
        amount_micros=math.ceil(so_far.micros + to_bill * rate),
        high_micros=math.ceil(so_far.micros + max(to_bill, longest) * rate),
        seconds=math.ceil(so_far.seconds + left),
        remaining_seconds=math.ceil(left),
        compute="shared" if forecast.shared else "dedicated",
        gpus=forecast.gpus,
        training_seconds=math.ceil(so_far.billed_gpu_seconds + to_bill),
        steps=forecast.steps,
        prompt_tokens=round(forecast.shape.training.mean, 1),
        completion_tokens=round(lately.get("training tokens") or forecast.load("training").mean_answer, 1),
        basis="this_job",
    )


def _forecast(settings: Settings, session: Session, job: JobRow, shape: Shape) -> Forecast:
    """Return a forecast with no evidence yet, for the layout that the job would have on a replica of its own."""
    entry = catalog.get(session, job.base_model_id)
    hyperparameters = Hyperparameters(**job.hyperparameters)
    hardware = entry.hardware.with_base_bits(hyperparameters.base_bits)
    method: Method = "supervised" if job.method == "supervised" else "reinforcement"
    with_vllm = method == "reinforcement" and capacity.samples_with_vllm(settings, entry, hyperparameters.base_bits)
    gpus = capacity.pool_gpus(settings, entry)
    layout = unplanned_layout(gpus, with_vllm=False)
    # If the job no longer fits in memory, as it did at admission, the runner reports that. An estimate need not.
    with suppress(DoesNotFitError):
        if plan := capacity.plan_job(settings, entry, hyperparameters, method, shape.longest_prompt):
            hardware = plan.hardware
        layout = plan.layout if plan else unplanned_layout(gpus, with_vllm)
    return Forecast(
        shape,
        hyperparameters,
        hardware,
        settings.checkpoint_seconds,
        Evidence(),
        supervised=method == "supervised",
        shared=compute.is_billed_by_share(session, job.tenant_id, compute.of(job)),
        layout=layout,
    )


def _shared_layout(settings: Settings, session: Session, job: JobRow) -> PoolLayout | None:
    """Return the layout of the latest shared replica of the job's pool, if that had the GPUs that a new one gets."""
    pool_id = training_pool_id(job.base_model_id, job.hyperparameters.get("base_bits", FULL_BITS))
    shared = select(AttemptRow).filter_by(owner_id=pool_id, sole_job_id=None).where(col(AttemptRow.engine_port) > 0)
    latest = session.exec(shared.order_by(col(AttemptRow.number).desc()).limit(1)).first()
    gpus = capacity.pool_gpus(settings, catalog.get(session, job.base_model_id))
    return _layout_of(latest) if latest and latest.pool_gpus == gpus else None


def _layout_of(replica: AttemptRow | None) -> PoolLayout:
    """Return a replica's layout. One with a single GPU reports none, and an earlier release's runner has no replica."""
    if not replica:
        return PoolLayout()
    return PoolLayout(**replica.layout) if replica.layout else unplanned_layout(replica.pool_gpus, with_vllm=False)


def _evidence(session: Session, job: JobRow, layout: PoolLayout) -> Evidence:
    """Return the measurements of earlier jobs on the same base model.

    Speed is taken from any tenant's jobs with the same `base_bits`: those with this layout, or else those with as many
    GPUs, or else those with one. Answers' lengths and graders' timings are taken only from this tenant's.
    """
    measured = select(JobRow).where(JobRow.base_model_id == job.base_model_id, col(JobRow.paced_at).is_not(None))
    latest = measured.order_by(col(JobRow.paced_at).desc())
    of_tenant = session.exec(latest.where(JobRow.tenant_id == job.tenant_id).limit(RECENT_JOBS)).all()
    same_method = [other for other in of_tenant if other.method == job.method]
    same_grader = [other for other in same_method if other.grader == job.grader]
    same_file = [other for other in same_method if other.training_file_id == job.training_file_id]
    bits = func.coalesce(col(JobRow.hyperparameters)["base_bits"].as_integer(), FULL_BITS)
    same_bits = latest.where(bits == job.hyperparameters.get("base_bits", FULL_BITS))
    recent = [Calibration.model_validate(other.pace) for other in session.exec(same_bits.limit(RECENT_JOBS))]
    same_layout = [each for each in recent if each.layout == without_explanation(layout)]
    same_gpus = [each for each in recent if _gpus_of(each) == layout.nodes * layout.per_node]
    one_gpu = [each for each in recent if _gpus_of(each) == 1]
    return Evidence(
        speed=(same_layout or same_gpus or one_gpu)[:JOBS_AVERAGED],
        answers=_measurements(same_file or same_grader or same_method),
        grader=_measurements(same_grader),
    )


def _gpus_of(measured: Calibration) -> int:
    return measured.layout.nodes * measured.layout.per_node


def _measurements(jobs: Sequence[JobRow]) -> list[Calibration]:
    return [Calibration.model_validate(job.pace) for job in jobs[:JOBS_AVERAGED]]


def shape_of(session: Session, job: JobRow) -> Shape | None:
    """Return the job's shape, or None if admission has not ended or was run by a release that measured none."""
    admission = admission_of(session, job)
    return admission.shape if admission else None


def admission_of(session: Session, job: JobRow) -> Admission | None:
    admitted = attempts.latest(session, job.id, "admit")
    return Result.model_validate(admitted.result).admission if admitted and admitted.result else None


def _has_judges(job: JobRow) -> bool:
    return any(isinstance(grader, Judge) for grader in singles(*tasks.graders(job)))
