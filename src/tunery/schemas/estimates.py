"""What a job is expected to take, and what that is worked out from."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, InvalidInputError, Output

QUANTILES = 64
MAX_VALIDATION_ROWS = 1_000
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**48)]


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """How many tokens they all begin with."""
    low, high = min(map(tuple, sequences)), max(map(tuple, sequences))
    return next((at for at, (one, other) in enumerate(zip(low, high, strict=False)) if one != other), len(low))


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
    longest: int | None = Field(None, ge=0, le=2**31)
    shared: float = Field(0, ge=0, le=2**31, description="Those that they all begin with.")
    taught: float = Field(0, ge=0, le=2**31, description="In a supervised job, those of a row that are trained on.")

    @classmethod
    def of(cls, lengths: Sequence[int], rows: int | None = None, shared: float = 0, taught: float = 0) -> Self:
        """`rows` is for lengths that are a sample."""
        ordered = sorted(lengths)
        quantiles = [ordered[int((at + 0.5) * len(ordered) / QUANTILES)] for at in range(QUANTILES)]
        mean = sum(ordered) / len(ordered)
        return cls(
            rows=rows or len(ordered), mean=mean, quantiles=quantiles, longest=ordered[-1], shared=shared, taught=taught
        )

    @classmethod
    def mixed(cls, files: Sequence["Prompts"], weights: Sequence[float]) -> "Prompts":
        if len(files) == 1:
            return files[0]
        copies = [max(1, round(100 * weight / sum(weights))) for weight in weights]
        lengths = [length for file, count in zip(files, copies, strict=True) for length in file.quantiles * count]
        mixture = cls.of(lengths, sum(file.rows for file in files), fmean([file.shared for file in files], weights))
        return mixture.model_copy(update={"longest": max(file.longest or 0 for file in files)})


class Lengths:
    """Measures a file's rows, given their tokens one at a time."""

    def __init__(self) -> None:
        self._lengths, self._taught = list[int](), 0
        self._shared: Sequence[int] | None = None

    def add(self, token_ids: Sequence[int], taught: int = 0) -> None:
        self._lengths.append(len(token_ids))
        self._taught += taught
        self._shared = token_ids if self._shared is None else token_ids[: shared_length([self._shared, token_ids])]

    def prompts(self, rows: int | None = None) -> Prompts:
        return Prompts.of(self._lengths, rows, len(self._shared or []), self._taught / len(self._lengths))


class Shape(Input):
    size: ModelSize
    training: Prompts
    validation: Prompts | None = None

    @property
    def longest_prompt(self) -> int:
        """The tokens in the longest prompt of either file, or 0 if the release that admitted the job kept no count."""
        return max(each.longest or 0 for each in (self.training, self.validation) if each)

    @classmethod
    def of(cls, size: ModelSize, files: Mapping[str, Prompts], weights: Sequence[float]) -> Self:
        """`files` are by the names of a job's inputs, and `weights` are its tasks'."""
        training, held_out = (
            [each for name, each in files.items() if split in name.rpartition(".")[2]]
            for split in ("training", "validation")
        )
        if (rows := sum(each.rows for each in held_out)) > MAX_VALIDATION_ROWS:
            problem = f"the validation files have {rows:,} rows together, and the limit is {MAX_VALIDATION_ROWS:,}"
            raise InvalidInputError(f"tasks: {problem}. Remove some.", "tasks")
        validation = Prompts.mixed(held_out, [each.rows for each in held_out]) if held_out else None
        return cls(size=size, training=Prompts.mixed(training, weights), validation=validation)


class Round(Input):
    """One training step, or one validation."""

    prompts: list[Annotated[int, Field(ge=0, le=2**31)]] = Field(min_length=1, max_length=1024)
    answers: list[Annotated[int, Field(ge=-(2**31), le=2**31)]] = Field(
        min_length=1, max_length=65_536, description="Tokens. Negative for one that was cut off."
    )
    sampling_seconds: Seconds
    grading_seconds: Seconds
    learning_seconds: Seconds = 0
    learned_groups: int = Field(0, ge=0, le=1000)
    distinct_share: float = Field(
        1, ge=0, le=1, description="Of the answers' tokens, those that no other has in that place."
    )

    @property
    def seconds(self) -> float:
        return self.sampling_seconds + self.grading_seconds + self.learning_seconds


class Work(Input):
    """Where the time since the last report went, but for checkpoints."""

    training: Round | None = None
    validation: Round | None = None
    other_seconds: Seconds
    first: bool = Field(description="Whether the other seconds are the runner's start.")
