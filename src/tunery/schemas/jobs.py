"""Fine-tuning jobs, their events and their checkpoints."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.estimates import Estimate
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.tasks import MAX_TASKS, Task
from tunery.schemas.usage import Micros

FINISHED = ("succeeded", "failed", "cancelled")
MAX_METADATA_PAIRS = 16
MAX_ERROR_CHARACTERS = 10_000  # that are stored
MethodType = Literal["reinforcement", "supervised"]
Level = Literal["info", "warn", "error"]
Metadata = Annotated[
    dict[Annotated[Name, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=MAX_METADATA_PAIRS),
]


class Reinforcement(Input):
    tasks: list[Task] | None = Field(None, min_length=1, max_length=MAX_TASKS, description="In place of one grader.")
    environment: AnyEnvironment | None = Field(None, description="Gives the model tools, and by default the reward.")
    grader: AnyGrader | None = Field(None, validate_default=True)
    evaluation_grader: AnyGrader | None = Field(None, description="Scores validation answers, and is never trained on.")
    hyperparameters: Hyperparameters = Hyperparameters()

    _by_default = model_validator(mode="before")(graded_by_its_environment)

    @field_validator("tasks")
    @classmethod
    def _named_apart(cls, tasks: list[Task] | None) -> list[Task] | None:
        if tasks and len({task.name for task in tasks} - {""}) < len(tasks):
            raise ValueError("each needs a name of its own")
        return tasks

    @field_validator("environment", "grader", "evaluation_grader")
    @classmethod
    def _here_or_in_tasks(cls, given: object, info: ValidationInfo) -> object:
        if given and info.data.get("tasks"):
            raise ValueError("each of the tasks has its own, so leave this out")
        if not given and info.field_name == "grader" and info.data.get("tasks", "refused already") is None:
            raise ValueError("this field is required")
        return given


class Supervised(Input):
    hyperparameters: Hyperparameters = Hyperparameters()


class Method(Input):
    type: MethodType
    reinforcement: Reinforcement | None = None
    supervised: Supervised | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, method: object) -> object:
        if not isinstance(method, dict):
            return method
        if (kind := method.get("type")) == "dpo":
            raise ValueError('the type "dpo" is not supported; use "reinforcement" or "supervised"')
        if kind not in get_args(MethodType):
            return method
        if others := [other for other in get_args(MethodType) if other != kind and method.get(other) is not None]:
            raise ValueError(f'the type is "{kind}", so leave `{others[0]}` out')
        return method | {kind: method.get(kind) or {}}

    @property
    def hyperparameters(self) -> Hyperparameters:
        return (self.reinforcement or self.supervised or Supervised()).hyperparameters


class JobRequest(Input):
    model: Name
    training_file: Name = Field(description="With `tasks`, the first one's, and it can be left out.")
    validation_file: Name | None = None
    method: Method = Method(type="supervised")
    hyperparameters: Hyperparameters | None = Field(None, description="Those in `method` take precedence.")
    suffix: str | None = Field(None, max_length=64)
    seed: int | None = Field(None, ge=0, lt=2**63)
    metadata: Metadata | None = None
    integrations: list[Any] | None = None
    budget_micros: Micros | None = Field(None, description="The job pauses once it has cost this much.")

    @model_validator(mode="before")
    @classmethod
    def _file_of_the_first_task(cls, request: object) -> object:
        match request:
            case {"method": {"reinforcement": {"tasks": [{"training_file": file_id}, *_]}}} if isinstance(
                request, dict
            ):
                return {"training_file": file_id} | request
        return request

    @model_validator(mode="after")
    def _no_file_beside_the_tasks(self) -> Self:
        for task in self.tasks[:1]:
            for name in ("training_file", "validation_file"):
                if getattr(self, name) not in (None, getattr(task, name)):
                    raise ValueError(f"{name}: each of the tasks has its own, so leave this out")
        return self

    @property
    def tasks(self) -> list[Task]:
        """None for a supervised job."""
        if not (method := self.method.reinforcement) or not method.grader:
            return (method and method.tasks) or []
        files = {"training_file": self.training_file, "validation_file": self.validation_file}
        own = {name: getattr(method, name) for name in ("grader", "evaluation_grader", "environment")}
        return [Task(name="", **own, **files)]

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
            raise ValueError("this parameter is not supported")


class BudgetChange(Input):
    budget_micros: Micros | None = Field(description="Null removes it.")


class ResumeRequest(Input):
    grader: AnyGrader | None = Field(None, description="Takes over from the next step.")
    task: Name | None = Field(None, description="Whose grader it is, in a job of several tasks.")


class ForkRequest(Input):
    """What is left out is as in the job that is forked."""

    step: int | None = Field(None, ge=0, lt=2**31, description="A checkpoint's, or 0. By default the last.")
    grader: AnyGrader | None = None
    task: Name | None = Field(None, description="Whose grader it is, in a job of several tasks.")
    hyperparameters: Hyperparameters = Hyperparameters()
    suffix: str | None = Field(None, max_length=64)
    budget_micros: Micros | None = None


class GraderVersion(Output):
    """A grader that a job has trained with."""

    version: int
    first_step: int
    last_step: int | None = Field(description="Null for the one in use.")
    grader: dict[str, Any]


class JobError(Output):
    code: str
    message: str
    param: str | None = None


class Job(Output):
    id: str
    object: Literal["fine_tuning.job"] = "fine_tuning.job"
    created_at: int
    finished_at: int | None
    organization_id: str
    model: str
    fine_tuned_model: str | None
    status: str = Field(description="validating_files, queued, running, paused, succeeded, failed or cancelled.")
    waiting_for: str | None = Field(description="Why the job is not moving, when it waits for its turn.")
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
    best_model: str | None = Field(None, description="The checkpoint that did best in validation.")
    paused_for: str | None = Field(
        None, description="request, review, budget, monthly_cap, payment, idle, or an alarm's kind."
    )
    grader_version: int = 1
    forked_from: str | None = Field(None, description="A job's id. `model` is the checkpoint.")
    budget_micros: int | None = None
    spent_micros: int = Field(0, description="What the ledger holds for it so far.")
    estimate: Estimate | None = Field(None, description="Of the whole job. It is refined at each step.")
    result_files: list[str] = []
    estimated_finish: int | None = None
    integrations: list[Any] = []

    @property
    def finished(self) -> bool:
        return self.status in FINISHED


class QueuedJob(Output):
    """What an operator sees of an unfinished job."""

    id: str
    object: Literal["queued_job"] = "queued_job"
    created_at: int
    tenant: str = Field(description="Its name.")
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
