"""A job's hyperparameters: their names, ranges and meanings."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tunery.schemas.base import Input
from tunery.schemas.graders import DEFAULT_TIMEOUT_SECONDS
from tunery.schemas.models import MAX_RANK

MAX_SCORE = 1e9
MAX_GROUP_SIZE = 64
MAX_STEPS = 100_000
Recipe = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo"]
Alarm = Literal["reward_hacking", "same_answer", "length_drift", "truncation", "no_variance", "grader_errors"]

RECIPE_SETTINGS = ("sampling_rounds", "overlong_tokens", "updates_per_step")
# Those that apply to a supervised job.
SUPERVISED = frozenset(
    """
    batch_size n_epochs max_steps learning_rate learning_rate_multiplier lora_rank lora_alpha thinking eval_interval
    keep_checkpoints review_every
    """.split()  # noqa: SIM905
)
# And to a trainer.
EXTERNAL = frozenset(
    """
    learning_rate lora_rank lora_alpha kl_coef recipe updates_per_step max_completion_tokens thinking keep_checkpoints
    """.split()  # noqa: SIM905
)


def recipe_defaults(recipe: Recipe, max_completion_tokens: int) -> dict[str, int]:
    if recipe == "dapo":
        return {"sampling_rounds": 3, "overlong_tokens": max_completion_tokens // 5}
    # What sets these apart is how they clip, and a step's first update clips nothing.
    return {"updates_per_step": 2} if recipe in ("gspo", "cispo") else {}


def _score_or_skip(score: Any) -> object:
    if score == "skip" or (type(score) in (int, float) and abs(score) <= MAX_SCORE):
        return score
    raise ValueError(f'must be "skip" or a number within ±{MAX_SCORE:g}')


ErrorScore = Annotated[float | Literal["skip"], BeforeValidator(_score_or_skip)]


class Hyperparameters(Input):
    """Leaving one out, null and "auto" all mean the default. A job reports the values that it uses."""

    model_config = ConfigDict(strict=True)

    batch_size: int = Field(4, ge=1, le=256, description="Prompts per step.")
    group_size: int = Field(8, ge=2, le=MAX_GROUP_SIZE, description="Samples per prompt.")
    n_epochs: int = Field(1, ge=1, le=50, description="Passes over the training file.")
    max_steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="Overrides `n_epochs`.")
    learning_rate: float = Field(1e-4, gt=0, le=1, description="Constant. The default is the base model's.")
    learning_rate_multiplier: float = Field(1.0, gt=0, le=1000, description="Multiplies `learning_rate`.")
    max_completion_tokens: int = Field(256, ge=1, description="Longest sampled answer.")
    temperature: float = Field(1.0, ge=0.01, le=2, description="For training samples; validation is greedy.")
    lora_rank: int = Field(16, ge=1, le=MAX_RANK, description="On every linear layer but the output head.")
    lora_alpha: int = Field(32, ge=1, le=1024, description="The default is twice the rank.")
    kl_coef: float = Field(0.0, ge=0, le=10, description="Weight of the KL penalty against the starting model.")
    recipe: Recipe = Field("grpo", description="The loss, and the defaults of the next three.")
    sampling_rounds: int = Field(
        1, ge=1, le=4, description="Batches that a step may sample to replace groups with no signal."
    )
    overlong_tokens: int = Field(0, ge=0, description="Over so many last tokens, an answer's score falls by up to 1.")
    updates_per_step: int = Field(1, ge=1, le=8, description="Times that each step's answers are learned from.")
    mask_truncated: bool = Field(False, description="Whether answers that were cut off are left out of the loss.")
    thinking: bool = Field(False, description="Whether the model reasons first, in training and when served.")
    eval_interval: int = Field(10, ge=1, description="Steps between validations, each with a checkpoint.")
    keep_checkpoints: int = Field(3, ge=1, le=100, description="How many of the best are kept, besides the last.")
    review_every: int | None = Field(None, ge=1, description="Pause after every so many steps.")
    pause_on_alarm: bool | list[Alarm] = Field(False, description="Pause on any alarm, or on those listed.")
    grader_timeout_seconds: float = Field(DEFAULT_TIMEOUT_SECONDS, ge=0.1, le=120, description="Per sample.")
    grader_error_score: ErrorScore = Field(
        0.0, description='The score of a sample whose grader fails; "skip" leaves the sample out.'
    )
    compute_multiplier: float = Field(1.0, ge=0.00001, le=10, description="Scales the default `group_size`.")
    eval_samples: int = Field(1, ge=1, description="No effect, because validation is greedy.")
    reasoning_effort: Literal["default", "low", "medium", "high"] = Field("default", description="No effect.")

    @model_validator(mode="before")
    @classmethod
    def _auto_means_default(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if k not in cls.model_fields or v not in ("auto", None)}

    @field_validator("pause_on_alarm", mode="wrap")
    @classmethod
    def _one_message(cls, given: object, validate: Any) -> object:
        try:
            return validate(given.split(",") if isinstance(given, str) else given)
        except ValueError:
            raise ValueError(f"must be true, false or a list of {', '.join(get_args(Alarm))}") from None

    def steps_for(self, rows: int) -> int:
        return self.max_steps or math.ceil(rows * self.n_epochs / self.batch_size)

    def too_many_steps(self, rows: int) -> str | None:
        steps = self.steps_for(rows)
        problem = f"The job would take {steps:,} steps, and the limit is {MAX_STEPS:,}. Lower n_epochs."
        return problem if steps > MAX_STEPS else None

    def pauses_on(self, alarm: str) -> bool:
        return self.pause_on_alarm if isinstance(self.pause_on_alarm, bool) else alarm in self.pause_on_alarm
