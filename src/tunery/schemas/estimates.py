"""What a job is expected to take, and what that is worked out from."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, Output

QUANTILES = 64
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**48)]


class Estimate(Output):
    object: Literal["fine_tuning.estimate"] = "fine_tuning.estimate"
    amount_micros: int
    seconds: int = Field(description="Of training, without any wait for a machine.")
    remaining_seconds: int
    steps: int
    prompt_tokens: float = Field(description="The mean over the training file.")
    completion_tokens: float = Field(description="The mean that is expected of an answer.")
    high_micros: int = Field(description="If every answer from here on ran to `max_completion_tokens`.")
    basis: str = Field(description="model_size, earlier_jobs or this_job.")
    notes: list[str] = []


class ModelSize(Input):
    layers: Count
    body_weights: Count
    head_weights: Count
    attention_width: Count  # over all query heads
    cache_width: Count  # over all key heads


class Prompts(Input):
    """The lengths of a file's prompts, in tokens."""

    rows: Count
    mean: float = Field(ge=0, le=2**31)
    quantiles: list[Annotated[int, Field(ge=0, le=2**31)]] = Field(min_length=1, max_length=QUANTILES)

    @classmethod
    def of(cls, lengths: Sequence[int], rows: int | None = None) -> Self:
        """`rows` is for lengths that are a sample."""
        ordered = sorted(lengths)
        quantiles = [ordered[int((at + 0.5) * len(ordered) / QUANTILES)] for at in range(QUANTILES)]
        return cls(rows=rows or len(ordered), mean=sum(ordered) / len(ordered), quantiles=quantiles)


class Shape(Input):
    size: ModelSize
    training: Prompts
    validation: Prompts | None = None


class Round(Input):
    """One training step, or one validation."""

    prompts: list[Annotated[int, Field(ge=0, le=2**31)]] = Field(min_length=1, max_length=1000)
    answers: list[Annotated[int, Field(ge=-(2**31), le=2**31)]] = Field(
        min_length=1, max_length=20_000, description="Tokens. Negative for one that was cut off."
    )
    sampling_seconds: Seconds
    grading_seconds: Seconds
    learning_seconds: Seconds = 0
    learned_groups: int = Field(0, ge=0, le=1000)

    @property
    def seconds(self) -> float:
        return self.sampling_seconds + self.grading_seconds + self.learning_seconds


class Work(Input):
    """Where the time since the last report went, but for checkpoints."""

    training: Round | None = None
    validation: Round | None = None
    other_seconds: Seconds
    first: bool = Field(description="Whether the other seconds are the runner's start.")
