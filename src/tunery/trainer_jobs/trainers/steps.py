"""The queue of a trainer's steps. A step is a batch of scored episodes that the tenant submits for training.

The job's runner takes the pending steps in order. Each succeeds in the same transaction that commits its checkpoint, so
a crash can neither lose a step nor apply it twice.
"""

import re
import time
from collections.abc import Sequence

from sqlalchemy import delete, func
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts, idempotency, record_sizes
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.schemas.hyperparameters import TRAINER_ALARMS, Hyperparameters
from tunery.schemas.trainers import StepRequest, TrainerStep
from tunery.serving.adapters.tables import AdapterRow, TrainerRow
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.jobs import budgets, queue
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.trainers.tables import StepContentRow, StepRow

MAX_PENDING = 4


def submit(
    platform: Platform, caller: Caller, trainer_id: str, request: StepRequest, request_key: idempotency.RequestKey
) -> TrainerStep:
    """Check a step and add it to the trainer's queue, waking the trainer if it is idle."""
    tenant_id = caller.tenant_id
    step_id = new_id("step-")
    content = request.model_dump_json()
    request_hash = digest(trainer_id + content)
    turns = [turn for group in request.groups for episode in group for turn in episode.turns]
    longest = max(len(turn.prompt_token_ids) + len(turn.token_ids) for turn in turns)
    sampled_at = {turn.trainer_step for turn in turns}
    with platform.db.write() as session:
        earlier = idempotency.replay(
            session, StepRow, tenant_id, request_key, request_hash, step_id, is_usable=lambda step: not step.error
        )
        if earlier:
            return _describe(earlier)
        trainer = get_owned(session, TrainerRow, tenant_id, trainer_id)
        job = session.get_one(JobRow, trainer.job_id)
        pending = len(_pending(session, job))
        if job.finished_at or job.cancel_requested_at:
            raise ApiError(
                400, "The trainer's job has ended. Create a new trainer from its checkpoint.", code="finished"
            )
        entry = catalog.get(session, job.base_model_id)
        caller.require_base_model(entry.id)
        if longest > entry.context_length:
            raise ApiError(
                400, f"groups: a turn is longer than the model's context of {entry.context_length} tokens.", "groups"
            )
        plan = capacity.plan_job(platform.settings, entry, Hyperparameters(**job.hyperparameters), "external")
        if plan and longest > plan.context_length:
            sizes = f"a turn has {longest:,} tokens, and the trainer has memory for {plan.context_length:,}"
            raise ApiError(400, f"groups: {sizes}. Shorten it.", "groups", "does_not_fit")
        if pending >= MAX_PENDING:
            raise ApiError(
                429,
                f"The trainer has {MAX_PENDING} steps waiting. Try again when one has finished.",
                code="too_many_steps",
            )
        if problem := staleness_problem(
            sampled_at, checkpoints.committed_step(session, job), pending, trainer.max_staleness
        ):
            raise ApiError(409, f"groups: {problem}", "groups", "stale_episodes")
        if job.paused_for == "request":
            raise ApiError(409, f"The trainer is paused. To go on, run: tunery jobs resume {job.id}", code="paused")
        if job.paused_for in TRAINER_ALARMS:
            raise ApiError(
                409, f"The trainer is paused by the alarm {job.paused_for}. {_after_alarm(job)}", code="paused"
            )
        if budgets.assign_payer(session, job, caller) and pending:
            message = "The trainer has steps waiting that another key pays for. Try again when they have finished."
            raise ApiError(429, message, code="too_many_steps")
        if error := budgets.refusal(session, job, attempts.current(session, job.id)):
            raise error
        row = StepRow(id=step_id, tenant_id=tenant_id, job_id=job.id)
        session.add(row)
        session.flush()
        session.add(StepContentRow(step_id=step_id, job_id=job.id, content=content))
        record_sizes.add(session, "jobs", job, record_sizes.size_of(row) + len(content))
        job.paused_for = None
        wake(job)
        return _describe(row)


