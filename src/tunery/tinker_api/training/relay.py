"""Hands a model's log to its runner, and turns the runner's outcomes into results, checkpoints and charges.

An outcome is recorded in one transaction, so a result is delivered exactly when its work is billed.
"""

import time
from dataclasses import replace
from typing import IO, Any

import numpy
from sqlmodel import Session

from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import Spec, WorkloadKind
from tunery.schemas.attempts import CHECKPOINT_FILES, EventReport
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_operations import Scored, Stepped
from tunery.schemas.tinker_relay import Outcome, StateUpload
from tunery.tinker_api.checkpoints import paths, saving
from tunery.tinker_api.futures import service as futures
from tunery.tinker_api.training.log import Log
from tunery.tinker_api.training.tables import ModelRow, OperationRow
from tunery.tinker_api.wire.forward_backward import write_output
from tunery.trainer_jobs.checkpoints.tables import SavedStateRow
from tunery.trainer_jobs.jobs import events, metering
from tunery.trainer_jobs.jobs.tables import HoldRow, JobRow
from tunery.trainer_jobs.pools.shares import is_by_share


def with_tinker_models(training: WorkloadKind[JobRow]) -> WorkloadKind[JobRow]:
    """Return the training workload's kind, extended by what the runner of a Tinker model may read and write."""

    def spec(platform: Platform, session: Session, job: JobRow, attempt: AttemptRow) -> Spec:
        plain = training.spec(platform, session, job, attempt)
        if not job.tinker_model_id:
            return plain
        return plain.model_copy(update={"tinker_layers": session.get_one(ModelRow, job.tinker_model_id).layers})

    def input_key(session: Session, job: JobRow, name: str) -> str | None:
        if not job.tinker_model_id:
            return training.input_key(session, job, name)
        state_id, _, file = name.partition("/")
        if file not in CHECKPOINT_FILES or session.get(HoldRow, (job.id, state_id)) is None:
            return None
        return session.get_one(SavedStateRow, state_id).blob_prefix + file

    def store_output(platform: Platform, attempt: AttemptRow, number: int, name: str, content: IO[bytes]) -> None:
        with platform.db.read() as session:
            job = session.get_one(JobRow, attempt.owner_id)
        if not job.tinker_model_id:
            return training.store_output(platform, attempt, number, name, content)
        return saving.store_upload(platform, job, attempt, number, name, content)

    return replace(training, spec=spec, input_key=input_key, store_output=store_output)


def next_entry(platform: Platform, attempt: AttemptRow, after: int) -> str | None:
    with platform.db.read() as session:
        return _log_of(session, attempt).entry_after(after)


def record_outcome(platform: Platform, attempt: AttemptRow, outcome: Outcome) -> str:
    """End an operation and its future, and bill the work so far. Return the future's id."""
    upload = None
    error = outcome.error
    with platform.db.read() as session:
        log = _log_of(session, attempt)
        future_id = log.future_id(outcome.number)
        row = _running(log, outcome.number)
    if row and outcome.upload:
        try:
            upload = saving.check_upload(platform, log.job, attempt, outcome.upload, row.kind == "save_state")
        except InvalidInputError as problem:  # as when a step has made the weights overflow
            error = f"The weights cannot be saved. {problem.message} Go back to an earlier state."
    with platform.db.write() as session:
        live = attempts.live(session, attempt.id, attempt.token_hash)
        log = _log_of(session, live)
        row = _running(log, outcome.number)
        if not row:
            return future_id  # the runner is repeating a request whose reply was lost
        _bill(log, live, outcome.seconds)
        if error is None:
            try:
                futures.resolve(session, future_id, _apply(log, row, outcome, upload))
            except saving.NameTakenError as problem:  # by a request that was still waiting when this one came
                error = problem.message
        if error is not None:
            futures.fail(session, future_id, f"{row.kind} failed: {error}")
            events.record(
                session, log.job, EventReport(key="failed", message=f"A request failed: {error}", level="warn")
            )
        kind = row.kind
        details = row.details
        log.end(row, succeeded=error is None)
        if kind == "load" and error is None:
            log.resume_from(details["state_id"], details["with_optimizer"])
        if kind in ("optim_step", "load"):
            log.model.step_loss = log.model.step_tokens = 0
    return future_id


