"""The operations of `client.jobs`.

A job fine-tunes one adapter. The operations on its rollouts are in `rollouts.py`.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Literal, TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.estimates import Estimate
from tunery.schemas.files import File
from tunery.schemas.hyperparameters import Alarm
from tunery.schemas.job_options import Compute
from tunery.schemas.jobs import Checkpoint, Event, GraderVersion, Job, JobRequestBody, MethodType
from tunery.sdk.environments import EnvironmentLike
from tunery.sdk.errors import APIError, JobFailedError, TuneryError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import prepare_grader, prepare_graders
from tunery.sdk.helpers.progress import JobProgress
from tunery.sdk.helpers.response_formats import ResponseFormatLike
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.job_bodies import Task, job_body
from tunery.sdk.transport.plans import POLL_SECONDS, Callback, Pause, Plan, Request, fetch, fetch_all, path_of

OUTAGE_SECONDS = 60.0  # How long `wait_for_job` keeps trying after the server stops answering.


class HyperparameterOptions(TypedDict, total=False):
    """A job's hyperparameters. `tunery.schemas.hyperparameters.Hyperparameters` gives their meanings and ranges."""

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
    base_bits: Literal[4, 8, 16]
    kl_coef: float
    recipe: str
    sampling_rounds: int
    overlong_tokens: int
    mask_truncated: bool
    updates_per_step: int
    max_staleness: int
    thinking: bool
    eval_interval: int
    keep_checkpoints: int
    review_every: int | None
    pause_on_alarm: bool | list[Alarm]
    grader_timeout_seconds: float
    max_grader_workers: int
    grader_error_score: float | Literal["skip"]


class JobSettings(HyperparameterOptions, total=False):
    """The keyword arguments that `create` and `estimate` take beyond their named ones.

    These are the hyperparameters, and a line here for each option that `tunery.schemas.job_options` declares.
    """

    validation_share: float  # the share of `data` to hold out, in place of `validation`
    compute: Compute  # "dedicated" for a machine of the job's own, which is billed for all its time
    response_format: ResponseFormatLike | None  # a Pydantic class, a JSON schema, or OpenAI's form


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
    **settings: Unpack[JobSettings],
) -> Plan[Job]:
    """Start a fine-tuning job, and return without waiting for it.

    `data` and `validation` are each a path, a list of rows, a pandas frame, a `datasets.Dataset`, an uploaded file or
    a file's id. In place of `validation`, `validation_share` holds out part of `data`. `budget_micros` is the cost, in
    millionths of a dollar, at which the job pauses. The job shares its base model's training pool with others, unless
    `compute` is "dedicated".
    """
    uploads = Uploads(columns)
    main_task = Task(
        "",
        data=data,
        grader=grader,
        validation=validation,
        evaluation_grader=evaluation_grader,
        environment=environment,
    )

    def create() -> Plan[Job]:
        body = yield from job_body(uploads, model, method, main_task, tasks, settings)
        body |= {
            "suffix": suffix,
            "seed": seed,
            "metadata": dict(metadata) if metadata else None,
            "budget_micros": budget_micros,
        }
        return (yield from fetch(Job, Request("POST", "/fine_tuning/jobs", json=body, creates=True)))

    return (yield from uploads.deleted_if_refused(create()))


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
    check: bool = False,
    **settings: Unpack[JobSettings],
) -> Plan[Estimate]:
    """Estimate the time and cost of the job that `create` would start. Files uploaded for this are deleted again.

    `check` also tries the graders, environments and schemas, and raises if one cannot work.
    """
    uploads = Uploads(columns)
    main_task = Task(
        "",
        data=data,
        grader=grader,
        validation=validation,
        evaluation_grader=evaluation_grader,
        environment=environment,
    )

    def estimate() -> Plan[Estimate]:
        body = yield from job_body(uploads, model, method, main_task, tasks, settings)
        return (yield from fetch(Estimate, Request("POST", "/fine_tuning/estimates", {"check": check}, json=body)))

    return (yield from uploads.deleted_afterwards(estimate()))


def set_budget(job: Job | str, budget_micros: int | None) -> Plan[Job]:
    """Set the cost, in millionths of a dollar, at which the job pauses. None removes the budget.

    A job that has already paused for its budget stays paused until you resume it.
    """
    return fetch(Job, Request("PATCH", job_path(job), json={"budget_micros": budget_micros}))


def pause_job(job: Job | str) -> Plan[Job]:
    """Pause the job. It finishes its current step, saves a checkpoint and frees its compute."""
    return fetch(Job, Request("POST", job_path(job, "pause")))


