"""Starts a new job from another's checkpoint, perhaps with a revised grader."""

from pydantic import ValidationError
from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.schemas.base import explain
from tunery.schemas.hyperparameters import RECIPE_SETTINGS, Hyperparameters, recipe_defaults
from tunery.schemas.jobs import ForkRequest, Job, JobRequest
from tunery.serving.adapters.tables import AdapterRow
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.jobs import creation, tasks
from tunery.trainer_jobs.jobs.service import describe
from tunery.trainer_jobs.jobs.tables import JobRow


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
    return creation.create_job(platform, caller, forked, idempotency_key, is_retry=False, forked_from=job.id)


def _starting_point(session: Session, job: JobRow, step: int | None) -> tuple[int, str]:
    start = session.get_one(AdapterRow, job.start_adapter_id).model if job.start_adapter_id else None
    models = {row.step: session.get_one(AdapterRow, row.adapter_id).model for row in checkpoints.of_job(session, job)}
    models[0] = start or catalog.name_of(job.base_model_id)
    step = max(models) if step is None else step
    if step not in models:
        kept = ", ".join(map(str, sorted(models)))
        raise ApiError(404, f"The job keeps no checkpoint of step {step}. Choose from: {kept}.", "step", "not_found")
    return step, models[step]
