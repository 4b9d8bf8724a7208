"""Gives back the request that a job was made with, for starting another like it.

A job reports every hyperparameter that it uses. Sending those again would fix defaults that should follow the new job's
model, data and other settings, so only the ones that were given are returned.
"""

from sqlmodel import Session

from tunery.catalog import service as catalog
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.schemas.hyperparameters import EXTERNAL, Hyperparameters
from tunery.schemas.job_options import JobOptions, pick_options
from tunery.schemas.jobs import JobRequestBody
from tunery.serving.adapters.tables import AdapterRow
from tunery.trainer_jobs.jobs import stored_request
from tunery.trainer_jobs.jobs.creation import dependent_defaults
from tunery.trainer_jobs.jobs.service import describe
from tunery.trainer_jobs.jobs.tables import JobRow


def request_body(platform: Platform, tenant_id: str, job_id: str) -> JobRequestBody:
    """Return the body of a request for a job like this one, with its latest graders and budget.

    A trainer's job becomes a reinforcement job that still lacks its file and its grader.
    """
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        given = given_settings(session, job)
        described = describe(session, job)
    by_schedule = described.created_by and described.created_by.via == "schedule"
    method = "reinforcement" if job.method == "external" else job.method
    hyperparameters = {
        name: value for name, value in job.hyperparameters.items() if name in given and value is not None
    }
    details = stored_request.method(job)[job.method] | {"hyperparameters": hyperparameters}
    return JobRequestBody(
        model=job.model,
        training_file=None if job.tasks else job.training_file_id,
        validation_file=None if job.tasks else job.validation_file_id,
        method={"type": method, method: details},
        suffix=job.suffix,
        seed=job.seed if "seed" in given else None,
        metadata=None if by_schedule else described.metadata,  # a schedule's label would name the wrong cycle
        budget_micros=job.budget_micros,
        **pick_options(job.options, JobOptions),
    )


def given_settings(session: Session, job: JobRow) -> set[str]:
    """Return the names of the hyperparameters that the job's request gave, and "seed" if it gave that.

    A job of an earlier release has no record of them, so each value that is not its default counts as given.
    """
    if job.given is not None:
        return set(job.given)
    adapter = session.get(AdapterRow, job.start_adapter_id) if job.start_adapter_id else None
    base = catalog.get(session, job.base_model_id)
    defaults = dict(Hyperparameters())
    defaults |= dependent_defaults(job.hyperparameters, base, bool(adapter and adapter.thinking), job.method)
    if adapter:
        defaults |= {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    changed = {name for name, value in job.hyperparameters.items() if value != defaults.get(name)}
    return changed & EXTERNAL if job.method == "external" else changed | {"seed"}
