"""The schedule reconciler: a background loop that starts each cycle, records its progress, and ends it.

A cycle's own steps are in `cycles`.
"""

import time
from contextlib import suppress

from sqlmodel import Session, col

from tunery.accounts.storage_refusal import storage_error
from tunery.accounts.tables import TenantRow
from tunery.accounts.webhooks import service as webhooks
from tunery.billing import caps
from tunery.continuous import cycles
from tunery.continuous import service as schedules
from tunery.continuous.cycle_rows import CycleRows
from tunery.continuous.tables import CYCLE_ID_PREFIX, CycleRow, ScheduleRow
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
from tunery.trainer_jobs.jobs.references import jobs_using, set_holds

WATCH_SECONDS = 1.0  # between checks on a running cycle
WAIT_SECONDS = 10.0  # between checks on whether a cycle can start, and before a retry
WRITE_FILE_SECONDS = 300.0  # the lease's length for a step that writes a dataset


def step(platform: Platform, lease: Lease[ScheduleRow]) -> float | None:
    """Advance the schedule's running cycle, or start the next one if it is due.

    Return the seconds until the next step, or None once the schedule or its alias has been deleted.
    """
    with platform.db.read() as session:
        last = session.exec(schedules.cycles_of(lease.row).limit(1)).first()
    if last and not last.ended_at and last.schedule_id == lease.row.id:
        return _advance(platform, lease, last)
    with platform.db.read() as session:
        alias = None if lease.row.deleted_at else find_alias(session, lease.row.tenant_id, lease.row.alias)
        cycle_or_reason = alias and _next_cycle_or_reason(session, lease.row, alias, last)
    if isinstance(cycle_or_reason, str) and cycle_or_reason == lease.row.waiting_for:
        return WAIT_SECONDS
    with lease.write() as (session, row):
        if not cycle_or_reason or row.deleted_at:
            row.deleted_at = row.deleted_at or time.time()
            row.settings = {}
            set_holds(session, row.id)  # releases the evaluation file
            return None
        if isinstance(cycle_or_reason, str):
            row.waiting_for = cycle_or_reason
            return WAIT_SECONDS
        row.waiting_for = None
        session.add(cycle_or_reason)
        return 0


def _next_cycle_or_reason(
    session: Session, schedule: ScheduleRow, alias: AliasRow, last: CycleRow | None
) -> CycleRow | str:
    """Return the next cycle, or the reason that none can start yet, worded to follow "Waiting for"."""
    settings = ScheduleRequest.model_validate(schedule.settings)
    now = time.time()
    rows = CycleRows(schedule.tenant_id, alias.name, settings, last.created_at if last else 0, now)
    budget_left = settings.budget_micros - schedules.spent_this_month(session, schedule)
    # The next cycle is expected to cost as much as the last one that ran through to a verdict.
    decided = schedules.cycles_of(schedule).where(col(CycleRow.status).in_(cycles.DECIDED))
    last_decided = session.exec(decided.limit(1)).first()
    expected_cost = min(schedules.cost(session, last_decided), settings.budget_micros) if last_decided else 0
    if session.get_one(TenantRow, schedule.tenant_id).suspended_at:
        return "the account's suspension to end"
    if refusal := caps.spending_error(session, schedule.tenant_id, schedule.key_id):
        return f"spending to be allowed again. {refusal.message.rstrip('.')}"
    if refusal := storage_error(session, schedule.tenant_id):
        return f"room to store its files. {refusal.message.rstrip('.')}"
    if last and (not last.ended_at or now < last.created_at + settings.interval_seconds):
        return "the interval between cycles to pass"
    if alias.canary_model:
        return "the alias's canary to become its main model, or to be removed"
    if budget_left <= 0 or budget_left < expected_cost:
        return (
            f"a larger budget, or next month: {in_dollars(max(0, budget_left))} is left, "
            f"and a cycle cost {in_dollars(expected_cost)}"
        )
    if (new_rows := rows.count_new(session)) < settings.min_new_rows:
        return f"new rows: it has {new_rows:,} of {settings.min_new_rows:,}"
    if not settings.evaluation_file and (held_out := rows.count_held_out(session, MIN_ROWS)) < MIN_ROWS:
        return f"more different prompts to hold out for the evaluation: it has {held_out} of {MIN_ROWS}"
    return CycleRow(
        **schedule.model_dump(include={"tenant_id", "alias", "settings"}),
        id=new_id(CYCLE_ID_PREFIX),
        created_at=now,
        schedule_id=schedule.id,
        incumbent=alias.model,
        new_since=rows.new_since,
        budget_micros=budget_left,
    )


def _advance(platform: Platform, lease: Lease[ScheduleRow], cycle: CycleRow) -> float:
    """Take the cycle's next step and record it. If that ends the cycle, send the webhook and delete its files."""
    if not cycle.training_file_id or (cycle.candidate and not cycle.evaluation_id):
        lease.extend(WRITE_FILE_SECONDS)
    try:
        changes = cycles.advance(platform, lease.row, cycle)
    except (ApiError, InvalidInputError) as error:
        if isinstance(error, ApiError) and error.status in (429, 503) and not lease.row.deleted_at:
            return WAIT_SECONDS  # a limit or an outage may pass, so the step is retried
        cycles.stop(platform, cycle)
        changes = {"status": "failed", "reason": error.message[:MAX_ERROR_CHARACTERS]}
    if not changes:
        return WATCH_SECONDS
    with lease.write() as (session, _):
        cycle = session.get_one(CycleRow, cycle.id).sqlmodel_update(changes)
        if cycle.status in (*cycles.DECIDED, "failed"):
            cycle.ended_at = time.time()
            cycle.settings = {}  # they may be large, and no quota counts them
            payload = cycle.model_dump(include={"id", "alias", "status", "reason", "candidate"})
            webhooks.emit(session, cycle.tenant_id, "schedule.cycle.ended", payload)
    if cycle.ended_at:
        for file_id in filter(None, [cycle.training_file_id, cycle.held_out_file_id]):
            with suppress(ApiError):  # a file that is still in use is left to expire
                files.delete_file(platform, cycle.tenant_id, file_id, jobs_using)
    return 0
