"""Turns the arguments of `jobs.create` and `jobs.estimate` into a request's body, uploading datasets and graders."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from tunery.schemas.files import File
from tunery.schemas.jobs import MethodType
from tunery.sdk.environments import EnvironmentLike, prepare_environment
from tunery.sdk.errors import TuneryError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import prepare_grader
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan


@dataclass(frozen=True)
class Task:
    """One dataset and its grader, in a job that trains one adapter on several.

    `weight` sets the task's share of the prompts, relative to the other tasks' weights.
    """

    name: str
    _: KW_ONLY
    data: Rows | File | None
    grader: GraderLike | None = None
    validation: Rows | File | None = None
    evaluation_grader: GraderLike | None = None
    weight: float = 1
    columns: ColumnNames | None = None
    environment: EnvironmentLike | None = None


def job_body(
    uploads: Uploads,
    model: str,
    method: MethodType,
    main_task: Task,
    tasks: Sequence[Task] | None,
    hyperparameters: Mapping[str, object],
) -> Plan[dict[str, object]]:
    """Return the body that describes a job. `main_task` holds the data and graders that were given outside `tasks`."""
    body: dict[str, object] = {"model": model}
    details: dict[str, object] = {"hyperparameters": hyperparameters}
    if method == "supervised" and (tasks or main_task.grader or main_task.evaluation_grader or main_task.environment):
        raise TuneryError(
            "A supervised job learns from the answers in its rows. Leave graders, environments and tasks out."
        )
    if tasks:
        inputs = (
            main_task.data,
            main_task.grader,
            main_task.validation,
            main_task.evaluation_grader,
            main_task.environment,
        )
        if any(value is not None for value in inputs):
            raise TuneryError("Each task has its own data, validation and graders. Do not also give them for the job.")
        task_bodies = []
        for task in tasks:
            graders = yield from _graders(task)
            files = yield from _files(uploads, task)
            task_bodies.append({"name": task.name, "weight": task.weight, **graders, **files})
        details["tasks"] = task_bodies
    else:
        if method == "reinforcement":
            details |= yield from _graders(main_task)
        body |= yield from _files(uploads, main_task)
    return body | {"method": {"type": method, method: details}}


def _graders(task: Task) -> Plan[dict[str, object]]:
    if task.grader is None and task.environment is None:
        raise TuneryError('Give a grader, or the method "supervised" to learn from the answers in the rows.')
    return {
        "grader": (yield from prepare_grader(task.grader)),
        "evaluation_grader": (yield from prepare_grader(task.evaluation_grader)),
        "environment": (yield from prepare_environment(task.environment)),
    }


def _files(uploads: Uploads, task: Task) -> Plan[dict[str, object]]:
    if task.data is None:
        raise TuneryError("Give the data to train on.")
    training = yield from uploads.file_id(task.data, task.columns)
    validation = None if task.validation is None else (yield from uploads.file_id(task.validation, task.columns))
    return {"training_file": training, "validation_file": validation}
