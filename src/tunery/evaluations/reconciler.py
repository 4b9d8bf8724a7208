"""The evaluation reconciler: starts each queued evaluation when there is room, and supervises its workload."""

import time

from sqlalchemy import delete
from sqlmodel import select

from tunery.accounts.storage_refusal import storage_error
from tunery.billing import caps
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.workloads.supervision import supervise
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.evaluations.workload import EVALUATION, finish, finish_stopped
from tunery.schemas.jobs import JobError

WATCH_SECONDS = 0.5
MAX_RUNNING = 4  # over all tenants; each tenant runs one at a time
LONGEST_SECONDS = 6 * 3600


def step(platform: Platform, lease: Lease[EvaluationRow]) -> float | None:
    """Supervise the evaluation's workload if it has one. Otherwise start it, or end a stopped or deleted one."""
    with platform.db.read() as session:
        attempt = attempts.current(session, lease.row.id)
        refusal = attempt and caps.spending_error(session, lease.row.tenant_id, lease.row.key_id)
        no_room = attempt and storage_error(session, lease.row.tenant_id)
    if attempt:
        stop = None
        if lease.row.error:
            stop = Ending("stopped", "it was asked to")
        elif refusal:
            stop = Ending("stopped", f"it may spend no more. {refusal.message.rstrip('.')}", refusal.code)
        elif no_room:
            stop = Ending("stopped", f"its answers cannot be stored. {no_room.message.rstrip('.')}", no_room.code)
        elif lease.row.deleted_at or time.time() - attempt.started_at > LONGEST_SECONDS:
            stop = Ending("stopped", f"it ran for {LONGEST_SECONDS // 3600} hours")  # if deleted, this is never shown
        return 0 if supervise(platform, EVALUATION, lease, attempt, stop) else WATCH_SECONDS
    if lease.row.status == "queued" and lease.row.error and not lease.row.deleted_at:
        finish_stopped(platform, lease)
    with lease.write() as (session, row):
        if row.deleted_at:
            session.exec(delete(AnswersRow).filter_by(evaluation_id=row.id))
            finish(session, row, JobError(code="deleted", message="The evaluation was deleted."))
            row.settings = {}
            row.results = None
        elif row.status == "queued" and not row.error:
            busy_tenants = session.exec(select(EvaluationRow.tenant_id).filter_by(status="running")).all()
            if row.tenant_id in busy_tenants or len(busy_tenants) >= MAX_RUNNING:
                return 2 * WATCH_SECONDS
            row.status = "running"
            attempts.begin(session, "evaluate", row.id, row.tenant_id)
            return 0
    return None
