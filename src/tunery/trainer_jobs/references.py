"""What unfinished jobs depend on. None of it expires, and deleting it is refused."""

from sqlalchemy import or_
from sqlmodel import Session, col, select

from tunery.core.errors import ApiError
from tunery.trainer_jobs.tables import JobRow

UNFINISHED = ("validating_files", "queued", "running")


def jobs_using(session: Session, tenant_id: str, object_id: str) -> list[str]:
    """The unfinished jobs that read this file or start from this adapter."""
    columns = (JobRow.training_file_id, JobRow.validation_file_id, JobRow.start_adapter_id)
    query = select(JobRow.id).where(col(JobRow.status).in_(UNFINISHED), JobRow.tenant_id == tenant_id)
    return list(session.exec(query.where(or_(*(col(column) == object_id for column in columns)))))


def in_use(name: str, job_ids: list[str]) -> ApiError:
    message = f"{name} is in use by {', '.join(job_ids)}. Cancel the job or let it finish, then delete."
    return ApiError(409, message, code="in_use")
