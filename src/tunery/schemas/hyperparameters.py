"""A job's hyperparameters: their names, ranges and meanings."""

import math
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from tunery.schemas.base import Input
from tunery.schemas.graders import DEFAULT_TIMEOUT_SECONDS
from tunery.schemas.job_options import option
from tunery.schemas.models import FULL_BITS, RANK_CEILING, BaseBits

MAX_SCORE = 1e9
MAX_GROUP_SIZE = 64
MAX_GRADER_WORKERS = 32
MAX_STALENESS = 8
MAX_STEPS = 100_000
Recipe = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo"]
Alarm = Literal[
    "reward_hacking", "collapse", "same_answer", "length_drift", "truncation", "no_variance", "grader_errors"
]
# The others need a grader, which a trainer does not have.
TRAINER_ALARMS: tuple[Alarm, ...] = ("collapse", "same_answer", "length_drift", "truncation", "no_variance")

# The hyperparameters whose defaults depend on the recipe.
RECIPE_SETTINGS = ("sampling_rounds", "overlong_tokens", "updates_per_step")
# The hyperparameters that are accepted for OpenAI's clients, and have no effect.
WITHOUT_EFFECT = ("eval_samples", "reasoning_effort")
# The hyperparameters that apply to a supervised job.
SUPERVISED = frozenset(
    """
    batch_size n_epochs max_steps learning_rate learning_rate_multiplier lora_rank lora_alpha thinking eval_interval
    keep_checkpoints review_every base_bits
    """.split()  # noqa: SIM905
)
# The hyperparameters that apply to a trainer, whose job has the method "external".
EXTERNAL = frozenset(
    """
    learning_rate lora_rank lora_alpha kl_coef recipe updates_per_step max_completion_tokens thinking keep_checkpoints
    base_bits pause_on_alarm
    """.split()  # noqa: SIM905
)


