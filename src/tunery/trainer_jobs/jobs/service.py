"""Reads and lists jobs, and records a request to cancel one."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import exists
from sqlmodel import Session, col, select

from tunery.accounts.tables import TenantRow
from tunery.billing import caps
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.schemas.base import Page
from tunery.schemas.job_options import JobOptions, pick_options
from tunery.schemas.jobs import Job, JobError, QueuedJob
from tunery.trainer_jobs.checkpoints.best import Best, best_of_each
from tunery.trainer_jobs.jobs import budgets, stored_request
from tunery.trainer_jobs.jobs.references import UNFINISHED
from tunery.trainer_jobs.jobs.tables import JobMetadataRow, JobRow


def get_job(platform: Platform, tenant_id: str, job_id: str) -> Job:
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        described = describe(session, job)
        if job.status == "paused" and (refusal := budgets.refusal(session, job)):
            described.blocked_by = budgets.PAUSES[refusal.code or ""]
        return described


def list_jobs(platform: Platform, tenant_id: str, paging: Paging, metadata: Mapping[str, str] | None) -> Page[Job]:
    """List the jobs that have all the pairs in `metadata`. If `metadata` is None, list the jobs that have none."""
    query = owned(JobRow, tenant_id)
    has_pair = exists().where(col(JobMetadataRow.job_id) == JobRow.id)
    if metadata is None:
        query = query.where(~has_pair)
    for key, value in (metadata or {}).items():
        query = query.where(has_pair.where(col(JobMetadataRow.key) == key, col(JobMetadataRow.value) == value))
    with platform.db.read() as session:
        rows, more = page(session, query, JobRow, tenant_id, paging)
        return Page.of(_describe_all(session, tenant_id, rows), more)


def list_queue(platform: Platform, limit: int) -> Page[QueuedJob]:
    """List every tenant's unfinished jobs: first the running jobs, then the waiting, then the paused."""
    query = select(JobRow, TenantRow.name).join(TenantRow).where(col(JobRow.status).in_(UNFINISHED))
    query = query.order_by(col(JobRow.status) != "running", col(JobRow.status) == "paused", col(JobRow.created_at))
    with platform.db.read() as session:
        rows = session.exec(query.limit(limit + 1)).all()
    queued = [
        QueuedJob(
            **job.model_dump(include={"id", "waiting_for", "paused_for", "step"}),
            total_steps=job.total_steps if job.training_file_id else None,
            created_at=int(job.created_at),
            tenant=tenant,
            base_model=catalog.name_of(job.base_model_id),
            status=_status(job),
        )
        for job, tenant in rows[:limit]
    ]
    return Page.of(queued, len(rows) > limit)


def request_cancel(platform: Platform, tenant_id: str, job_id: str) -> None:
    """Mark the job to be cancelled. Its reconciler then stops it."""
    with platform.db.write() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        if job.finished_at and job.status != "cancelled":
            raise ApiError(400, f"The job has already {job.status}, so there is nothing to cancel.", code="finished")
        job.cancel_requested_at = job.cancel_requested_at or time.time()
        wake(job)


def describe(session: Session, job: JobRow) -> Job:
    """Return the job as the API shows it."""
    return _describe_all(session, job.tenant_id, [job])[0]


def _describe_all(session: Session, tenant_id: str, jobs: Sequence[JobRow]) -> list[Job]:
    """Describe some of a tenant's jobs, in the same few queries however many they are."""
    job_ids = [job.id for job in jobs]
    metadata = defaultdict[str, dict[str, str]](dict)
    for pair in session.exec(select(JobMetadataRow).where(col(JobMetadataRow.job_id).in_(job_ids))):
        metadata[pair.job_id][pair.key] = pair.value
    best = best_of_each(session, jobs)
    spent = caps.spent_by(session, tenant_id, job_ids)
    return [_describe(job, metadata[job.id], best[job.id], spent[job.id]) for job in jobs]


def _describe(job: JobRow, metadata: dict[str, str], best: Best, spent_micros: float) -> Job:
    return Job(
        id=job.id,
        created_at=int(job.created_at),
        created_by=job.created_by,
        finished_at=int(job.finished_at) if job.finished_at else None,
        organization_id=job.tenant_id,
        model=job.model,
        fine_tuned_model=job.fine_tuned_model,
        status=_status(job),
        gpus=job.gpus,
        waiting_for=job.waiting_for,
        step=job.step,
        total_steps=job.total_steps,
        error=JobError.model_validate(job.error) if job.error else None,
        training_file=job.training_file_id or "",
        validation_file=job.validation_file_id,
        method=stored_request.method(job),
        hyperparameters=job.hyperparameters,
        seed=job.seed,
        user_provided_suffix=job.suffix,
        metadata=metadata or None,
        trained_tokens=job.trained_tokens,
        starting_model=best.start,
        best_model=best.model,
        beat_start=best.beat_start,
        paused_for=None if job.finished_at else job.paused_for,
        grader_version=job.grader_version,
        forked_from=job.forked_from,
        budget_micros=job.budget_micros,
        spent_micros=round(spent_micros),
        estimate=job.estimate,
        estimated_finish=int(job.finishes_at) if job.finishes_at and job.status == "running" else None,
        **pick_options(job.options, JobOptions),
    )


def _status(job: JobRow) -> str:
    """Return the status that a user sees. A running job whose pod is still pending is shown as queued."""
    return "queued" if job.status == "running" and job.waiting_for else job.status
