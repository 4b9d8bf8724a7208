"""Fine-tuning jobs, their events and their checkpoints."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.estimates import Estimate
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.usage import Micros

FINISHED = ("succeeded", "failed", "cancelled")
MAX_METADATA_PAIRS = 16
Level = Literal["info", "warn", "error"]
Metadata = Annotated[
    dict[Annotated[Name, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=MAX_METADATA_PAIRS),
]


class Reinforcement(Input):
    grader: AnyGrader
    evaluation_grader: AnyGrader | None = Field(None, description="Scores validation answers, and is never trained on.")
    hyperparameters: Hyperparameters = Hyperparameters()


class Method(Input):
    type: Literal["reinforcement"]
    reinforcement: Reinforcement

    @model_validator(mode="before")
    @classmethod
    def _only_reinforcement(cls, method: object) -> object:
        if isinstance(method, dict) and method.get("type") in ("supervised", "dpo"):
            raise ValueError(f'the type "{method["type"]}" is not supported; use "reinforcement", with a grader')
        return method


class JobRequest(Input):
    model: Name
    training_file: Name
    validation_file: Name | None = None
    method: Method
    hyperparameters: Hyperparameters | None = Field(None, description="Those in `method` take precedence.")
    suffix: str | None = Field(None, max_length=64)
    seed: int | None = Field(None, ge=0, lt=2**63)
    metadata: Metadata | None = None
    integrations: list[Any] | None = None
    budget_micros: Micros | None = Field(None, description="The job pauses once it has cost this much.")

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


class ForkRequest(Input):
    """What is left out is as in the job that is forked."""

    step: int | None = Field(None, ge=0, lt=2**31, description="A checkpoint's, or 0. By default the last.")
    grader: AnyGrader | None = None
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
    training_file: str
    validation_file: str | None
    method: dict[str, Any]
    hyperparameters: dict[str, Any]
    seed: int
    user_provided_suffix: str | None
    metadata: dict[str, str] | None
    trained_tokens: int | None
    best_model: str | None = Field(None, description="The checkpoint that did best in validation.")
    paused_for: str | None = Field(
        None, description="request, review, budget, monthly_cap, payment, or an alarm's kind."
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
