"""The SDK's operations on fine-tuning jobs."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Literal, TypedDict, Unpack

from tunery.schemas.estimates import Estimate
from tunery.schemas.files import File
from tunery.schemas.hyperparameters import Alarm
from tunery.schemas.jobs import Checkpoint, Event, GraderVersion, Job, MethodType
from tunery.sdk.environments import EnvironmentLike
from tunery.sdk.errors import APIError, JobFailedError, TuneryError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import sendable
from tunery.sdk.helpers.progress import JobProgress
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.job_bodies import Task, job_body
from tunery.sdk.transport.plans import POLL_SECONDS, Callback, Pause, Plan, Request, fetch, fetch_all, path_of

OUTAGE_SECONDS = 60.0


class HyperparameterOptions(TypedDict, total=False):
    """`tunery.schemas.hyperparameters.Hyperparameters` gives each one's meaning and range."""

    batch_size: int
    group_size: int
    n_epochs: int
    max_steps: int
    learning_rate: float
    learning_rate_multiplier: float
    max_completion_tokens: int
    temperature: float
    lora_rank: int
    lora_alpha: int
    kl_coef: float
    recipe: str
    sampling_rounds: int
    overlong_tokens: int
    mask_truncated: bool
    updates_per_step: int
    thinking: bool
    eval_interval: int
    keep_checkpoints: int
    review_every: int | None
    pause_on_alarm: bool | list[Alarm]
    grader_timeout_seconds: float
    grader_error_score: float | Literal["skip"]


def create_job(
    *,
    model: str,
    data: Rows | File | None = None,
    grader: GraderLike | None = None,
    method: MethodType = "reinforcement",
    tasks: Sequence[Task] | None = None,
    validation: Rows | File | None = None,
    suffix: str | None = None,
    seed: int | None = None,
    metadata: Mapping[str, str] | None = None,
    evaluation_grader: GraderLike | None = None,
    columns: ColumnNames | None = None,
    environment: EnvironmentLike | None = None,
    budget_micros: int | None = None,
    **hyperparameters: Unpack[HyperparameterOptions],
) -> Plan[Job]:
    """Start a job. `data` and `validation` are each a path, a list of rows, an uploaded file or its id."""
    uploads = Uploads(columns)
    own = Task(
        "",
        data=data,
        grader=grader,
        validation=validation,
        evaluation_grader=evaluation_grader,
        environment=environment,
    )

    def create() -> Plan[Job]:
        body = yield from job_body(uploads, model, method, own, tasks, hyperparameters)
        body |= {
            "suffix": suffix,
            "seed": seed,
            "metadata": dict(metadata) if metadata else None,
            "budget_micros": budget_micros,
        }
        return (yield from fetch(Job, Request("POST", "/fine_tuning/jobs", json=body, creates=True)))

    return (yield from uploads.undone_if_refused(create()))


def estimate_job(
    *,
    model: str,
    data: Rows | File | None = None,
    grader: GraderLike | None = None,
    method: MethodType = "reinforcement",
    tasks: Sequence[Task] | None = None,
    validation: Rows | File | None = None,
    evaluation_grader: GraderLike | None = None,
    columns: ColumnNames | None = None,
    environment: EnvironmentLike | None = None,
    **hyperparameters: Unpack[HyperparameterOptions],
) -> Plan[Estimate]:
    """The time and cost of the job that `create` would start. What it uploads is deleted again."""
    uploads = Uploads(columns)
    own = Task(
        "",
        data=data,
        grader=grader,
        validation=validation,
        evaluation_grader=evaluation_grader,
        environment=environment,
    )

    def estimate() -> Plan[Estimate]:
        body = yield from job_body(uploads, model, method, own, tasks, hyperparameters)
        return (yield from fetch(Estimate, Request("POST", "/fine_tuning/estimates", json=body)))

    found = yield from uploads.undone_if_refused(estimate())
    yield from uploads.undo()
    return found


