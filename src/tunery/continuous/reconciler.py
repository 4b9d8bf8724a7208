"""The schedule reconciler: it decides when a cycle starts, and ends each one. `cycles` moves them along."""

import time
from contextlib import suppress

from sqlmodel import Session, col

from tunery.accounts.tables import TenantRow
from tunery.accounts.webhooks import service as webhooks
from tunery.billing import caps
from tunery.continuous import cycles
from tunery.continuous import service as schedules
from tunery.continuous.cycle_rows import CycleRows
from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.evaluations.comparisons import MIN_ROWS
from tunery.files import service as files
from tunery.schemas.base import InvalidInputError
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS
from tunery.schemas.schedules import ScheduleRequest
from tunery.schemas.usage import in_dollars
from tunery.serving.aliases.tables import AliasRow
from tunery.serving.models import find_alias
from tunery.trainer_jobs.jobs.references import hold, jobs_using

WATCH_SECONDS = 1.0
WAIT_SECONDS = 10.0
FILE_SECONDS = 300.0  # for writing a dataset


def step(platform: Platform, lease: Lease[ScheduleRow]) -> float | None:
    with platform.db.read() as session:
        last = session.exec(schedules.cycles_of(lease.row).limit(1)).first()
    if last and not last.ended_at and last.schedule_id == lease.row.id:
        return _advance(platform, lease, last)
    with platform.db.read() as session:
        alias = None if lease.row.deleted_at else find_alias(session, lease.row.tenant_id, lease.row.alias)
        cycle = alias and _next_cycle(session, lease.row, alias, last)
    if isinstance(cycle, str) and cycle == lease.row.waiting_for:
        return WAIT_SECONDS
    with lease.write() as (session, row):
        if not cycle or row.deleted_at:
            row.deleted_at = row.deleted_at or time.time()
            hold(session, row.id)
            return None
        row.waiting_for = cycle if isinstance(cycle, str) else None
        session.add_all([] if isinstance(cycle, str) else [cycle])
        return WAIT_SECONDS if row.waiting_for else 0


def _next_cycle(session: Session, schedule: ScheduleRow, alias: AliasRow, last: CycleRow | None) -> CycleRow | str:
    """Or what it waits for."""
    settings, now = ScheduleRequest.model_validate(schedule.settings), time.time()
    rows = CycleRows(schedule.tenant_id, alias.name, settings, last.created_at if last else 0, now)
    left = settings.budget_micros - schedules.spent_this_month(session, schedule)
    whole = session.exec(schedules.cycles_of(schedule).where(col(CycleRow.status).in_(cycles.DECIDED)).limit(1)).first()
    needed = min(schedules.cost(session, whole), settings.budget_micros) if whole else 0
    if session.get_one(TenantRow, schedule.tenant_id).suspended_at:
        return "the account's suspension to end"
    if refusal := caps.refusal(session, schedule.tenant_id, schedule.key_id):
        return f"room to spend. {refusal.message.rstrip('.')}"
    if last and (not last.ended_at or now < last.created_at + settings.interval_seconds):
        return "its interval to pass"
    if alias.canary_model:
        return "the alias's canary to be made its model, or dropped"
    if left <= 0 or left < needed:
        return (
            f"a larger budget, or next month: {in_dollars(max(0, left))} is left, and a cycle cost {in_dollars(needed)}"
        )
    if (new := rows.count_new(session)) < settings.min_new_rows:
        return f"new rows: it has {new:,} of {settings.min_new_rows:,}"
    if not settings.evaluation_file and (held_out := rows.count_held_out(session, MIN_ROWS)) < MIN_ROWS:
        return f"different prompts to hold out: it has {held_out} of {MIN_ROWS}"
    return CycleRow(
        **schedule.model_dump(include={"tenant_id", "alias", "settings"}),
        id=new_id("cycle-"),
        created_at=now,
        schedule_id=schedule.id,
        incumbent=alias.model,
        new_since=rows.new_since,
        budget_micros=left,
    )


def _advance(platform: Platform, lease: Lease[ScheduleRow], cycle: CycleRow) -> float:
    if not cycle.training_file_id or (cycle.candidate and not cycle.evaluation_id):
        lease.extend(FILE_SECONDS)
    try:
        changes = cycles.advance(platform, lease.row, cycle)
    except (ApiError, InvalidInputError) as error:
        if isinstance(error, ApiError) and error.status in (429, 503) and not lease.row.deleted_at:
            return WAIT_SECONDS
        cycles.stop(platform, cycle)
        changes = {"status": "failed", "reason": error.message[:MAX_ERROR_CHARACTERS]}
    if not changes:
        return WATCH_SECONDS
    with lease.write() as (session, _):
        cycle = session.get_one(CycleRow, cycle.id).sqlmodel_update(changes)
        if cycle.status in (*cycles.DECIDED, "failed"):
            cycle.ended_at = time.time()
            told = cycle.model_dump(include={"id", "alias", "status", "reason", "candidate"})
            webhooks.emit(session, cycle.tenant_id, "schedule.cycle.ended", told)
    for file_id in filter(None, [cycle.training_file_id, cycle.held_out_file_id] if cycle.ended_at else []):
        with suppress(ApiError):  # one that is still in use expires by itself
            files.delete_file(platform, cycle.tenant_id, file_id, jobs_using)
    return 0