def resume_job(
    job: Job | str,
    *,
    grader: GraderLike | None = None,
    task: str | None = None,
    graders: Mapping[str, GraderLike] | None = None,
    expected_grader_version: int | None = None,
    expected_step: int | None = None,
) -> Plan[Job]:
    """Resume a paused job. If you give a `grader`, the job uses it from the next step on.

    In a job that has several tasks, `task` names the task whose grader is replaced. To replace several at once, give
    `graders` by task instead. With `expected_grader_version`, the call is refused if the job's is another by now.
    With `expected_step`, it is refused if the job has since gone on and paused at another step.
    """
    body = {
        "grader": (yield from prepare_grader(grader)),
        "task": task,
        "graders": (yield from prepare_graders(graders)) or None,
        "expected_grader_version": expected_grader_version,
        "expected_step": expected_step,
    }
    return (yield from fetch(Job, Request("POST", job_path(job, "resume"), json=body)))


def fork_job(
    job: Job | str,
    *,
    step: int | None = None,
    grader: GraderLike | None = None,
    task: str | None = None,
    graders: Mapping[str, GraderLike] | None = None,
    suffix: str | None = None,
    budget_micros: int | None = None,
    compute: Compute | None = None,
    **hyperparameters: Unpack[HyperparameterOptions],
) -> Plan[Job]:
    """Start a new job from a checkpoint of `job`, by default its last. Settings that you omit are copied from `job`."""
    body = {
        "step": step,
        "grader": (yield from prepare_grader(grader)),
        "task": task,
        "graders": (yield from prepare_graders(graders)) or None,
        "suffix": suffix,
        "hyperparameters": hyperparameters,
    }
    if budget_micros is not None:
        body["budget_micros"] = budget_micros
    if compute is not None:
        body["compute"] = compute
    return (yield from fetch(Job, Request("POST", job_path(job, "fork"), json=body, creates=True)))


def list_grader_versions(job: Job | str) -> Plan[list[GraderVersion]]:
    """List the graders that the job has trained with, and the steps of each, oldest first."""
    return fetch_all(GraderVersion, job_path(job, "graders"))


def get_job(job: Job | str) -> Plan[Job]:
    return fetch(Job, Request("GET", job_path(job)))


def get_job_request(job: Job | str) -> Plan[JobRequestBody]:
    """Return the body of the API request that would start the job again. It leaves out the defaults that it took."""
    return fetch(JobRequestBody, Request("GET", job_path(job, "request")))


def list_jobs(limit: int | None = None) -> Plan[list[Job]]:
    """List your jobs, newest first."""
    return fetch_all(Job, "/fine_tuning/jobs", limit)


def cancel_job(job: Job | str) -> Plan[Job]:
    """Stop the job and its billing. Its checkpoints stay usable."""
    return fetch(Job, Request("POST", job_path(job, "cancel")))


def delete_job(job: Job | str, *, models: bool = False) -> Plan[Deleted]:
    """Delete a job that has ended, with its events, rollouts and marks. Its models stay, unless `models` is true."""
    return fetch(Deleted, Request("DELETE", job_path(job), {"models": models}))


def list_events(job: Job | str, after: str | None = None) -> Plan[list[Event]]:
    """List the job's events, oldest first. To get only newer events, give the id of an event as `after`."""
    return fetch_all(Event, job_path(job, "events"), order="asc", after=after)


def list_checkpoints(job: Job | str) -> Plan[list[Checkpoint]]:
    """List the job's checkpoints, latest first."""
    return fetch_all(Checkpoint, job_path(job, "checkpoints"))


def wait_for_job(
    job: Job | str,
    *,
    progress: bool = False,
    on_event: Callable[[Event], None] | None = None,
    timeout: float | None = None,
) -> Plan[Job]:
    """Wait until the job succeeds or pauses, and return it. The wait survives a restart of the server.

    `progress` draws the job's progress on standard error, and `on_event` is called with each event. Raises
    JobFailedError if the job fails or is cancelled. Raises TimeoutError after `timeout` seconds, and leaves the job
    running.
    """
    started = time.monotonic()
    last_reply_at = None
    last_event_id = None
    with JobProgress() if progress else nullcontext() as display:
        while True:
            try:
                # Read the job before its events. If the job is over, no later event can then be missed.
                latest = yield from get_job(job)
                events = (yield from list_events(job, last_event_id)) if display or on_event else []
            except TuneryError as error:
                refused = isinstance(error, APIError) and error.status < 500
                if refused or last_reply_at is None or time.monotonic() - last_reply_at > OUTAGE_SECONDS:
                    raise
            else:
                last_reply_at = time.monotonic()
                if events:
                    last_event_id = events[-1].id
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
                raise TimeoutError(f"The job did not finish in {timeout:g} seconds. It is still running.")
            yield Pause(POLL_SECONDS)


def job_path(job: Job | str, *rest: str) -> str:
    """Return the route of the job, or of something under it."""
    return path_of("fine_tuning", "jobs", job if isinstance(job, str) else job.id, *rest)
