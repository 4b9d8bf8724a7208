"""Fine-tuning jobs, their events and their checkpoints. To give a job a new field, see `job_options.py`."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tunery.schemas.actors import Actor
from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.estimates import Estimate
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.job_options import Compute, JobOptions, ReinforcementOptions, TaskOptions, dump_options
from tunery.schemas.tasks import MAX_TASKS, Task
from tunery.schemas.usage import Micros

FINISHED = ("succeeded", "failed", "cancelled")
# An event with this key in its `data` withdraws the earlier events whose `data["step"]` is that step or a later one.
DISCARDED_FROM = "discarded_from_step"
MAX_METADATA_PAIRS = 16
MAX_ERROR_CHARACTERS = 10_000  # a longer error message is cut short when it is stored
MethodType = Literal["reinforcement", "supervised"]
Level = Literal["info", "warn", "error"]
Metadata = Annotated[
    dict[Annotated[Name, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=MAX_METADATA_PAIRS),
]


class Reinforcement(Input, ReinforcementOptions, TaskOptions):
    """The settings of a job that learns from the scores that a grader gives its answers."""

    tasks: list[Task] | None = Field(
        None,
        min_length=1,
        max_length=MAX_TASKS,
        description="Several datasets, each with its own grader. Give this or `grader`.",
    )
    environment: AnyEnvironment | None = Field(None, description="Gives the model tools, and by default the reward.")
    grader: AnyGrader | None = Field(None, validate_default=True)
    evaluation_grader: AnyGrader | None = Field(None, description="Scores validation answers, and is never trained on.")
    hyperparameters: Hyperparameters = Hyperparameters()

    _default_grader = model_validator(mode="before")(graded_by_its_environment)

    @field_validator("tasks")
    @classmethod
    def _distinct_names(cls, tasks: list[Task] | None) -> list[Task] | None:
        if tasks and len({task.name for task in tasks} - {""}) < len(tasks):
            raise ValueError("each task needs a name of its own")
        return tasks

    @field_validator("environment", "grader", "evaluation_grader")
    @classmethod
    def _here_or_in_tasks(cls, value: object, info: ValidationInfo) -> object:
        if value and info.data.get("tasks"):
            raise ValueError("each of the tasks has its own, so leave this out")
        # Invalid tasks are missing from `info.data`. They have their own error, so no grader is demanded as well.
        if not value and info.field_name == "grader" and "tasks" in info.data and info.data["tasks"] is None:
            raise ValueError("this field is required")
        return value

    @model_validator(mode="after")
    def _no_task_option_beside_the_tasks(self) -> Self:
        if self.tasks and (options := dump_options(self, TaskOptions)):
            raise ValueError(f"{min(options)}: each of the tasks has its own, so leave this out")
        return self


class Supervised(Input):
    """The settings of a job that learns to copy the answers in its rows."""

    hyperparameters: Hyperparameters = Hyperparameters()


def _asks_for_nothing(settings: object) -> bool:
    """Return whether a method's settings are null or empty, or hold only values that are null or "auto"."""
    match settings:
        case {"hyperparameters": dict(hyperparameters), **others}:
            return all(value in (None, "auto") for value in [*hyperparameters.values(), *others.values()])
        case dict():
            return all(value is None for value in settings.values())
    return settings is None


class Method(Input):
    """How a job trains. Its settings go in the field that `type` names."""

    type: MethodType
    reinforcement: Reinforcement | None = None
    supervised: Supervised | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, method: object) -> object:
        if not isinstance(method, dict):
            return method
        kind = method.get("type")
        if kind == "dpo":
            raise ValueError('the type "dpo" is not supported; use "reinforcement" or "supervised", with no `dpo`')
        if kind not in get_args(MethodType):
            return method
        others = [other for other in (*get_args(MethodType), "dpo") if other != kind]
        for other in others:
            if not _asks_for_nothing(method.get(other)):
                raise ValueError(f'the type is "{kind}", so leave `{other}` out')
        return {name: value for name, value in method.items() if name not in others} | {kind: method.get(kind) or {}}

    @property
    def hyperparameters(self) -> Hyperparameters:
        return (self.reinforcement or self.supervised or Supervised()).hyperparameters


