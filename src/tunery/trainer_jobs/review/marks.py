"""Marks: rollouts that were judged good or bad, kept as examples for the audits of their job's grader."""

import time

from pydantic import ValidationError
from sqlalchemy import ColumnElement
from sqlmodel import Session, col

from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import count, get_owned, owned
from tunery.grading import saved_graders
from tunery.grading.tables import MarkRow
from tunery.schemas.audits import MAX_EXAMPLES, AuditRequest, Example
from tunery.schemas.base import Deleted, Page, explain
from tunery.schemas.graders import Saved
from tunery.schemas.marks import Label, Mark
from tunery.schemas.rollouts import Rollout
from tunery.schemas.tools import ToolCall
from tunery.trainer_jobs.jobs import tasks
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import rollouts
from tunery.trainer_jobs.review.tables import RolloutRow


def set_mark(platform: Platform, tenant_id: str, job_id: str, rollout_id: str, label: Label) -> Mark:
    with platform.db.write() as session:
        job, stored = get_owned(session, JobRow, tenant_id, job_id), session.get(RolloutRow, rollout_id)
        if not stored or stored.job_id != job_id:
            raise ApiError(404, f"The job keeps no rollout with the id {rollout_id!r:.100}.", code="not_found")
        if count(session, owned(MarkRow, tenant_id).where(MarkRow.job_id == job_id, MarkRow.id != rollout_id)) >= (
            MAX_EXAMPLES
        ):
            raise ApiError(429, f"The job has {MAX_EXAMPLES} marks, which is the limit. Remove one.")
        (rollout,) = rollouts.describe(session, [stored])
        row = MarkRow(
            id=rollout_id,
            created_at=time.time(),
            tenant_id=tenant_id,
            job_id=job_id,
            task=rollout.task,
            grader=saved_graders.origin(session, tenant_id, tasks.named(job, rollout.task).grader.name),
            example=_example(rollout, label).model_dump(exclude={"row"}),
        )
        return _describe(session.merge(row))


def delete_mark(platform: Platform, tenant_id: str, job_id: str, rollout_id: str) -> Deleted:
    """A fork can remove one that it has inherited."""
    with platform.db.write() as session:
        query = owned(MarkRow, tenant_id).where(_of_job(session, tenant_id, job_id), MarkRow.id == rollout_id)
        if not (row := session.exec(query).first()):
            raise ApiError(404, f"The job has no mark on {rollout_id!r:.100}.", code="not_found")
        session.delete(row)
    return Deleted(id=rollout_id, object="mark")


def list_marks(platform: Platform, tenant_id: str, job_id: str) -> Page[Mark]:
    with platform.db.read() as session:
        return Page.of(list(map(_describe, _latest(session, tenant_id, _of_job(session, tenant_id, job_id)))))


def examples_for(session: Session, tenant_id: str, request: AuditRequest) -> list[Example]:
    """The request's own, and then the latest marks. One with calls needs an environment to make them in."""
    name = request.grader.name  # a copy of a saved grader, edited or not, is named as in `refunds@3`
    wanted = col(MarkRow.grader) == (name if isinstance(request.grader, Saved) else name.rpartition("@")[0])
    if request.job:
        task = tasks.named(get_owned(session, JobRow, tenant_id, request.job, "job"), request.task).name
        wanted |= _of_job(session, tenant_id, request.job) & (col(MarkRow.task) == (task or None))
    marked = [Example(**row.example) for row in _latest(session, tenant_id, wanted)]
    return [*(request.examples or []), *(each for each in marked if request.environment or not each.calls)][
        :MAX_EXAMPLES
    ]


def _of_job(session: Session, tenant_id: str, job_id: str) -> ColumnElement[bool]:
    """Its own, and those of the jobs that it was forked from."""
    line = [get_owned(session, JobRow, tenant_id, job_id)]
    while parent := line[-1].forked_from:
        line.append(session.get_one(JobRow, parent))
    return col(MarkRow.job_id).in_([job.id for job in line])


def _latest(session: Session, tenant_id: str, wanted: ColumnElement[bool]) -> list[MarkRow]:
    query = owned(MarkRow, tenant_id).where(wanted).order_by(col(MarkRow.created_at).desc())
    return list(session.exec(query.limit(MAX_EXAMPLES)))


def _example(rollout: Rollout, label: Label) -> Example:
    try:
        made = [ToolCall(**call).function for turn in rollout.turns for call in turn.get("tool_calls", [])]
        calls = [{"name": call.name, "arguments": call.parsed_arguments} for call in made]
        return Example(answer=rollout.answer, calls=calls, label=label, item=rollout.item)
    except ValidationError as error:
        raise ApiError(400, f"An audit could not play this rollout again: {explain(error.errors())}") from None


def _describe(row: MarkRow) -> Mark:
    fields = row.model_dump(include={"id", "job_id", "task", "grader"})
    return Mark(**fields, **row.example, created_at=int(row.created_at))
