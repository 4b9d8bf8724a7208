"""The evaluation reconciler."""

import time

from sqlalchemy import delete
from sqlmodel import Session, col, select

from tunery.billing import caps
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.evaluations.comparisons import summarise
from tunery.evaluations.service import outcomes
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.schemas.attempts import Result
from tunery.schemas.evaluations import EvaluationSettings
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS, JobError
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.trainer_jobs.jobs.references import hold

WATCH_SECONDS = 0.5
MAX_RUNNING = 4  # and one for each tenant
LONGEST_SECONDS = 6 * 3600


def step(platform: Platform, lease: Lease[EvaluationRow]) -> float | None:
    with platform.db.read() as session:
        attempt = attempts.current(session, lease.row.id)
    if attempt:
        return _watch(platform, lease, attempt)
    with lease.write() as (session, row):
        if row.deleted_at:
            session.exec(delete(AnswersRow).where(col(AnswersRow.evaluation_id) == row.id))
            _finish(session, row, JobError(code="deleted", message="The evaluation was deleted."))
        elif row.status == "queued":
            running = session.exec(select(EvaluationRow.tenant_id).where(EvaluationRow.status == "running")).all()
            if row.tenant_id in running or len(running) >= MAX_RUNNING:
                return 2 * WATCH_SECONDS
            row.status = "running"
            attempts.begin(session, "evaluate", row.id, row.tenant_id)
            return 0
    return None


def _watch(platform: Platform, lease: Lease[EvaluationRow], attempt: AttemptRow) -> float:
    over = lease.row.deleted_at or time.time() - attempt.started_at > LONGEST_SECONDS
    stopped = Ending("stopped", f"it ran for {LONGEST_SECONDS // 3600} hours") if over else None
    with platform.db.read() as session:
        if capped := caps.refusal(session, lease.row.tenant_id, lease.row.key_id):
            stopped = Ending("stopped", f"it may spend no more. {capped.message.rstrip('.')}", capped.code)
    if not (ending := stopped or attempts.supervise(platform, lease, attempt, HARDWARE_PROFILES["cpu"])):
        return WATCH_SECONDS
    platform.compute.stop(attempt.id)
    results = _results(platform, lease.row) if lease.row.rows_done == lease.row.total_rows else None
    with lease.write() as (session, row):
        error = Result.model_validate(attempts.end(session, attempt.id, ending).result or {}).error
        row.status, row.results = "queued", results
        row.failures += ending.reason == "crashed" or (ending.reason == "finished" and row.rows_done != row.total_rows)
        if results or error:
            _finish(session, row, error)
        elif stopped or ending.code or row.failures > platform.settings.max_retries:
            _finish(
                session,
                row,
                JobError(code=ending.code or "workload_failed", message=f"It stopped because {ending.detail}."),
            )
    return 0


def _results(platform: Platform, row: EvaluationRow) -> list[dict[str, object]]:
    settings = EvaluationSettings(**row.settings)
    with platform.db.read() as session:
        by_model = outcomes(session, row)
    pairs = zip(settings.models, by_model, strict=True)
    return [summarise(model, own, by_model[0], list(settings.guard_rails)).model_dump() for model, own in pairs]


def _finish(session: Session, row: EvaluationRow, error: JobError | None) -> None:
    row.status = "failed" if error else "succeeded"
    row.error = error.model_dump() | {"message": error.message[:MAX_ERROR_CHARACTERS]} if error else None
    hold(session, row.id)
