"""Stores and lists a job's events: the messages and the step metrics that make up its log."""

import time
from typing import Any

from sqlalchemy import func
from sqlmodel import Session, select

from tunery.core import record_sizes
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.schemas.attempts import EventReport
from tunery.schemas.base import Page
from tunery.schemas.jobs import Event, Level
from tunery.trainer_jobs.jobs.tables import EventRow, JobRow
from tunery.trainer_jobs.review import evidence


def record(session: Session, job: JobRow, report: EventReport) -> EventRow:
    """Store an event, replacing any earlier one with the same key, and return its row.

    A replaced event keeps its id and its position, so that a client that follows the job does not see it twice.
    Replaced metrics get a new time, because refunds count from the end of a step.
    """
    of_job = EventRow.job_id == job.id
    fields = report.model_dump(exclude={"work"})
    if earlier := session.exec(select(EventRow).where(of_job, EventRow.key == report.key)).first():
        earlier.sqlmodel_update(fields)
        if report.type == "metrics":
            earlier.created_at = time.time()
        return earlier
    number = (session.exec(select(func.max(EventRow.number)).where(of_job)).one() or 0) + 1
    row = EventRow(id=new_id("ftevent-"), tenant_id=job.tenant_id, job_id=job.id, number=number, **fields)
    session.add(row)
    record_sizes.add(session, "jobs", job, record_sizes.size_of(row))
    return row


def say(session: Session, job: JobRow, message: str, level: Level = "info") -> None:
    """Add a message from the server to the job's events."""
    record(session, job, EventReport(key=new_id("said-"), message=message, level=level))


def metrics_of_step(session: Session, job: JobRow, step: int) -> EventRow | None:
    """Return the event with which the runner ended a step, if it has reported that step."""
    return session.exec(select(EventRow).filter_by(job_id=job.id, key=f"metrics-{step}")).first()


def discard_after(session: Session, job: JobRow, step: int) -> list[dict[str, Any]]:
    """Delete the events of the steps after `step`, and return their data."""
    # A job that works ahead may have told of a later step before it reported this one.
    kept = metrics_of_step(session, job, step - job.max_staleness - 1 if job.max_staleness else step)
    later = owned(EventRow, job.tenant_id).where(
        EventRow.job_id == job.id, EventRow.number > (kept.number if kept else 0)
    )
    discarded = []
    for row in session.exec(later).all():
        if isinstance(row.data.get("step"), int) and row.data["step"] > step:
            discarded.append(row.data)
            discard(row)
    return discarded


def discard(row: EventRow) -> None:
    """Delete an event.

    Its row stays, emptied, because its id may be a client's cursor. It gives up its key, so that a step that is run
    again gets a new event at the end of the list, where every such client will find it.
    """
    row.sqlmodel_update({"deleted_at": time.time(), "key": row.id, "message": "", "data": {}})


def list_events(platform: Platform, tenant_id: str, job_id: str, paging: Paging) -> Page[Event]:
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        query = owned(EventRow, tenant_id).where(EventRow.job_id == job_id)
        rows, more = page(session, query, EventRow, tenant_id, paging, by=EventRow.number)
        data_of_rows = evidence.event_data(session, job, rows)
    events = [
        Event(**row.model_dump(include={"id", "level", "message", "type"}), data=data, created_at=int(row.created_at))
        for row, data in zip(rows, data_of_rows, strict=True)
    ]
    return Page.of(events, more)
