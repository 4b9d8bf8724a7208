"""Converts a job's request to the columns of its row, and back. No other module knows that layout.

Options (`tunery.schemas.job_options`) share one JSON column, so a new option needs no change here.

A job that lists no tasks has its `grader`, `evaluation_grader` and `environment` in the columns of those names. A job
that lists tasks has them in `tasks`, but their graders together in `grader`, so that every job has one series of
grader versions. Supervised jobs and trainers' jobs have an empty `grader`.
"""

from collections.abc import Sequence
from typing import Any

from tunery.schemas.job_options import JobOptions, ReinforcementOptions, TaskOptions, dump_options, pick_options
from tunery.schemas.jobs import JobRequest
from tunery.schemas.tasks import Task
from tunery.trainer_jobs.jobs.tables import JobRow

_SINGLE_TASK_COLUMNS = ("grader", "evaluation_grader", "environment")


def columns(request: JobRequest, pinned_tasks: Sequence[Task]) -> dict[str, Any]:
    """Return the columns that hold a request, except its seed and hyperparameters, which the caller settles."""
    options = dump_options(request, JobOptions)
    if request.method.reinforcement:
        options |= dump_options(request.method.reinforcement, ReinforcementOptions, TaskOptions)
    return {
        **request.model_dump(include={"model", "suffix", "budget_micros"}),
        **task_columns(pinned_tasks),
        "method": request.method.type,
        "training_file_id": request.training_file,
        "validation_file_id": pinned_tasks[0].validation_file if pinned_tasks else request.validation_file,
        "options": options,
    }


def task_columns(tasks: Sequence[Task]) -> dict[str, Any]:
    if not tasks:
        return {"grader": {}}
    stored = [task.model_dump(mode="json", exclude_none=True) | dump_options(task, TaskOptions) for task in tasks]
    if not tasks[0].name:
        return {name: stored[0].get(name) for name in _SINGLE_TASK_COLUMNS}
    graders = {task["name"]: task.pop("grader") for task in stored}
    return {"tasks": stored, "grader": {"type": "tasks", "name": ", ".join(graders), "graders": graders}}


def method(job: JobRow) -> dict[str, Any]:
    """Return the job's `method`, as it is written in a request."""
    details = {name: getattr(job, name) for name in _SINGLE_TASK_COLUMNS if getattr(job, name)}
    if job.tasks:
        details = {"tasks": [task | {"grader": job.grader["graders"][task["name"]]} for task in job.tasks]}
    details |= pick_options(job.options, ReinforcementOptions, TaskOptions)
    return {"type": job.method, job.method: details | {"hyperparameters": job.hyperparameters}}


def request_of(job: JobRow, **changes: Any) -> JobRequest:
    """Return a request with the job's model, files, method and options. `changes` add fields to it, or replace them."""
    fields = {
        "model": job.model,
        "training_file": job.training_file_id,
        "validation_file": job.validation_file_id,
        "method": method(job),
    }
    return JobRequest.model_validate(fields | pick_options(job.options, JobOptions) | changes)
