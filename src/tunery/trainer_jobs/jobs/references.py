"""Finds what is using a file or an adapter. Whatever is in use does not expire, and cannot be deleted.

A job's row names its main files and its starting adapter. Any other use by unfinished work is recorded as a hold.
"""

from collections.abc import Iterable

from sqlalchemy import delete, or_
from sqlmodel import Session, col, select

from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.aliases.service import aliases_using
from tunery.serving.deployments.tables import DeploymentRow
from tunery.trainer_jobs.jobs.tables import HoldRow, JobRow

UNFINISHED = ("validating_files", "queued", "running", "paused")


def jobs_using(session: Session, tenant_id: str, object_id: str) -> list[str]:
    """Return the ids of the unfinished jobs that use this file or adapter, and of anything else that holds it."""
    columns = (JobRow.training_file_id, JobRow.validation_file_id, JobRow.start_adapter_id)
    query = select(JobRow.id).where(col(JobRow.status).in_(UNFINISHED), JobRow.tenant_id == tenant_id)
    jobs = session.exec(query.where(or_(*(col(column) == object_id for column in columns)))).all()
    return sorted({*jobs, *session.exec(select(HoldRow.holder_id).where(HoldRow.object_id == object_id))})


def set_holds(session: Session, holder_id: str, object_ids: Iterable[str] = ()) -> None:
    """Replace the holder's holds with holds on `object_ids`. With no ids, release them all."""
    session.exec(delete(HoldRow).where(col(HoldRow.holder_id) == holder_id))
    session.add_all(HoldRow(holder_id=holder_id, object_id=object_id) for object_id in set(object_ids))


def users_of(session: Session, adapter: AdapterRow) -> list[str]:
    """Return the jobs, deployments and aliases that use the adapter, as an error message names them."""
    deployments = session.exec(select(DeploymentRow).where(DeploymentRow.adapter_id == adapter.id)).all()
    aliases = aliases_using(session, adapter.tenant_id, adapter.model, *(row.model for row in deployments))
    return [
        *jobs_using(session, adapter.tenant_id, adapter.id),
        *(row.id for row in deployments if not row.deleted_at),
        *(f"the alias {name}" for name in aliases),
    ]
