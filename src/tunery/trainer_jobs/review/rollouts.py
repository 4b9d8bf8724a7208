"""Stores a job's rollouts within its allowance, and reads them back."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import delete, exists, func
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.core.settings import DAY
from tunery.datasets.export import csv_lines
from tunery.datasets.rows import Row
from tunery.schemas.base import Page
from tunery.schemas.rollouts import GroupReport, Rollout, RolloutFilter
from tunery.trainer_jobs.jobs import tasks
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review.tables import GroupRow, RolloutRow

_PER_GROUP = 64  # stored rollouts are numbered by it, so it cannot follow MAX_GROUP_SIZE without a migration
_PER_STEP = 1024 * _PER_GROUP
# What a row takes besides its text: its ids, and their places in the indexes.
_ROW_BYTES = 400
_COLUMNS = (
    "step",
    "split",
    "group",
    "line",
    "score",
    "evaluation_score",
    "prompt",
    "answer",
    "finish_reason",
    "tokens",
)


def store(session: Session, job: JobRow, reports: Sequence[GroupReport], allowance: float) -> None:
    """Ids follow from the step, so a step that is run again replaces its rollouts."""
    groups = {f"group-{digest(f'{job.id} {r.step} {r.split} {r.place}')[:24]}": r for r in reports}
    _remove(session, job, select(GroupRow.id).where(col(GroupRow.id).in_(groups)))
    for first in (report for report in reports if not report.place):  # the lost run may have had more groups
        earlier = matching(job, RolloutFilter(step=first.step, split=first.split)).subquery()
        _remove(
            session,
            job,
            select(GroupRow.id).where(col(GroupRow.id).in_(list(session.exec(select(earlier.c.group_id).distinct())))),
        )
    rollouts = []
    for group_id, report in groups.items():
        size = len(report.model_dump_json().encode()) + _ROW_BYTES * (1 + len(report.samples))
        if not _make_room(session, job, allowance - size, report.step):
            continue
        job.rollout_bytes += size
        fields = report.model_dump(include={"step", "line", "item", "task"}, exclude_defaults=True)
        session.add(GroupRow(id=group_id, job_id=job.id, grader_version=job.grader_version, size=size, **fields))
        rollouts += [
            RolloutRow(
                id=f"{group_id.replace('group', 'rollout')}-{at}",
                tenant_id=job.tenant_id,
                job_id=job.id,
                group_id=group_id,
                split=report.split,
                number=report.step * _PER_STEP + report.place * _PER_GROUP + at,
                score=sample.score,
                sample=sample.model_dump(),
            )
            for at, sample in enumerate(report.samples)
        ]
    session.flush()
    session.add_all(rollouts)


def expire(platform: Platform, lease: Lease[JobRow]) -> float | None:
    """Remove a finished job's rollouts if their time is up, or else say how long they have left."""
    if not lease.row.rollout_bytes:
        return None
    if (left := (lease.row.finished_at or 0) + platform.settings.rollout_days * DAY - time.time()) > 0:
        return left
    with lease.write() as (session, job):
        _remove(session, job, select(GroupRow.id).where(GroupRow.job_id == job.id))
    return None


def matching(job: JobRow, wanted: RolloutFilter) -> SelectOfScalar[RolloutRow]:
    query = owned(RolloutRow, job.tenant_id).where(RolloutRow.job_id == job.id)
    query = query.where(RolloutRow.group_id == wanted.group if wanted.group else RolloutRow.split == wanted.split)
    if wanted.task:
        tasks.named(job, wanted.task)
        query = query.where(exists().where(col(GroupRow.id) == RolloutRow.group_id, col(GroupRow.task) == wanted.task))
    if wanted.step is not None:
        query = query.where(col(RolloutRow.number).between(wanted.step * _PER_STEP, (wanted.step + 1) * _PER_STEP - 1))
    return query if wanted.sort == "groups" else query.where(col(RolloutRow.score).is_not(None))


def list_rollouts(
    platform: Platform, tenant_id: str, job_id: str, wanted: RolloutFilter, paging: Paging
) -> Page[Rollout]:
    by = RolloutRow.number if wanted.sort == "groups" else RolloutRow.score
    if wanted.sort != "groups":
        paging = replace(paging, order="desc" if wanted.sort == "highest" else "asc")
    with platform.db.read() as session:
        query = matching(get_owned(session, JobRow, tenant_id, job_id), wanted)
        rows, more = page(session, query, RolloutRow, tenant_id, paging, by)
        return Page.of(describe(session, rows), more)