class JobRequest(Input, JobOptions):
    hints = frozenset({"trainingType"})  # Azure's choice of where a job may run

    model: Name
    training_file: Name = Field(description="With `tasks`, leave it out or give the first task's file.")
    validation_file: Name | None = None
    method: Method = Method(type="supervised")
    hyperparameters: Hyperparameters | None = Field(
        None, description="Hyperparameters in `method` take precedence over these."
    )
    suffix: str | None = Field(None, max_length=64)
    seed: int | None = Field(None, ge=0, lt=2**63)
    metadata: Metadata | None = None
    integrations: list[Any] | None = None
    budget_micros: Micros | None = Field(None, description="The job pauses once it has cost this much.")

    @model_validator(mode="before")
    @classmethod
    def _file_of_the_first_task(cls, request: object) -> object:
        match request:
            case dict({"method": {"reinforcement": {"tasks": [{"training_file": file_id}, *_]}}}):
                return request | {"training_file": request.get("training_file") or file_id}
        return request

    @model_validator(mode="before")
    @classmethod
    def _repeat_a_retrieved_job(cls, request: object) -> object:
        """Accept a whole `Job` as a request for another like it, leaving out what only reports on the job."""
        if not (isinstance(request, dict) and request.get("object") == "fine_tuning.job"):
            return request
        reported = Job.model_fields.keys() - cls.model_fields.keys()
        asked = {name: value for name, value in request.items() if name not in reported}
        return {"suffix": request.get("user_provided_suffix")} | asked

    @model_validator(mode="after")
    def _no_file_beside_the_tasks(self) -> Self:
        for task in self.tasks[:1]:
            for name in ("training_file", "validation_file"):
                if getattr(self, name) not in (None, getattr(task, name)):
                    raise ValueError(f"{name}: each of the tasks has its own, so leave this out")
        return self

    @model_validator(mode="after")
    def _share_or_validation_file(self) -> Self:
        files = [task.validation_file for task in self.tasks] or [self.validation_file]
        if self.validation_share and all(files):
            owner = "each task has" if len(files) > 1 else "the job has"
            raise ValueError(f"validation_share: {owner} a validation file too. Leave out the share or the file.")
        return self

    @property
    def given_hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters that the request sets, at its top level or in its method."""
        return (self.hyperparameters or Hyperparameters()).given() | self.method.hyperparameters.given()

    @property
    def tasks(self) -> list[Task]:
        """The job's tasks. A supervised job has none, and a job with one `grader` has one task with an empty name."""
        method = self.method.reinforcement
        if not method:
            return []
        if not method.grader:
            return method.tasks or []
        files = {"training_file": self.training_file, "validation_file": self.validation_file}
        task_fields = {name: value for name, value in method if name in Task.model_fields}
        return [Task(name="", **files, **task_fields)]

    @field_validator("suffix")
    @classmethod
    def _fits_a_model_name(cls, suffix: str | None) -> str | None:
        if suffix and not all(character.isalnum() or character in "-_. " for character in suffix):
            raise ValueError("may hold only letters, digits, spaces, '-', '_' and '.'")
        return suffix

    @field_validator("integrations")
    @classmethod
    def _no_integrations(cls, integrations: list[Any] | None) -> None:
        if integrations:
            raise ValueError("this parameter is not supported, so leave it out. The job's events hold its metrics")


class BudgetChange(Input):
    budget_micros: Micros | None = Field(description="Null removes the budget.")


class GraderChanges(Input):
    """Revised graders for a job. Either all of them are used, or the request is refused."""

    grader: AnyGrader | None = Field(None, description="A revised grader, which is used from the next step on.")
    task: Name | None = Field(None, description="In a job with several tasks, the task whose grader is replaced.")
    graders: dict[Name, AnyGrader] | None = Field(
        None, max_length=MAX_TASKS, description="Revised graders by their task's name, in place of `grader` and `task`."
    )

    @field_validator("graders")
    @classmethod
    def _one_way_of_giving_them(cls, graders: object, info: ValidationInfo) -> object:
        if graders and (info.data.get("grader") or info.data.get("task")):
            raise ValueError("these name their own tasks, so leave out grader and task")
        return graders

    @property
    def revised(self) -> dict[str | None, AnyGrader]:
        """The revised graders by task. The key is None if the request names no task."""
        return {self.task: self.grader} if self.grader else dict((self.graders or {}).items())


class ResumeRequest(GraderChanges):
    expected_grader_version: int | None = Field(
        None, ge=1, lt=2**31, description="Refuse the request with a 409 if the job's `grader_version` is another."
    )
    expected_step: int | None = Field(
        None, ge=0, lt=2**31, description="Refuse the request with a 409 if the job is paused at another step."
    )


