"""How a job's row holds its tasks: one, several, or for a supervised job or a trainer's none.

With several, `grader` holds all of their graders, so that a job still has one series of grader versions.
"""

from collections.abc import Sequence
from typing import Any

from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.files.tables import FileRow
from tunery.grading import pinning
from tunery.schemas.datasets import Dataset
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import AnyGrader
from tunery.schemas.jobs import JobRequest
from tunery.schemas.tasks import Task
from tunery.trainer_jobs.jobs.references import hold
from tunery.trainer_jobs.jobs.tables import JobRow

_OF_ONE_TASK = ("grader", "evaluation_grader", "environment")


def pinned(platform: Platform, caller: Caller, request: JobRequest) -> list[Task]:
    def pin(task: Task) -> Task:
        if task.evaluation_grader and not task.validation_file:
            message = f"{task.param('evaluation_grader')}: it scores held-out prompts, so give a validation_file"
            raise ApiError(400, message, task.param("validation_file"))
        graders = [pinning.pin(platform, caller, grader) for grader in task.graders]
        pinning.check_environment(platform, caller, task.environment, graders)
        return task.model_copy(update=dict(zip(("grader", "evaluation_grader"), graders, strict=False)))

    return list(map(pin, request.tasks))


def columns(tasks: Sequence[Task]) -> dict[str, Any]:
    written = [task.model_dump(mode="json", exclude_none=True) for task in tasks]
    if not tasks:
        return {"method": "supervised", "grader": {}}
    if not tasks[0].name:
        return {name: written[0].get(name) for name in _OF_ONE_TASK}
    graders = {task["name"]: task.pop("grader") for task in written}
    return {"tasks": written, "grader": {"type": "tasks", "name": ", ".join(graders), "graders": graders}}


def method(job: JobRow) -> dict[str, Any]:
    """As a request would give it."""
    if job.method != "reinforcement":
        return {"type": job.method, job.method: {"hyperparameters": job.hyperparameters}}
    graders = {name: getattr(job, name) for name in _OF_ONE_TASK if getattr(job, name)}
    several = [task | {"grader": job.grader["graders"][task["name"]]} for task in job.tasks or []]
    given: dict[str, Any] = {"tasks": several} if several else graders
    return {"type": job.method, job.method: given | {"hyperparameters": job.hyperparameters}}


def request_of(job: JobRow) -> JobRequest:
    files = {"training_file": job.training_file_id, "validation_file": job.validation_file_id}
    return JobRequest(model=job.model, method=method(job), **files)


def of(job: JobRow) -> list[Task]:
    return request_of(job).tasks if job.method == "reinforcement" else []


def graders(job: JobRow) -> list[AnyGrader]:
    return [grader for task in of(job) for grader in task.graders]


def environments(job: JobRow) -> list[AnyEnvironment]:
    return [task.environment for task in of(job) if task.environment]


def named(job: JobRow, name: str | None) -> Task:
    """The task whose grader a request is about."""
    if not (tasks := {task.name: task for task in of(job)}):
        raise ApiError(
            400, f"This job is {job.method}, and has no grader. Start a reinforcement job from its model.", "grader"
        )
    if len(tasks) == 1 and not name:
        return tasks.popitem()[1]
    if name not in tasks:
        problem = f"name one of the job's: {', '.join(tasks)}" if job.tasks else "this job has no tasks"
        raise ApiError(400, f"task: {problem}.", "task")
    return tasks[name]


def revised(job: JobRow, name: str | None, grader: AnyGrader) -> list[Task]:
    changed = named(job, name).name
    return [task.model_copy(update={"grader": grader}) if task.name == changed else task for task in of(job)]


def files(session: Session, tenant_id: str, request: JobRequest) -> dict[str, tuple[FileRow, Dataset]]:
    """By the names under which errors and workloads know them."""
    own = {"training_file": request.training_file, "validation_file": request.validation_file}
    ids = {name: file_id for task in request.tasks for name, file_id in task.files.items()} or own
    found = {name: get_owned(session, FileRow, tenant_id, file_id, name) for name, file_id in ids.items() if file_id}
    return {
        name: (file, file.dataset.model_copy(update={"supervised": not request.tasks})) for name, file in found.items()
    }


def hold_inputs(session: Session, job: JobRow) -> None:
    file_ids = [file_id for task in of(job) if task.name for file_id in task.files.values()]
    hold(session, job.id, [*file_ids, *pinning.judge_adapters(session, job.tenant_id, *graders(job))])
