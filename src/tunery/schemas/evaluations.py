"""Comparing models on a file, and moving an alias to the winner."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.graders import DEFAULT_TIMEOUT_SECONDS, AnyGrader, PartName, ShortName
from tunery.schemas.hyperparameters import ErrorScore
from tunery.schemas.jobs import JobError

MAX_ROWS = 5000
MAX_MODELS = 8


class Contestant(Input):
    """A model's name alone stands for one with only `model` set."""

    model: Name
    label: Name | None = Field(None, description="What the results call it. By default its model's name.")
    endpoint: ShortName | None = Field(None, description="A saved endpoint. Without one, the model is served here.")
    system: str | None = Field(None, max_length=100_000, description="A system prompt for this model alone.")
    temperature: float | None = Field(None, ge=0, le=2, description="0, unless `reasoning_effort` is given.")
    reasoning_effort: Name | None = None
    max_completion_tokens: int | None = Field(None, ge=1, description="For a model whose reasoning needs more room.")
    input_price: float | None = Field(None, ge=0, le=1e6, description="An outside model's, in dollars a million.")
    output_price: float | None = Field(None, ge=0, le=1e6)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: object) -> object:
        return {"model": given} if isinstance(given, str) else given


class EvaluationSettings(Input):
    models: list[Contestant] = Field(min_length=1, max_length=MAX_MODELS, description="The first is the baseline.")
    grader: AnyGrader
    environment: AnyEnvironment | None = Field(None, description="Each row is then an episode in it.")
    guard_rails: dict[PartName, AnyGrader] = Field({}, max_length=8, description="Scores that must not fall.")
    max_completion_tokens: int = Field(256, ge=1)
    concurrency: int = Field(4, ge=1, le=32, description="Requests at once. Use 1 for the latency of a lone request.")
    grader_timeout_seconds: float = Field(DEFAULT_TIMEOUT_SECONDS, ge=0.1, le=120)
    grader_error_score: ErrorScore = 0.0

    _by_default = model_validator(mode="before")(graded_by_its_environment)

    @property
    def graders(self) -> list[AnyGrader]:
        return [self.grader, *self.guard_rails.values()]


class EvaluationRequest(EvaluationSettings):
    file: Name

    @model_validator(mode="after")
    def _told_apart(self) -> Self:
        if len({each.label or each.model for each in self.models}) < len(self.models):
            raise ValueError("models: give a label to a model that is listed twice")
        return self


class Outcome(Output):
    """One model's answer to one row."""

    answer: str = ""
    turns: list[dict[str, Any]] = Field([], description="In an environment, the messages that followed the prompt.")
    finish_reason: str | None = Field(None, description="Null if the model did not answer.")
    score: float | None = Field(None, allow_inf_nan=False)
    parts: dict[str, float | None] = {}
    guard_rails: dict[str, float | None] = {}
    error: str | None = None
    seconds: float = Field(0, allow_inf_nan=False)
    input_tokens: int = 0
    output_tokens: int = 0


class AnswersReport(Input):
    number: int = Field(ge=1, le=MAX_ROWS)
    total: int = Field(ge=1, le=MAX_ROWS)
    line: int = Field(ge=0, lt=2**31)
    prompt: str
    outcomes: list[Outcome]


class SideBySide(Output):
    id: str
    object: Literal["evaluation.row"] = "evaluation.row"
    line: int
    prompt: str = Field(description="The user's last message.")
    outcomes: dict[str, Outcome] = Field(description="By label.")


class Interval(Output):
    """A mean, and its 95% bootstrap interval if there are ten rows or more."""

    mean: float | None
    low: float | None
    high: float | None
    rows: int


class Measure(Output):
    score: Interval
    difference: Interval | None = Field(description="From the baseline, paired by row.")


class ModelResult(Measure):
    label: str
    model: str
    guard_rails: dict[str, Measure]
    errors: int = Field(description="Rows on which the model or a grader failed.")
    first_error: str | None
    truncated: int
    latency_p50: float | None = Field(description="Milliseconds for a whole answer.")
    latency_p95: float | None
    input_tokens: int
    output_tokens: int
    micros_per_1000_requests: int | None = Field(description="Null without prices, and for a deployment.")


class Evaluation(Output):
    id: str
    object: Literal["evaluation"] = "evaluation"
    created_at: int
    status: str = Field(description="queued, running, succeeded or failed.")
    error: JobError | None
    file: str
    settings: dict[str, Any]
    rows_done: int
    total_rows: int | None
    results: list[ModelResult]


class PromotionRequest(Input):
    alias: Name
    model: Name = Field(description="The candidate.")
    evaluation: Name = Field(description="One that has the candidate and the alias's model. It may still be running.")
    guard_rail_tolerance: float = Field(0, ge=0, description="How far a guard rail's mean may fall.")
    rollback_seconds: int = Field(3600, ge=0, le=30 * 86_400, description="How long a replaced deployment runs on.")
    canary_weight: float | None = Field(None, gt=0, lt=1, description="A winner gets this share, not the alias.")


class Promotion(Output):
    id: str
    object: Literal["promotion"] = "promotion"
    created_at: int
    status: str = Field(description="evaluating, deploying, promoted, canary, rejected or failed.")
    reason: str | None
    alias: str
    model: str
    incumbent: str
    evaluation: str
    deployment: str | None = Field(description="The id of the successor that it made, if it made one.")
    rollback_until: int | None = Field(description="When the replaced deployment stops.")
