"""Pausing a job, and going on from it: by resuming it or forking it, perhaps with a revised grader."""

from pydantic import ValidationError
from sqlmodel import Session, col, select

from tunery.core import attempts, catalog
from tunery.core.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.schemas.base import Page, explain
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import RECIPE_SETTINGS, Hyperparameters, recipe_defaults
from tunery.schemas.jobs import ForkRequest, GraderVersion, Job, JobRequest
from tunery.serving.tables import AdapterRow
from tunery.trainer_jobs import admission, alarms, budgets, checkpoints, events, pinning, tasks
from tunery.trainer_jobs.jobs import describe
from tunery.trainer_jobs.tables import FormerGraderRow, JobRow


def request_pause(platform: Platform, tenant_id: str, job_id: str) -> None:
    with platform.db.write() as session:
        job = _unfinished(session, tenant_id, job_id, "pause")
        job.paused_for = job.paused_for or "request"
        wake(job)


def request_resume(
    platform: Platform, tenant_id: str, job_id: str, grader: AnyGrader | None, task: str | None = None
) -> None:
    """`grader` is pinned, and has been loaded once. Resuming a job that is not paused is harmless."""
    with platform.db.write() as session:
        job = _unfinished(session, tenant_id, job_id, "resume")
        if grader and pinning.stored(grader) != pinning.stored(tasks.named(job, task).grader):
            if job.status != "paused":
                raise ApiError(
                    409, f"The job is {job.status}. Its grader can change only while it is paused.", "grader"
                )
            _revise(session, job, grader, task)
        if job.paused_for and (error := budgets.refusal(session, job, attempts.current(session, job.id))):
            raise error
        job.paused_for = None
        wake(job)


def set_budget(platform: Platform, tenant_id: str, job_id: str, micros: int | None) -> Job:
    """A job that it had paused stays so until it is resumed."""
    with platform.db.write() as session:
        job = _unfinished(session, tenant_id, job_id, "take a budget")
        job.budget_micros = micros
        return describe(session, job)


def fork_job(platform: Platform, caller: Caller, job_id: str, request: ForkRequest, idempotency_key: str | None) -> Job:
    with platform.db.read() as session:
        job = get_owned(session, JobRow, caller.tenant_id, job_id)
        if job.method == "external":
            raise ApiError(400, "A trainer's job cannot be forked. Start another trainer from one of its checkpoints.")
        step, model = _starting_point(session, job, request.step)
        metadata = describe(session, job).metadata
    given = request.hyperparameters.model_dump(exclude_unset=True)
    # It takes the steps that were left, or from a job's end as many again.
    left = None if "n_epochs" in given or not job.total_steps else job.total_steps - step or job.total_steps
    inherited = job.hyperparameters | ({"max_steps": left} if job.total_steps or "n_epochs" in given else {})
    if given.get("recipe", inherited.get("recipe")) != inherited.get("recipe"):
        before = Hyperparameters(**job.hyperparameters)  # what came with the old recipe goes with it
        defaults = Hyperparameters.model_validate(recipe_defaults(before.recipe, before.max_completion_tokens))
        inherited |= {
            name: "auto"
            for name in RECIPE_SETTINGS
            if getattr(before, name) == getattr(defaults, name) and name in inherited
        }
    if request.task:
        tasks.named(job, request.task)
    if request.grader:
        job.grader = tasks.columns(tasks.revised(job, request.task, request.grader))["grader"]  # on a copy of its row
    job.hyperparameters = inherited | given
    try:
        forked = JobRequest(
            model=model,
            training_file=job.training_file_id,
            validation_file=job.validation_file_id,
            method=tasks.method(job),
            suffix=request.suffix or job.suffix,
            seed=(job.seed + step) % 2**63,  # the same seed would replay the job's first batches
            metadata=metadata,
            budget_micros=request.budget_micros if "budget_micros" in request.model_fields_set else job.budget_micros,
        )
    except ValidationError as error:
        raise explain(error.errors()) from None
    return admission.create_job(platform, caller, forked, idempotency_key, is_retry=False, forked_from=job.id)


def list_grader_versions(platform: Platform, tenant_id: str, job_id: str) -> Page[GraderVersion]:
    """Oldest first. One that was replaced before it scored a step is left out."""
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        former = select(FormerGraderRow).where(FormerGraderRow.job_id == job_id).order_by(col(FormerGraderRow.version))
        versions, first = [], 1
        for row in session.exec(former):
            if row.last_step >= first:
                versions.append(
                    GraderVersion(version=row.version, first_step=first, last_step=row.last_step, grader=row.grader)
                )
            first = row.last_step + 1
    in_use = GraderVersion(version=job.grader_version, first_step=first, last_step=None, grader=job.grader)
    return Page.of([*versions, in_use] if job.grader else [])


def _unfinished(session: Session, tenant_id: str, job_id: str, action: str) -> JobRow:
    job = get_owned(session, JobRow, tenant_id, job_id)
    if job.finished_at or job.cancel_requested_at:
        ended = job.status if job.finished_at else "cancelled"
        raise ApiError(400, f"The job's status is {ended}, so it cannot {action}. Fork it to go on.", code="finished")
    return job


def _revise(session: Session, job: JobRow, grader: AnyGrader, task: str | None) -> None:
    step = checkpoints.committed_step(session, job)
    session.add(FormerGraderRow(job_id=job.id, version=job.grader_version, last_step=step, grader=job.grader))
    job.grader, job.grader_version = tasks.columns(tasks.revised(job, task, grader))["grader"], job.grader_version + 1
    alarms.forget(job, tasks.named(job, task).name)
    tasks.hold_inputs(session, job)
    which = f"the grader of {task}" if task else "the grader"
    events.say(session, job, f"From step {step + 1} {which} is version {job.grader_version}, {grader.name}.")


def _starting_point(session: Session, job: JobRow, step: int | None) -> tuple[int, str]:
    start = session.get_one(AdapterRow, job.start_adapter_id).model if job.start_adapter_id else None
    models = {row.step: session.get_one(AdapterRow, row.adapter_id).model for row in checkpoints.of_job(session, job)}
    models[0] = start or catalog.name_of(job.base_model_id)
    step = max(models) if step is None else step
    if step not in models:
        kept = ", ".join(map(str, sorted(models)))
        raise ApiError(404, f"The job keeps no checkpoint of step {step}. Choose from: {kept}.", "step", "not_found")
    return step, models[step]
