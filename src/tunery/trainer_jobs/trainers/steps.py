"""A trainer's steps. They wait in order, and each ends in the transaction that commits its checkpoint."""

import time
from collections.abc import Sequence

from sqlalchemy import delete, or_
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts, idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.trainers import StepRequest, TrainerStep
from tunery.serving.adapters.tables import AdapterRow, TrainerRow
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.jobs import budgets, queue
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.trainers.tables import StepContentRow, StepRow

MAX_PENDING = 4


def submit(
    platform: Platform, caller: Caller, trainer_id: str, request: StepRequest, idempotency_key: str | None
) -> TrainerStep:
    tenant_id, step_id, content = caller.tenant_id, new_id("step-"), request.model_dump_json()
    request_hash, turns = digest(trainer_id + content), [t for g in request.groups for each in g for t in each.turns]
    longest, versions = max(len(t.prompt_token_ids) + len(t.token_ids) for t in turns), {t.trainer_step for t in turns}
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, StepRow, tenant_id, idempotency_key, request_hash, step_id):
            return _describe(earlier)
        trainer = get_owned(session, TrainerRow, tenant_id, trainer_id)
        job, waiting = session.get_one(JobRow, trainer.job_id), len(_pending(session, trainer.job_id))
        if job.finished_at or job.cancel_requested_at:
            raise ApiError(400, "The trainer's job has ended. Start another from its checkpoint.", code="finished")
        caller.require_base((entry := catalog.get(session, job.base_model_id)).id)
        if longest > entry.context_length:
            raise ApiError(400, f"groups: a turn has more than the context of {entry.context_length} tokens.", "groups")
        plan = capacity.plan_job(platform.settings, entry, Hyperparameters(**job.hyperparameters), "external")
        if plan and longest > plan.context_length:
            sizes = f"a turn has {longest:,} tokens, and the trainer has memory for {plan.context_length:,}"
            raise ApiError(400, f"groups: {sizes}. Shorten it.", "groups", "does_not_fit")
        if waiting >= MAX_PENDING:
            raise ApiError(429, f"The trainer has {MAX_PENDING} steps waiting. Let one finish.", code="too_many_steps")
        if problem := staleness(versions, checkpoints.committed_step(session, job), waiting, trainer.max_staleness):
            raise ApiError(409, f"groups: {problem}", "groups", "stale_episodes")
        if job.paused_for == "request":
            raise ApiError(409, f"The trainer is paused. To go on, run: tunery jobs resume {job.id}", code="paused")
        if error := budgets.refusal(session, job, attempts.current(session, job.id)):
            raise error
        session.add(row := StepRow(id=step_id, tenant_id=tenant_id, job_id=job.id))
        session.flush()
        session.add(StepContentRow(step_id=step_id, job_id=job.id, content=content))
        job.paused_for = None
        wake(job)
        return _describe(row)


def staleness(versions: set[int | None], latest: int, waiting: int, most: int) -> str | None:
    """Why turns sampled at these steps cannot be trained on once the waiting steps are done, if they cannot."""
    if (newest := max(each or 0 for each in versions)) > latest:
        return f"a turn is from step {newest}, and the trainer is at step {latest}. Was it sampled from another?"
    if (behind := max(1 if each is None else latest + waiting - each for each in versions)) > most:
        return f"a turn would be {behind} step(s) behind, and max_staleness is {most}. Sample it again."
    return None


def get_step(platform: Platform, tenant_id: str, step_id: str) -> TrainerStep:
    with platform.db.read() as session:
        return _describe(get_owned(session, StepRow, tenant_id, step_id))


def next_content(session: Session, job: JobRow) -> str | None:
    return next((session.get_one(StepContentRow, row.id).content for row in _pending(session, job.id)), None)


def complete(session: Session, job: JobRow, checkpoint: AdapterRow, metrics: dict[str, float]) -> None:
    if not (waiting := _pending(session, job.id)):
        raise ApiError(409, "The trainer has no step waiting.")
    waiting[0].step, waiting[0].model, waiting[0].metrics = checkpoint.step, checkpoint.model, metrics
    _end(session, waiting[0], "succeeded")
    trainer_of(session, job).stepped_at = time.time()


def abandon(session: Session, job: JobRow, reason: str) -> None:
    for row in _pending(session, job.id):
        row.error = reason
        _end(session, row, "failed")


def is_idle(session: Session, job: JobRow) -> bool:
    """A trainer with nothing to do also gives its slot up to a job that has waited as long as it may idle."""
    trainer = trainer_of(session, job)
    since = time.time() - trainer.idle_seconds
    queued = select(JobRow.id).where(JobRow.status == "queued", col(JobRow.waiting_since) < since)
    # Another tenant's job that waits on that tenant's own limit would gain nothing.
    held_up = or_(col(JobRow.tenant_id) == job.tenant_id, col(JobRow.waiting_for).startswith(queue.FOR_CAPACITY))
    return not _pending(session, job.id) and (
        trainer.stepped_at < since or session.exec(queued.where(held_up).limit(1)).first() is not None
    )


def trainer_of(session: Session, job: JobRow) -> TrainerRow:
    return session.exec(select(TrainerRow).where(TrainerRow.job_id == job.id)).one()


def _pending(session: Session, job_id: str) -> Sequence[StepRow]:
    query = select(StepRow).where(StepRow.job_id == job_id, StepRow.status == "pending")
    return session.exec(query.order_by(col(StepRow.created_at), col(StepRow.id))).all()


def _end(session: Session, row: StepRow, status: str) -> None:
    row.status = status
    session.exec(delete(StepContentRow).where(col(StepContentRow.step_id) == row.id))


def _describe(row: StepRow) -> TrainerStep:
    fields = row.model_dump(include={"id", "status", "step", "model", "error"})
    return TrainerStep(**fields, created_at=int(row.created_at), metrics=row.metrics or {})