def export_rollouts(
    platform: Platform, tenant_id: str, job_id: str, wanted: RolloutFilter, as_csv: bool, limit: int | None
) -> Iterator[bytes]:
    """Whole groups come oldest first. The ids are read at once, so a running job's new steps do not shift the list."""
    order: dict[str, Any] = {
        "groups": col(RolloutRow.number).asc(),
        "highest": col(RolloutRow.score).desc(),
        "lowest": col(RolloutRow.score).asc(),
    }
    with platform.db.read() as session:
        job = get_owned(session, JobRow, tenant_id, job_id)
        query, columns = (
            matching(job, wanted).order_by(order[wanted.sort]).limit(limit),
            (*_COLUMNS, *["task"] * bool(job.tasks), *["turns"] * bool(tasks.environments(job))),
        )
        found = [(row.id, tuple(row.sample["parts"])) for row in session.exec(query.execution_options(yield_per=200))]
    ids, parts = [each for each, _ in found], sorted({name for _, names in found for name in names})

    def rollouts() -> Iterator[Rollout]:
        for first in range(0, len(ids), 64):
            some = ids[first : first + 64]
            with platform.db.read() as session:
                rows = {row.id: row for row in session.exec(select(RolloutRow).where(col(RolloutRow.id).in_(some)))}
                described = describe(session, [rows[each] for each in some if each in rows])
            yield from described

    def cells() -> Iterator[list[object]]:
        yield [*columns, *(f"part:{name}" for name in parts), "error"]
        for each in rollouts():
            values = dict(each) | {"turns": json.dumps(each.turns, ensure_ascii=False)}
            yield [*(values[name] for name in columns), *map(each.parts.get, parts), each.error]

    return csv_lines(cells()) if as_csv else (each.model_dump_json().encode() + b"\n" for each in rollouts())


def latest_groups(
    platform: Platform, tenant_id: str, job_id: str, step: int | None, most: int, task: str | None = None
) -> Iterator[list[tuple[Rollout, list[int]]]]:
    """Training groups, the latest first, with each answer's token ids."""
    with platform.db.read() as session:
        query = matching(get_owned(session, JobRow, tenant_id, job_id), RolloutFilter(step=step, task=task))
        firsts = query.where(col(RolloutRow.number) % _PER_GROUP == 0).order_by(col(RolloutRow.number).desc())
        if not (ids := [row.group_id for row in session.exec(firsts.limit(most))]):
            raise ApiError(
                409, f"The job has no stored rollouts{f' of step {step}' if step else ''}.", "step", "no_rollouts"
            )

    def groups() -> Iterator[list[tuple[Rollout, list[int]]]]:
        for group_id in ids:
            with platform.db.read() as session:
                rows = session.exec(query.where(RolloutRow.group_id == group_id).order_by(col(RolloutRow.number))).all()
                group = list(zip(describe(session, rows), (row.sample["token_ids"] for row in rows), strict=True))
            yield from [group] if group else []

    return groups()


def describe(session: Session, rows: Sequence[RolloutRow]) -> list[Rollout]:
    shared = {}
    for group in session.exec(select(GroupRow).where(col(GroupRow.id).in_({row.group_id for row in rows}))):
        fields = group.model_dump(include={"step", "line", "grader_version", "task"})
        shared[group.id] = fields | {"item": json.loads(group.item), "prompt": Row(group.line, group.item).prompt}
    return [
        Rollout(
            **{name: value for name, value in row.sample.items() if name != "token_ids"},
            **shared[row.group_id],
            id=row.id,
            group=row.group_id,
            split=row.split,
            tokens=len(row.sample["token_ids"]),
        )
        for row in rows
    ]


def _make_room(session: Session, job: JobRow, most: float, step: int) -> bool:
    """Whole steps go, the oldest first, but never the one that is being stored."""
    others = select(func.min(GroupRow.step)).where(GroupRow.job_id == job.id, GroupRow.step < step)
    while 0 <= most < job.rollout_bytes and (oldest := session.exec(others).one()) is not None:
        _remove(session, job, select(GroupRow.id).where(GroupRow.job_id == job.id, GroupRow.step == oldest))
    return job.rollout_bytes <= most


def _remove(session: Session, job: JobRow, group_ids: SelectOfScalar[str]) -> None:
    job.rollout_bytes -= session.exec(select(func.sum(GroupRow.size)).where(col(GroupRow.id).in_(group_ids))).one() or 0
    session.exec(delete(RolloutRow).where(col(RolloutRow.group_id).in_(group_ids)))
    session.exec(delete(GroupRow).where(col(GroupRow.id).in_(group_ids)))