def record_checkpoint(platform: Platform, attempt: AttemptRow, state: StateUpload) -> None:
    """Make the state that the runner has saved of its own accord the one that a new runner starts from."""
    with platform.db.read() as session:
        job = _log_of(session, attempt).job
    try:
        upload = saving.check_upload(platform, job, attempt, state.upload, with_optimizer=True, as_model=False)
    except InvalidInputError as problem:
        raise ApiError(400, problem.message) from None
    with platform.db.write() as session:
        log = _log_of(session, attempts.live(session, attempt.id, attempt.token_hash))
        log.resume_from(saving.add_state(session, log.job, upload).id)


def _log_of(session: Session, attempt: AttemptRow) -> Log:
    job = session.get(JobRow, attempt.owner_id) if attempt.kind == "train" else None
    if not (job and job.tinker_model_id):
        raise ApiError(403, "Only the runner of a Tinker model may call this.")
    return Log(session, session.get_one(ModelRow, job.tinker_model_id), job)


def _bill(log: Log, attempt: AttemptRow, seconds: float) -> None:
    """Bill an operation's share of a pool's time in whole seconds, or else a machine of the job's own up to now."""
    if not is_by_share(attempt):
        metering.bill_training(log.session, log.job, attempt)
        return
    whole, log.model.unbilled_seconds = divmod(log.model.unbilled_seconds + seconds, 1)
    # However much a runner reports, it cannot have had more time than it has run for.
    until = min(attempt.billed_seconds + whole, time.time() - attempt.created_at + 1)
    metering.bill_until(log.session, log.job, attempt, until)


def _running(log: Log, number: int) -> OperationRow | None:
    return log.get(number) if number == log.model.next_number else None


def _apply(log: Log, row: OperationRow, outcome: Outcome, upload: saving.Upload | None) -> bytes | dict[str, Any]:
    """Record what an operation did, and return its result for the client."""
    match row.kind, outcome.result:
        case "forward" | "forward_backward", Scored() as scored:
            return _scored(log, row, scored)
        case "optim_step", Stepped() as stepped:
            _record_step(log, row, stepped)
            return {"metrics": {"unclipped_grad_l2:mean": stepped.gradient_norm}}
        case "load", None:
            events.say(log.session, log.job, f"Loaded {row.details['path']}.")
            return {"type": "load_weights", "path": row.details["path"], "model_id": log.model.id}
        case "save_state" | "save_for_sampler", None if upload:
            wanted = saving.Wanted(**row.details)
            saved = saving.register(log.session, log.model, log.job, wanted, upload)
            if saved.state_id:
                log.resume_from(saved.state_id)
            return {"path": saved.name and paths.path_of(saved), "sampling_session_id": wanted.sampler_id}
    raise ApiError(400, f"That is not the outcome of a {row.kind}.")


def _scored(log: Log, row: OperationRow, scored: Scored) -> bytes:
    shapes = row.details["shapes"]
    if row.kind == "forward_backward":
        tokens = sum(shape[0] for shape in shapes)
        log.model.step_loss += scored.loss
        log.model.step_tokens += tokens
        log.job.trained_tokens = (log.job.trained_tokens or 0) + tokens
    outputs = [{"logprobs": numpy.reshape(each, shape)} for each, shape in zip(scored.logprobs, shapes, strict=True)]
    return write_output(outputs, {"loss:sum": scored.loss})


def _record_step(log: Log, row: OperationRow, stepped: Stepped) -> None:
    """Count a step, and add its metrics to the job's events."""
    job = log.job
    model = log.model
    job.step += 1
    job.total_steps = max(job.total_steps or 0, job.step + 1)  # only the client decides when the job is done
    data = {
        "step": job.step,
        "total_steps": job.total_steps,
        "train_loss": model.step_loss,
        "gradient_norm": stepped.gradient_norm,
        "learning_rate": row.details["learning_rate"],
        "train_tokens": model.step_tokens,
    }
    message = f"Step {job.step}: loss {model.step_loss:.4g} over {model.step_tokens:,} tokens"
    events.record(log.session, job, EventReport(key=f"metrics-{job.step}", type="metrics", message=message, data=data))