def staleness_problem(sampled_at: set[int | None], current_step: int, pending: int, max_staleness: int) -> str | None:
    """Return the reason that turns sampled at these steps cannot be trained on, or None if they can.

    The turns will be trained on after the pending steps, so those count towards their age. A turn that does not say
    which step sampled it counts as one step behind.
    """
    newest = max(step or 0 for step in sampled_at)
    if newest > current_step:
        return (
            f"a turn is from step {newest}, and the trainer is at step {current_step}. "
            "Was it sampled from another trainer?"
        )
    behind = max(1 if step is None else current_step + pending - step for step in sampled_at)
    if behind > max_staleness:
        return f"a turn would be {behind} step(s) behind, and max_staleness is {max_staleness}. Sample it again."
    return None


def get_step(platform: Platform, tenant_id: str, step_id: str) -> TrainerStep:
    with platform.db.read() as session:
        return _describe(get_owned(session, StepRow, tenant_id, step_id))


def next_request_json(session: Session, job: JobRow) -> str | None:
    """Return the request of the oldest pending step, as JSON, or None if no step is pending."""
    pending = _pending(session, job)
    if not pending:
        return None
    content = session.get_one(StepContentRow, pending[0].id).content
    runner = attempts.current(session, job.id)
    # The previous release's runner, which is on no replica, would refuse this field.
    return content if runner and runner.replica_id else re.sub(r',"finish_reason":"\w+"', "", content)


def complete(session: Session, job: JobRow, checkpoint: AdapterRow, metrics: dict[str, float]) -> None:
    """Mark the oldest pending step as succeeded, with the checkpoint that it produced."""
    pending = _pending(session, job)
    if not pending:
        raise ApiError(409, "The trainer has no step waiting.")
    row = pending[0]
    row.step = checkpoint.step
    row.model = checkpoint.model
    row.metrics = metrics
    _end(session, job, row, "succeeded")
    trainer_of(session, job).stepped_at = time.time()


def fail_pending(session: Session, job: JobRow, reason: str) -> None:
    """Fail every pending step, with `reason` as its error."""
    goes_on = not job.cancel_requested_at
    for row in _pending(session, job):
        row.error = f"{reason} {_after_alarm(job)}" if job.paused_for in TRAINER_ALARMS and goes_on else reason
        _end(session, job, row, "failed")


def is_idle(session: Session, job: JobRow) -> bool:
    """Return whether the trainer should pause, and so give up its slot (its place among the running jobs).

    A trainer with no pending step pauses `idle_seconds` after its last step, or sooner if another job has been queued
    for that long and could use the slot.
    """
    trainer = trainer_of(session, job)
    cutoff = time.time() - trainer.idle_seconds
    long_queued = select(JobRow.id).where(JobRow.status == "queued", col(JobRow.waiting_since) < cutoff)
    could_use_slot = queue.could_use_slot_of(job.tenant_id)
    return not _pending(session, job) and (
        trainer.stepped_at < cutoff or session.exec(long_queued.where(could_use_slot).limit(1)).first() is not None
    )


def trainer_of(session: Session, job: JobRow) -> TrainerRow:
    return session.exec(select(TrainerRow).where(TrainerRow.job_id == job.id)).one()


def _after_alarm(job: JobRow) -> str:
    return (
        f"To see why, run: tunery jobs rollouts {job.id} --alarm {job.paused_for}\n"
        f"To go on, run: tunery jobs resume {job.id} --no-wait"
    )


def _pending(session: Session, job: JobRow) -> Sequence[StepRow]:
    """Return the job's pending steps, oldest first."""
    query = select(StepRow).where(StepRow.job_id == job.id, StepRow.status == "pending")
    return session.exec(query.order_by(col(StepRow.created_at), col(StepRow.id))).all()


def _end(session: Session, job: JobRow, row: StepRow, status: str) -> None:
    row.status = status
    of_step = col(StepContentRow.step_id) == row.id
    length = session.exec(select(func.length(StepContentRow.content)).where(of_step)).first() or 0
    record_sizes.add(session, "jobs", job, -length)
    session.exec(delete(StepContentRow).where(of_step))


def _describe(row: StepRow) -> TrainerStep:
    fields = row.model_dump(include={"id", "status", "step", "model", "error"})
    return TrainerStep(**fields, created_at=int(row.created_at), metrics=row.metrics or {})