class ForkRequest(GraderChanges):
    """The changes to make in a fork. Anything that is left out is copied from the original job."""

    step: int | None = Field(
        None, ge=0, lt=2**31, description="The step of a checkpoint, or 0. The default is the last checkpoint."
    )
    hyperparameters: Hyperparameters = Hyperparameters()
    suffix: str | None = Field(None, max_length=64)
    budget_micros: Micros | None = None
    compute: Compute | None = None


class GraderVersion(Output):
    """A grader that a job has trained with."""

    version: int
    first_step: int
    last_step: int | None = Field(description="Null for the grader that is in use.")
    grader: dict[str, Any]


class JobError(Output):
    code: str
    message: str
    param: str | None = None


class Job(Output, JobOptions):
    id: str
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    created_at: int
    created_by: Actor | None = Field(None, description="Who started the job. Null if that was not recorded.")
    finished_at: int | None
    organization_id: str
    model: str
    fine_tuned_model: str | None
    status: str = Field(description="validating_files, queued, running, paused, succeeded, failed or cancelled.")
    compute: Compute = Field(
        "shared", description="The compute that the job gets: `dedicated` if it or the operator asked for that."
    )
    gpus: int | None = Field(
        None,
        description="How many GPUs the job trains on, or last did. Each of its seconds is billed so many times. "
        "Null until it is given a machine.",
    )
    waiting_for: str | None = Field(description="What the job is waiting for, if it is in the queue.")
    step: int = Field(description="The last finished step.")
    total_steps: int | None = Field(description="Known once the files are checked.")
    error: JobError | None
    training_file: str = Field(description="Empty for a trainer's job.")
    validation_file: str | None
    method: dict[str, Any]
    hyperparameters: dict[str, Any]
    seed: int
    user_provided_suffix: str | None
    metadata: dict[str, str] | None
    trained_tokens: int | None
    starting_model: str | None = Field(
        None, description="The model at step 0, even if `model` is an alias that has moved. Null once it is deleted."
    )
    best_model: str | None = Field(
        None, description="The checkpoint that did best in validation, or the starting model if it did better than all."
    )
    beat_start: bool | None = Field(
        None,
        description="Whether a checkpoint did better in validation than the starting model. Null if that is not known.",
    )
    paused_for: str | None = Field(
        None,
        description="The reason for a pause: request, review, budget, monthly_cap, payment, storage, idle, "
        "or an alarm's kind.",
    )
    blocked_by: str | None = Field(
        None,
        description="The limit that stops a paused job from going on now: budget, monthly_cap, payment or storage. "
        "A list of jobs leaves it null.",
    )
    grader_version: int = 1
    forked_from: str | None = Field(None, description="In a fork, the original job's id. `model` names the checkpoint.")
    budget_micros: int | None = None
    spent_micros: int = Field(0, description="What the job has been billed so far.")
    estimate: Estimate | None = Field(None, description="The whole job's time and cost, refined at each step.")
    result_files: list[str] = []
    estimated_finish: int | None = None
    integrations: list[Any] = []

    @property
    def finished(self) -> bool:
        return self.status in FINISHED


class JobRequestBody(Output, JobOptions):
    """The body of a request that would start a job again. What the job's own request left out is left out here."""

    model: str
    training_file: str | None = Field(None, description="Null if the job has tasks, or is a trainer's.")
    validation_file: str | None = None
    method: dict[str, Any]
    suffix: str | None = None
    seed: int | None = None
    metadata: dict[str, str] | None = None
    budget_micros: int | None = None


class QueuedJob(Output):
    """What an operator sees of an unfinished job."""

    id: str
    object: Literal["queued_job"] = "queued_job"
    created_at: int
    tenant: str = Field(description="The tenant's name.")
    base_model: str
    status: str
    waiting_for: str | None
    paused_for: str | None
    step: int
    total_steps: int | None


class Event(Output):
    id: str
    object: Literal["fine_tuning.job.event"] = "fine_tuning.job.event"
    created_at: int
    level: str
    message: str
    type: str = Field(description="message or metrics.")
    data: dict[str, Any]


class Checkpoint(Output):
    id: str
    object: Literal["fine_tuning.job.checkpoint"] = "fine_tuning.job.checkpoint"
    created_at: int
    fine_tuning_job_id: str
    step_number: int
    fine_tuned_model_checkpoint: str
    metrics: dict[str, float]
