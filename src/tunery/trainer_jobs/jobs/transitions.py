"""The job state machine: pure functions that decide a job's next status, above all when an attempt has ended.

An attempt is one run of the job's admission or training workload. `status.py` carries the decisions out.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tunery.core.attempts import Ending
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import (
    BASE_MODEL_FAILED,
    DATA_DAMAGED,
    INTERNAL_ERROR,
    INVALID_ADAPTER,
    REFUSED,
    Admission,
    Result,
)
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS, JobError
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.pools import losses

WORKLOAD_NAMES = {"admit": "The check", "train": "Training"}
# The errors that are not the tenant's fault, so the time since the last checkpoint is not billed.
UNBILLED_ERRORS = (
    "sandbox_unavailable",
    "out_of_memory",
    "does_not_fit",
    "gpu_unavailable",
    BASE_MODEL_FAILED,
    INVALID_ADAPTER,
    REFUSED,
    DATA_DAMAGED,
)
# How each value of `JobRow.paused_for` is explained. Any other value is the name of an alarm.
PAUSE_CAUSES = {
    "request": "",
    "review": " for review",
    "idle": " until it is sent a step",
    "budget": " by its budget",
    "monthly_cap": " by a monthly cap",
    "payment": " because payment is required",
    "storage": " because the storage quota is used up",
}
# What each method can change to use less memory.
MEMORY_REMEDIES = {
    "reinforcement": "Lower max_completion_tokens, group_size or batch_size",
    "supervised": "Lower batch_size, shorten the conversations",
    "external": "Send fewer or shorter episodes in a step",
}
ADVICE = {
    "timeout": "Fork it from its last checkpoint.",
    INTERNAL_ERROR: "That happened twice at the same place, so the job ends here. The operator's log has the details.",
}


@dataclass(frozen=True)
class Transition:
    """A job's next status, with the message for its event log."""

    status: Literal["validating_files", "queued", "paused", "succeeded", "failed", "cancelled"]
    message: str
    error: JobError | None = None
    billed: bool = False  # whether the tenant pays for the time since the last checkpoint
    retry: bool = False
    total_steps: int | None = None  # set when admission has passed
    warning: str | None = None
    too_large_to_share: bool = False  # whether the job needs a replica to itself from now on


CANCELLED = Transition("cancelled", "The job was cancelled.", billed=True)
RESUMED = Transition("queued", "The job was resumed.")


def paused(job: JobRow, step: int) -> Transition:
    cause = PAUSE_CAUSES.get(job.paused_for or "", f" by the alarm {job.paused_for}")
    return Transition("paused", f"At step {step} the job is paused{cause}, and is not being billed.", billed=True)


def failure(code: str, message: str, param: str | None = None, billed: bool = False) -> Transition:
    return Transition("failed", message, JobError(code=code, message=message, param=param), billed)


def after_attempt(
    job: JobRow,
    attempt: AttemptRow,
    ending: Ending,
    checkpoint_step: int,
    max_retries: int,
    replica: AttemptRow | None = None,
) -> Transition:
    """Decide what becomes of a job whose attempt has ended.

    `checkpoint_step` is its last committed step, or 0. `replica` is the training pool's replica that it was placed on.
    """
    if job.cancel_requested_at:
        return CANCELLED
    again = f"It will resume from step {checkpoint_step}." if checkpoint_step else "It will start again."
    if replica and checkpoint_step != job.total_steps:
        own_error = Result.model_validate(attempt.result or {}).error
        pools_code = ending.code if replica.ended_at else None
        if not replica.sole_job_id and (own_error.code if own_error else pools_code) in losses.MEMORY_ERRORS:
            message = (
                "The job needs more memory or disk than it can have beside others, "
                f"so it gets a machine to itself. {again}"
            )
            return Transition("queued", message, retry=True, too_large_to_share=True)
        if attempt.result is None and (error := losses.error_of_jobs(replica)):
            return failure(error.code, error.message[:MAX_ERROR_CHARACTERS], error.param)
    if attempt.result is not None and not (attempt.result.get("preempted") or attempt.result.get("crash")):
        result = Result.model_validate(attempt.result)
        if error := result.error:
            billed = error.code not in UNBILLED_ERRORS
            return failure(error.code, error.message[:MAX_ERROR_CHARACTERS], error.param, billed)
        if attempt.kind == "admit" and result.admission:
            return _admitted(job, result.admission)
        if result.paused and attempt.kind == "train":
            return paused(job, checkpoint_step) if job.paused_for else replace(RESUMED, billed=True)
        ending = Ending("crashed", "it ended before its work was done")
    # With the last checkpoint committed, nothing is left to retry, however the workload ended.
    if checkpoint_step == job.total_steps:
        return Transition("succeeded", "The job succeeded.")
    if ending.reason == "stopped":
        return failure("timeout", ending.detail, billed=True)
    stopped = f"{WORKLOAD_NAMES[attempt.kind]} stopped because {ending.detail.rstrip('.')}."
    failures = job.failures + 1 if ending.reason == "crashed" else 0  # an interruption is always retried
    if code := ending.failure_code(failures, max_retries):
        out_of_retries = f"That was try {failures}, so the job ends here."
        advice = ADVICE.get(code, "Ask the operator." if ending.code else out_of_retries)
        if code == "out_of_memory":
            advice = f"{MEMORY_REMEDIES[job.method]}, or ask the operator for more memory."
        return failure(code, f"{stopped} {advice}")
    return Transition("queued" if attempt.kind == "train" else "validating_files", f"{stopped} {again}", retry=True)


def _admitted(job: JobRow, admission: Admission) -> Transition:
    """Queue a job for training, now that admission has counted its rows."""
    rows = admission.training_rows
    overlap = admission.overlap
    hyperparameters = Hyperparameters(**job.hyperparameters)
    if problem := hyperparameters.too_many_steps(rows):
        return failure("invalid_input", problem, "n_epochs")
    steps = hyperparameters.steps_for(rows)
    if job.method == "external":
        return Transition("queued", "The base model is ready.", total_steps=steps)
    checked = "The files" if job.method == "supervised" else "The files and the grader"
    validation = admission.shape and admission.shape.validation
    held_out = f"{validation.rows:,} validation row(s), " if validation else ""
    message = f"{checked} are in order: {rows:,} training row(s), {held_out}{steps:,} step(s)."
    warning = (
        f"{len(overlap):,} validation row(s) also occur in training, so validation scores will be too high. "
        f"Remove them from one file: {', '.join(overlap[:10]):.300}{', ...' * (len(overlap) > 10)}."
    )
    return Transition("queued", message, total_steps=steps, warning=warning if overlap else None)