def set_budget(job: Job | str, budget_micros: int | None) -> Plan[Job]:
    """None removes it. A job that its budget has paused must then be resumed."""
    return fetch(Job, Request("PATCH", job_path(job), json={"budget_micros": budget_micros}))


def pause_job(job: Job | str) -> Plan[Job]:
    """The job finishes its step, makes a checkpoint, and frees its compute."""
    return fetch(Job, Request("POST", job_path(job, "pause")))


def resume_job(job: Job | str, *, grader: GraderLike | None = None, task: str | None = None) -> Plan[Job]:
    """Go on from where it paused, with `grader` from the next step if one is given."""
    body = {"grader": (yield from sendable(grader)), "task": task}
    return (yield from fetch(Job, Request("POST", job_path(job, "resume"), json=body)))


def fork_job(
    job: Job | str,
    *,
    step: int | None = None,
    grader: GraderLike | None = None,
    task: str | None = None,
    suffix: str | None = None,
    budget_micros: int | None = None,
    **hyperparameters: Unpack[HyperparameterOptions],
) -> Plan[Job]:
    """Start a new job from a checkpoint, by default the last. What is left out is as in `job`."""
    body = {
        "step": step,
        "grader": (yield from sendable(grader)),
        "task": task,
        "suffix": suffix,
        "hyperparameters": hyperparameters,
    }
    body |= {} if budget_micros is None else {"budget_micros": budget_micros}
    return (yield from fetch(Job, Request("POST", job_path(job, "fork"), json=body, creates=True)))


def list_grader_versions(job: Job | str) -> Plan[list[GraderVersion]]:
    """The graders that the job has trained with, and at which steps. Oldest first."""
    return fetch_all(GraderVersion, job_path(job, "graders"))


def get_job(job: Job | str) -> Plan[Job]:
    return fetch(Job, Request("GET", job_path(job)))


def list_jobs(limit: int | None = None) -> Plan[list[Job]]:
    """Newest first."""
    return fetch_all(Job, "/fine_tuning/jobs", limit)


def cancel_job(job: Job | str) -> Plan[Job]:
    """Stop the job and its billing. Its checkpoints stay usable."""
    return fetch(Job, Request("POST", job_path(job, "cancel")))


def list_events(job: Job | str, after: str | None = None) -> Plan[list[Event]]:
    """Oldest first. `after` is the id of an event already seen."""
    return fetch_all(Event, job_path(job, "events"), order="asc", after=after)


def list_checkpoints(job: Job | str) -> Plan[list[Checkpoint]]:
    """Latest first."""
    return fetch_all(Checkpoint, job_path(job, "checkpoints"))


def wait_for_job(
    job: Job | str,
    *,
    progress: bool = False,
    on_event: Callable[[Event], None] | None = None,
    timeout: float | None = None,
) -> Plan[Job]:
    """Return the job once it has succeeded or paused, riding out a restart of the server.

    Raises JobFailedError if it fails or is cancelled, and TimeoutError, with the job left running, after `timeout`.
    """
    started, heard_at, after = time.monotonic(), None, None
    with JobProgress() if progress else nullcontext() as display:
        while True:
            try:
                # The job first: if it is over, the events read next are all that there will be.
                latest = yield from get_job(job)
                events = (yield from list_events(job, after)) if display or on_event else []
            except TuneryError as error:
                refused = isinstance(error, APIError) and error.status < 500
                if refused or heard_at is None or time.monotonic() - heard_at > OUTAGE_SECONDS:
                    raise
            else:
                heard_at, after = time.monotonic(), events[-1].id if events else after
                if on_event:
                    for event in events:
                        yield Callback(on_event, event)
                if display:
                    display.show(latest, events)
                if latest.status in ("succeeded", "paused"):
                    return latest
                if latest.finished:
                    raise JobFailedError(latest)
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"The job did not finish in {timeout:g} seconds. It goes on.")
            yield Pause(POLL_SECONDS)


def job_path(job: Job | str, *rest: str) -> str:
    return path_of("fine_tuning", "jobs", job if isinstance(job, str) else job.id, *rest)
