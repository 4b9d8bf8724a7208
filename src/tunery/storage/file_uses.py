"""Finds the jobs, evaluations and schedules that use a file, or have used it."""

from functools import partial

from sqlalchemy import ColumnElement, Text, cast, or_
from sqlmodel import Session, col, select

from tunery.continuous.tables import ScheduleRow
from tunery.core.platform import Platform
from tunery.core.scope import get_owned, owned
from tunery.evaluations.tables import EvaluationRow
from tunery.files.tables import FileRow
from tunery.schemas.base import Page
from tunery.schemas.files import FileUse
from tunery.trainer_jobs.jobs.references import jobs_using
from tunery.trainer_jobs.jobs.tables import JobRow

MAX_LISTED = 100


def list_uses(platform: Platform, tenant_id: str, file_id: str) -> Page[FileUse]:
    """Return what uses the file. Whatever still needs it comes first, and then the newest."""
    with platform.db.read() as session:
        get_owned(session, FileRow, tenant_id, file_id)
        needing = jobs_using(session, tenant_id, file_id)
        jobs = owned(JobRow, tenant_id).where(_names_file(file_id))
        evaluations = owned(EvaluationRow, tenant_id).where(EvaluationRow.file_id == file_id)
        schedules = owned(ScheduleRow, tenant_id).where(col(ScheduleRow.id).in_(needing))
        rows = [
            row
            for table, query in ((JobRow, jobs), (EvaluationRow, evaluations), (ScheduleRow, schedules))
            for row in session.exec(
                query.order_by(col(table.id).in_(needing).desc(), col(table.created_at).desc()).limit(MAX_LISTED + 1)
            )
        ]
        rows.sort(key=lambda row: (row.id in needing, row.created_at), reverse=True)
        return Page.of([_describe(row, row.id in needing) for row in rows[:MAX_LISTED]], len(rows) > MAX_LISTED)


def is_relied_on(session: Session, tenant_id: str, file_id: str) -> bool:
    """Return whether anything needs the file, or has accepted its rows. Work that ended before that does not count.

    A deleted job counts too, because a merge of its adapter is checked on the file's rows.
    """
    jobs = select(JobRow.id).where(
        JobRow.tenant_id == tenant_id, _names_file(file_id), col(JobRow.total_steps).is_not(None)
    )
    evaluations = select(EvaluationRow.id).where(
        EvaluationRow.tenant_id == tenant_id,
        EvaluationRow.file_id == file_id,
        col(EvaluationRow.total_rows).is_not(None),
    )
    return bool(
        jobs_using(session, tenant_id, file_id)
        or session.exec(jobs.limit(1)).first()
        or session.exec(evaluations.limit(1)).first()
    )


def _names_file(file_id: str) -> ColumnElement[bool]:
    """Return the condition that a job or one of its tasks has the file as its training or validation data."""
    in_tasks = cast(JobRow.tasks, Text).contains(f'_file": "{file_id}"', autoescape=True)
    return or_(col(JobRow.training_file_id) == file_id, col(JobRow.validation_file_id) == file_id, in_tasks)


def _describe(row: JobRow | EvaluationRow | ScheduleRow, needs_file: bool) -> FileUse:
    use = partial(FileUse, id=row.id, created_at=int(row.created_at), needs_file=needs_file)
    match row:
        case JobRow():
            return use(kind="job", name=row.suffix, status=row.status)
        case EvaluationRow():
            return use(kind="evaluation", name=None, status=row.status)
        case ScheduleRow():
            return use(kind="schedule", name=row.alias, status="active")
