"""Evaluations, which compare models on a file, and promotions, which move an alias to a model that won."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.graders import DEFAULT_TIMEOUT_SECONDS, AnyGrader, PartName, ShortName
from tunery.schemas.hyperparameters import ErrorScore
from tunery.schemas.job_options import refuse_response_format_in_an_environment, response_format_option
from tunery.schemas.jobs import JobError
from tunery.schemas.tools import AnyResponseFormat

MAX_ROWS = 5000
MAX_MODELS = 8

RowSort = Literal["line", "score", "difference", "gap"]
RowFilter = Literal["better", "worse", "different", "same", "errors", "cut_off"]


class Contestant(Input):
    """A model to evaluate, with any settings of its own. A plain string is taken as `model`."""

    model: Name
    label: Name | None = Field(None, description="The model's name in the results. The default is `model`.")
    endpoint: ShortName | None = Field(
        None, description="The saved endpoint that serves the model. Leave it out for a model that Tunery serves."
    )
    system: str | None = Field(None, max_length=100_000, description="A system prompt for this model alone.")
    temperature: float | None = Field(
        None, ge=0, le=2, description="The default is 0, unless `reasoning_effort` is given."
    )
    reasoning_effort: Name | None = None
    max_completion_tokens: int | None = Field(
        None, ge=1, description="Replaces the evaluation's limit, for a model whose reasoning needs more room."
    )
    input_price: float | None = Field(
        None, ge=0, le=1e6, description="The price of an outside model, in dollars per million tokens."
    )
    output_price: float | None = Field(None, ge=0, le=1e6)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: object) -> object:
        return {"model": value} if isinstance(value, str) else value


class EvaluationSettings(Input):
    models: list[Contestant] = Field(
        min_length=1, max_length=MAX_MODELS, description="The models to compare. The first is the baseline."
    )
    grader: AnyGrader
    environment: AnyEnvironment | None = Field(
        None, description="If set, each row is played as an episode in this environment."
    )
    guard_rails: dict[PartName, AnyGrader] = Field(
        {}, max_length=8, description="Further graders, by name. A promotion is rejected if one of their scores falls."
    )
    max_completion_tokens: int = Field(256, ge=1)
    concurrency: int = Field(
        4,
        ge=1,
        le=32,
        description="The number of requests to run at once. Use 1 to measure the latency of a lone request.",
    )
    grader_timeout_seconds: float = Field(DEFAULT_TIMEOUT_SECONDS, ge=0.1, le=120)
    grader_error_score: ErrorScore = 0.0
    response_format: AnyResponseFormat = response_format_option()

    _default_grader = model_validator(mode="before")(graded_by_its_environment)
    _not_in_an_environment = model_validator(mode="after")(refuse_response_format_in_an_environment)

    @property
    def graders(self) -> list[AnyGrader]:
        return [self.grader, *self.guard_rails.values()]


class EvaluationRequest(EvaluationSettings):
    file: Name

    @model_validator(mode="after")
    def _require_distinct_labels(self) -> Self:
        if len({contestant.label or contestant.model for contestant in self.models}) < len(self.models):
            raise ValueError("models: give a label to a model that is listed twice")
        return self


class Outcome(Output):
    """One model's answer to one row."""

    answer: str = ""
    tool_calls: list[dict[str, Any]] = Field([], description="The calls that the answer made, if its row has tools.")
    turns: list[dict[str, Any]] = Field([], description="In an environment, the messages that followed the prompt.")
    finish_reason: str | None = Field(None, description="Null if the model did not answer.")
    score: float | None = Field(None, allow_inf_nan=False)
    parts: dict[str, float | None] = {}
    guard_rails: dict[str, float | None] = {}
    judge_reasoning: str = Field("", description="The reasons that the graders' judge models gave.")
    error: str | None = None
    refusals: list[str] = Field([], description="What the sandbox refused to a grader or to the environment.")
    warnings: list[str] = Field([], description="Why a job might give this answer another score.")
    seconds: float = Field(0, allow_inf_nan=False)
    input_tokens: int = 0
    output_tokens: int = 0