def recipe_defaults(recipe: Recipe, max_completion_tokens: int) -> dict[str, int]:
    """Return the defaults that a recipe (a variant of GRPO) changes."""
    if recipe == "dapo":
        return {"sampling_rounds": 3, "overlong_tokens": max_completion_tokens // 5}
    # GSPO and CISPO differ from GRPO in how they clip. A step's first update clips nothing, so they need a second.
    return {"updates_per_step": 2} if recipe in ("gspo", "cispo") else {}


def _score_or_skip(score: Any) -> object:
    if score == "skip" or (type(score) in (int, float) and abs(score) <= MAX_SCORE):
        return score
    raise ValueError(f'must be "skip" or a number within ±{MAX_SCORE:g}')


ErrorScore = Annotated[float | Literal["skip"], BeforeValidator(_score_or_skip)]


class Hyperparameters(Input):
    """The settings of a job's training.

    A hyperparameter that is left out, null or "auto" takes its default. A job reports the values that it uses.
    """

    model_config = ConfigDict(strict=True)

    batch_size: int = Field(4, ge=1, le=256, description="Prompts per step.")
    group_size: int = Field(8, ge=2, le=MAX_GROUP_SIZE, description="Answers sampled per prompt.")
    n_epochs: int = Field(1, ge=1, le=50, description="Passes over the training file.")
    max_steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="Steps to train for. Overrides `n_epochs`.")
    learning_rate: float = Field(
        1e-4, gt=0, le=1, description="Stays constant through the job. The default depends on the base model."
    )
    learning_rate_multiplier: float = Field(1.0, gt=0, le=1000, description="Multiplies `learning_rate`.")
    max_completion_tokens: int = Field(256, ge=1, description="The most tokens in a sampled answer.")
    temperature: float = Field(
        1.0, ge=0.01, le=2, description="The temperature at which training answers are sampled. Validation is greedy."
    )
    lora_rank: int = Field(
        16, ge=1, le=RANK_CEILING, description="The adapter's rank, up to the model's `max_lora_rank`."
    )
    lora_alpha: int = Field(
        32, ge=1, le=1024, description="Scales the adapter's effect. The default is twice the rank."
    )
    base_bits: BaseBits = option(
        FULL_BITS,
        example=4,
        description="4 or 8 quantises the base model's weights while the job trains, to save memory (QLoRA). "
        "16 leaves them as they are.",
    )
    kl_coef: float = Field(
        0.0, ge=0, le=10, description="The weight of the KL penalty, which keeps the model near its starting point."
    )
    recipe: Recipe = Field(
        "grpo",
        description="The loss, and the defaults of `sampling_rounds`, `overlong_tokens` and `updates_per_step`.",
    )
    sampling_rounds: int = Field(
        1,
        ge=1,
        le=4,
        description="The most batches that a step may sample, to replace groups whose answers all scored the same.",
    )
    overlong_tokens: int = Field(
        0, ge=0, description="A length penalty grows from 0 to 1 over this many tokens before `max_completion_tokens`."
    )
    updates_per_step: int = Field(1, ge=1, le=8, description="How many times a step's answers are learned from.")
    max_staleness: int = option(
        0,
        example=2,
        ge=0,
        le=MAX_STALENESS,
        description="How many steps sampling and grading may run ahead of learning. At 0, each step learns from "
        "answers of the latest weights.",
    )
    mask_truncated: bool = Field(False, description="Whether answers that were cut off are left out of the loss.")
    thinking: bool = Field(
        False, description="Whether the model reasons before it answers, in training and when served."
    )
    eval_interval: int = Field(10, ge=1, description="Steps between validations. Each one saves a checkpoint.")
    keep_checkpoints: int = Field(
        3,
        ge=1,
        le=100,
        description="How many of the best checkpoints are kept, besides the last. A trainer keeps its latest.",
    )
    review_every: int | None = Field(None, ge=1, description="Pause for review each time this many steps have passed.")
    pause_on_alarm: bool | list[Alarm] = Field(
        False, description="True to pause on any alarm, or a list of the alarms to pause on."
    )
    grader_timeout_seconds: float = Field(
        DEFAULT_TIMEOUT_SECONDS, ge=0.1, le=120, description="The grader's time limit for each answer."
    )
    max_grader_workers: int = option(
        MAX_GRADER_WORKERS,
        example=1,
        ge=1,
        le=MAX_GRADER_WORKERS,
        description="The most groups that are graded at once. At 1, one process gets a step's groups in order.",
    )
    grader_error_score: ErrorScore = Field(
        0.0, description='The score of an answer on which the grader fails. "skip" leaves the answer out.'
    )
    compute_multiplier: float = Field(1.0, ge=0.00001, le=10, description="Scales the default `group_size`.")
    eval_samples: int = Field(
        1, ge=1, description="Accepted for OpenAI's clients. It has no effect, because validation is greedy."
    )
    reasoning_effort: Literal["default", "none", "minimal", "low", "medium", "high", "xhigh", "max"] = Field(
        "default", description="Accepted for OpenAI's clients. It has no effect."
    )

    @model_validator(mode="before")
    @classmethod
    def _auto_means_default(cls, body: object) -> object:
        if not isinstance(body, dict):
            return body
        # An unknown name is kept, so that a misspelt one is refused.
        return {
            name: value for name, value in body.items() if name not in cls.model_fields or value not in ("auto", None)
        }

    @field_validator("pause_on_alarm", mode="wrap")
    @classmethod
    def _parse_alarms(cls, value: object, validate: Any) -> object:
        """Accept a comma-separated string too, and give one error message instead of one for each type in the union."""
        try:
            return validate(value.split(",") if isinstance(value, str) else value)
        except ValueError:
            raise ValueError(f"must be true, false or a list of {', '.join(get_args(Alarm))}") from None

    def given(self) -> dict[str, Any]:
        """Return the hyperparameters that were set, even to a default that is left out of JSON."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def steps_for(self, rows: int) -> int:
        """Return the number of steps that a job takes on a training file with this many rows."""
        return self.max_steps or math.ceil(rows * self.n_epochs / self.batch_size)

    def too_many_steps(self, rows: int) -> str | None:
        """Return an error message if training on this many rows would exceed MAX_STEPS, and otherwise None."""
        steps = self.steps_for(rows)
        problem = f"The job would take {steps:,} steps, and the limit is {MAX_STEPS:,}. Set max_steps to that or less."
        return problem if steps > MAX_STEPS else None

    def pauses_on(self, alarm: str) -> bool:
        return self.pause_on_alarm if isinstance(self.pause_on_alarm, bool) else alarm in self.pause_on_alarm
