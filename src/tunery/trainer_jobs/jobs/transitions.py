"""The job state machine: what follows when an attempt ends."""

from dataclasses import dataclass, replace
from typing import Literal

from tunery.core.attempts import Ending
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import Admission, Result
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS, JobError
from tunery.trainer_jobs.jobs.tables import JobRow

WORKLOAD = {"admit": "The check", "train": "Training"}
UNBILLED = ("sandbox_unavailable", "out_of_memory", "does_not_fit", "gpu_unavailable")
CAUSES = {
    "request": "",
    "review": " for review",
    "idle": " until it is sent a step",
    "budget": " by its budget",
    "monthly_cap": " by a monthly cap",
    "payment": " for want of payment",
}
ADVICE = {
    "out_of_memory": "Lower max_completion_tokens, group_size or batch_size, or ask the operator for more memory.",
    "timeout": "Fork it from its last checkpoint.",
}


@dataclass(frozen=True)
class Transition:
    status: Literal["validating_files", "queued", "paused", "succeeded", "failed", "cancelled"]
    message: str
    error: JobError | None = None
    billed: bool = False  # whether the time since the last checkpoint is the tenant's to pay
    retry: bool = False
    total_steps: int | None = None
    warning: str | None = None


CANCELLED = Transition("cancelled", "The job was cancelled.", billed=True)


RESUMED = Transition("queued", "The job was resumed.")


def paused(job: JobRow, step: int) -> Transition:
    cause = CAUSES.get(job.paused_for or "", f" by the alarm {job.paused_for}")
    return Transition("paused", f"At step {step} the job is paused{cause}, and is not being billed.", billed=True)


def failure(code: str, message: str, param: str | None = None, billed: bool = False) -> Transition:
    return Transition("failed", message, JobError(code=code, message=message, param=param), billed)


def after_attempt(
    job: JobRow, attempt: AttemptRow, ending: Ending, checkpoint_step: int, max_retries: int
) -> Transition:
    if job.cancel_requested_at:
        return CANCELLED
    if attempt.result is not None and not attempt.result.get("preempted"):
        result = Result.model_validate(attempt.result)
        if error := result.error:
            return failure(error.code, error.message[:MAX_ERROR_CHARACTERS], error.param, error.code not in UNBILLED)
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
    what = f"{WORKLOAD[attempt.kind]} stopped because {ending.detail.rstrip('.')}."
    if ending.code:
        return failure(ending.code, f"{what} {ADVICE.get(ending.code, 'Ask the operator.')}")
    crashed = ending.reason == "crashed"
    if crashed and job.failures >= max_retries:
        return failure("workload_failed", f"{what} That was try {job.failures + 1}, so the job ends here.")
    again = f"It will resume from step {checkpoint_step}." if checkpoint_step else "It will start again."
    return Transition("queued" if attempt.kind == "train" else "validating_files", f"{what} {again}", retry=True)


def _admitted(job: JobRow, admission: Admission) -> Transition:
    rows, overlap = admission.training_rows, admission.overlap
    if problem := (settings := Hyperparameters(**job.hyperparameters)).too_many_steps(rows):
        return failure("invalid_input", problem, "n_epochs")
    steps = settings.steps_for(rows)
    if job.method == "external":
        return Transition("queued", "The base model is ready.", total_steps=steps)
    checked = "The files" if job.method == "supervised" else "The files and the grader"
    message = f"{checked} are in order: {rows:,} training row(s), {steps:,} step(s)."
    warning = (
        f"{len(overlap):,} validation row(s) also occur in training, so validation will flatter the model. "
        f"Remove them from one file: {', '.join(overlap[:10]):.300}{', ...' * (len(overlap) > 10)}."
    )
    return Transition("queued", message, total_steps=steps, warning=warning if overlap else None)