class AnswersReport(Input):
    """One answered row, as an evaluation's workload reports it: row `number` of `total`."""

    number: int = Field(ge=1, le=MAX_ROWS)
    total: int = Field(ge=1, le=MAX_ROWS)
    line: int = Field(ge=0, lt=2**31)
    prompt: str
    item: dict[str, Any] | None = None
    outcomes: list[Outcome]


class SideBySide(Output):
    """One row of an evaluation, with every model's answer."""

    id: str
    object: Literal["evaluation.row"] = "evaluation.row"
    line: int
    prompt: str = Field(description="The user's last message.")
    item: dict[str, Any] | None = Field(
        None, description="The row's fields, cut short if the row is very long. Null if an earlier release answered it."
    )
    outcomes: dict[str, Outcome] = Field(description="Each model's answer and score, by the model's label.")


class Interval(Output):
    """A mean, and its 95% bootstrap interval if there are ten rows or more."""

    mean: float | None
    low: float | None
    high: float | None
    rows: int


class Measure(Output):
    """A model's mean score under one grader."""

    score: Interval
    difference: Interval | None = Field(description="The difference from the baseline model's score, paired by row.")


class ModelResult(Measure):
    """One model's results in an evaluation."""

    label: str
    model: str
    guard_rails: dict[str, Measure]
    errors: int = Field(description="The number of rows on which the model or a grader failed.")
    unanswered: int | None = Field(
        None, description="How many of those errors are the model's own. Null in the results of an earlier release."
    )
    first_error: str | None
    warnings: list[str] = Field([], description="Why a job might score this model's answers differently.")
    first_refusal: str | None = Field(None, description="The first thing that the sandbox refused, if any.")
    truncated: int
    latency_p50: float | None = Field(description="The median time for a whole answer, in milliseconds.")
    latency_p95: float | None
    input_tokens: int
    output_tokens: int
    micros_per_1000_requests: int | None = Field(
        description="The cost of 1,000 such requests. Null for a deployment, or if no prices are known."
    )


class Evaluation(Output):
    id: str
    object: Literal["evaluation"] = "evaluation"
    created_at: int
    status: str = Field(description="queued, running, succeeded or failed.")
    stop_requested: bool = Field(
        False, description="Whether it was asked to stop. It then ends as `failed`, with the error code `stopped`."
    )
    error: JobError | None
    file: str
    settings: dict[str, Any]
    rows_done: int
    total_rows: int | None
    results: list[ModelResult]
    warnings: list[str] = Field([], description="The failures that the scores in `results` leave out or count as 0.")


class PromotionRequest(Input):
    """A request to point an alias at a candidate model, if an evaluation shows that the candidate is better."""

    alias: Name
    model: Name = Field(description="The candidate model.")
    evaluation: Name = Field(
        description="An evaluation of both the candidate and the alias's model. It may still be running."
    )
    guard_rail_tolerance: float = Field(0, ge=0, description="How far a guard rail's mean score may fall.")
    rollback_seconds: int = Field(
        3600, ge=0, le=30 * 86_400, description="How long a replaced deployment keeps running, in case of a rollback."
    )
    canary_weight: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="If set, a winner becomes the alias's canary and gets only this share of its requests.",
    )


class Promotion(Output):
    """The attempt to replace an alias's model, the `incumbent`, with a candidate `model`."""

    id: str
    object: Literal["promotion"] = "promotion"
    created_at: int
    status: str = Field(description="evaluating, deploying, promoted, canary, rejected or failed.")
    reason: str | None
    alias: str
    model: str
    incumbent: str
    evaluation: str
    deployment: str | None = Field(description="The id of the deployment that was made for the candidate, if one was.")
    rollback_until: int | None = Field(description="When the replaced deployment stops.")
