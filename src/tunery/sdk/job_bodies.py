"""Turns what a job is given in Python into the body of a request, uploading what must be."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

from tunery.schemas.files import File
from tunery.schemas.jobs import MethodType
from tunery.sdk.environments import EnvironmentLike, sendable_environment
from tunery.sdk.errors import TuneryError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import sendable
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan


@dataclass(frozen=True)
class Task:
    """One of several datasets for one adapter. `weight` is its share of the prompts, relative to the others'."""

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
    own: Task,
    tasks: Sequence[Task] | None,
    hyperparameters: Mapping[str, object],
) -> Plan[dict[str, object]]:
    """`own` holds what was given outside `tasks`."""
    body: dict[str, object] = {"model": model}
    details: dict[str, object] = {"hyperparameters": hyperparameters}
    if method == "supervised" and (tasks or own.grader or own.evaluation_grader or own.environment):
        raise TuneryError(
            "A supervised job learns from the answers in its rows. Leave graders, environments and tasks out."
        )
    if tasks:
        if any(
            each is not None for each in (own.data, own.grader, own.validation, own.evaluation_grader, own.environment)
        ):
            raise TuneryError("Each task has its own data, validation and graders. Give none beside them.")
        written = []
        for task in tasks:
            graders = yield from _graders(task)
            written.append({"name": task.name, "weight": task.weight, **graders, **(yield from _files(uploads, task))})
        details["tasks"] = written
    else:
        details |= (yield from _graders(own)) if method == "reinforcement" else {}
        body |= yield from _files(uploads, own)
    return body | {"method": {"type": method, method: details}}


def _graders(task: Task) -> Plan[dict[str, object]]:
    if task.grader is None and task.environment is None:
        raise TuneryError('Give a grader, or the method "supervised" to learn from the answers in the rows.')
    return {
        "grader": (yield from sendable(task.grader)),
        "evaluation_grader": (yield from sendable(task.evaluation_grader)),
        "environment": (yield from sendable_environment(task.environment)),
    }


def _files(uploads: Uploads, task: Task) -> Plan[dict[str, object]]:
    if task.data is None:
        raise TuneryError("Give the data to train on.")
    training = yield from uploads.file_id(task.data, task.columns)
    validation = None if task.validation is None else (yield from uploads.file_id(task.validation, task.columns))
    return {"training_file": training, "validation_file": validation}
