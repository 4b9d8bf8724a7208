"""What unfinished work, aliases and deployments depend on. None of it expires, and deleting it is refused."""

from collections.abc import Iterable

from sqlalchemy import delete, or_
from sqlmodel import Session, col, select

from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.aliases.service import aliases_using
from tunery.serving.deployments.tables import DeploymentRow
from tunery.trainer_jobs.jobs.tables import HoldRow, JobRow

UNFINISHED = ("validating_files", "queued", "running", "paused")


def jobs_using(session: Session, tenant_id: str, object_id: str) -> list[str]:
    """The unfinished jobs that read this file or start from this adapter, and whatever else holds it."""
    columns = (JobRow.training_file_id, JobRow.validation_file_id, JobRow.start_adapter_id)
    query = select(JobRow.id).where(col(JobRow.status).in_(UNFINISHED), JobRow.tenant_id == tenant_id)
    jobs = session.exec(query.where(or_(*(col(column) == object_id for column in columns)))).all()
    return sorted({*jobs, *session.exec(select(HoldRow.holder_id).where(HoldRow.object_id == object_id))})


def hold(session: Session, holder_id: str, object_ids: Iterable[str] = ()) -> None:
    """From now on it holds these, and nothing else."""
    session.exec(delete(HoldRow).where(col(HoldRow.holder_id) == holder_id))
    session.add_all(HoldRow(holder_id=holder_id, object_id=each) for each in set(object_ids))


def users_of(session: Session, adapter: AdapterRow) -> list[str]:
    deployments = session.exec(select(DeploymentRow).where(DeploymentRow.adapter_id == adapter.id)).all()
    aliases = aliases_using(session, adapter.tenant_id, adapter.model, *(each.model for each in deployments))
    return [
        *jobs_using(session, adapter.tenant_id, adapter.id),
        *(each.id for each in deployments if not each.deleted_at),
        *(f"the alias {name}" for name in aliases),
    ]
