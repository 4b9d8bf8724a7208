"""Looks up a job's tasks, and their graders, environments and files.

A task is a dataset with its grader. A reinforcement job lists several named tasks, or has a single task whose name is
empty. Supervised jobs and trainers' jobs have no tasks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import get_owned
from tunery.files.tables import FileRow
from tunery.grading.saved import pinning
from tunery.schemas.datasets import Dataset
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import AnyGrader
from tunery.schemas.jobs import JobRequest
from tunery.schemas.tasks import Task
from tunery.trainer_jobs.jobs import stored_request
from tunery.trainer_jobs.jobs.references import set_holds
from tunery.trainer_jobs.jobs.tables import JobRow


def pinned(
    platform: Platform,
    caller: Caller,
    request: JobRequest,
    faults_of: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> list[Task]:
    """Check the request's tasks, and return them with saved graders written out and judges' aliases resolved.

    Each grader and environment is checked inside `faults_of(its field)`, which may reword an error.
    """

    def pin(task: Task) -> Task:
        if task.evaluation_grader and not (task.validation_file or request.validation_share):
            advice = "give a validation_file or a validation_share"
            message = f"{task.param('evaluation_grader')}: it scores held-out prompts, so {advice}"
            raise ApiError(400, message, task.param("validation_file"))
        graders = {}
        for field, grader in task.graders_by_field.items():
            with faults_of(task.param(field)):
                graders[field] = pinning.pin(platform, caller, grader)
        with faults_of(task.param("environment")):
            pinning.check_environment(platform, caller, task.environment, list(graders.values()))
        return task.model_copy(update=graders)

    return list(map(pin, request.tasks))


def of(job: JobRow) -> list[Task]:
    """Return the job's tasks, each with its current grader."""
    return stored_request.request_of(job).tasks if job.method == "reinforcement" else []


def graders(job: JobRow) -> list[AnyGrader]:
    return [grader for task in of(job) for grader in task.graders]


def environments(job: JobRow) -> list[AnyEnvironment]:
    return [task.environment for task in of(job) if task.environment]


def named(job: JobRow, name: str | None) -> Task:
    """Return the task that a request names, or raise a 400. If the job has one task, the name can be left out."""
    tasks = {task.name: task for task in of(job)}
    if not tasks:
        message = "A supervised job or a trainer's job has no grader. Start a reinforcement job from its model."
        raise ApiError(400, message, "grader")
    if len(tasks) == 1 and not name:
        return tasks.popitem()[1]
    if name not in tasks:
        problem = f"name one of the job's: {', '.join(tasks)}" if job.tasks else "this job has no tasks"
        raise ApiError(400, f"task: {problem}.", "task")
    return tasks[name]


def replace_grader(job: JobRow, task_name: str | None, grader: AnyGrader) -> None:
    """Set the grader of one task on the job's row."""
    task_name = named(job, task_name).name
    tasks = [task.model_copy(update={"grader": grader}) if task.name == task_name else task for task in of(job)]
    job.grader = stored_request.task_columns(tasks)["grader"]


def files(session: Session, tenant_id: str, request: JobRequest) -> dict[str, tuple[FileRow, Dataset]]:
    """Return each of the request's files and how to read it, by the name that errors and workloads use for it."""
    supervised_ids = {"training_file": request.training_file, "validation_file": request.validation_file}
    ids = {name: file_id for task in request.tasks for name, file_id in task.files.items()} or supervised_ids
    rows = {name: get_owned(session, FileRow, tenant_id, file_id, name) for name, file_id in ids.items() if file_id}
    return {name: (file, file.dataset_for(supervised=not request.tasks)) for name, file in rows.items()}


def hold_inputs(session: Session, job: JobRow) -> None:
    """Keep the files of the job's named tasks, and the adapters that its judges use, from being deleted."""
    file_ids = [file_id for task in of(job) if task.name for file_id in task.files.values()]
    set_holds(session, job.id, [*file_ids, *pinning.judge_adapters(session, job.tenant_id, *graders(job))])
