"""The estimate of a job's time and cost, and the measurements that it is computed from.

`Shape` is measured when the job's files are checked, and `Work` is reported as the job trains.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import Field

from tunery.schemas.base import Input, InvalidInputError, Output
from tunery.schemas.job_options import Compute, option

QUANTILES = 64
MAX_VALIDATION_ROWS = 1_000
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Count = Annotated[int, Field(ge=1, le=2**48)]
_TokenCount = Annotated[int, Field(ge=0, le=2**31)]


def shared_length(sequences: Sequence[Sequence[int]]) -> int:
    """Return the length of the prefix that all the sequences have in common."""
    # The first and the last in sorted order differ at least as early as any other pair does.
    first = min(map(tuple, sequences))
    last = max(map(tuple, sequences))
    return next((index for index, token in enumerate(first) if token != last[index]), len(first))


class Estimate(Output):
    """The expected time and cost of a job."""

    object: Literal["fine_tuning.estimate"] = "fine_tuning.estimate"
    amount_micros: int
    seconds: int = Field(
        description="The whole training time, with waits for graders and for turns in a pool, but none for a machine."
    )
    remaining_seconds: int
    compute: Compute = Field(
        "dedicated", description="Where the job is expected to train, which decides what is billed."
    )
    gpus: int = Field(1, description="How many GPUs the job is expected to train on.")
    training_seconds: int | None = Field(
        None,
        description="The time that is billed, times `gpus`. On a shared pool, that is only the job's "
        "share of the pool's time.",
    )
    steps: int
    prompt_tokens: float = Field(description="The mean length of a prompt in the training file.")
    completion_tokens: float = Field(description="The expected mean length of an answer.")
    high_micros: int = Field(description="The cost if every remaining answer ran to `max_completion_tokens`.")
    basis: str = Field(description="What the estimate rests on: model_size, earlier_jobs or this_job.")
    notes: list[str] = []


class ModelSize(Input):
    """The dimensions of a base model that determine the cost of running it."""

    layers: Count
    body_weights: Count  # the parameters in the transformer's layers
    head_weights: Count  # the parameters in the output head
    attention_width: Count  # the width of all query heads together
    cache_width: Count  # the width of all key heads together
    # In a mixture of experts, `body_weights` has only the experts that one token uses.
    other_experts_weights: int = option(0, example=10**9, ge=0, le=2**48)
    active_experts_share: float = option(1.0, example=0.125, gt=0, le=1)
    recurrent_state: int = option(0, example=10**6, ge=0, le=2**48)  # the elements that each sequence holds


class Prompts(Input):
    """A summary of the lengths of a file's prompts, in tokens."""

    rows: Count
    mean: float = Field(ge=0, le=2**31)
    quantiles: list[_TokenCount] = Field(min_length=1, max_length=QUANTILES)
    longest: _TokenCount | None = None
    shared: float = Field(
        0, ge=0, le=2**31, description="The length of the prefix that all the prompts have in common."
    )
    taught: float = Field(
        0, ge=0, le=2**31, description="In a supervised job, the mean number of tokens in a row that are trained on."
    )

    @classmethod
    def of(cls, lengths: Sequence[int], rows: int | None = None, shared: float = 0, taught: float = 0) -> Self:
        """Summarise a list of lengths. If the lengths are only a sample of a file, `rows` is the file's row count."""
        ordered = sorted(lengths)
        quantiles = [ordered[int((index + 0.5) * len(ordered) / QUANTILES)] for index in range(QUANTILES)]
        mean = sum(ordered) / len(ordered)
        return cls(
            rows=rows or len(ordered), mean=mean, quantiles=quantiles, longest=ordered[-1], shared=shared, taught=taught
        )

    @classmethod
    def mixed(cls, files: Sequence["Prompts"], weights: Sequence[float]) -> "Prompts":
        """Summarise the prompts that are drawn from several files in proportion to `weights`."""
        if len(files) == 1:
            return files[0]
        copies = [max(1, round(100 * weight / sum(weights))) for weight in weights]
        lengths = [length for file, count in zip(files, copies, strict=True) for length in file.quantiles * count]
        mixture = cls.of(lengths, sum(file.rows for file in files), fmean([file.shared for file in files], weights))
        return mixture.model_copy(update={"longest": max(file.longest or 0 for file in files)})


class Lengths:
    """Builds a `Prompts` summary from a file's rows, which are added one at a time."""

    def __init__(self) -> None:
        self._lengths = list[int]()
        self._trained_tokens = 0
        self._prefix: Sequence[int] | None = None

    def add(self, token_ids: Sequence[int], taught: int = 0) -> None:
        """Count one row. `taught` is the number of its tokens that a supervised job trains on."""
        self._lengths.append(len(token_ids))
        self._trained_tokens += taught
        self._prefix = token_ids if self._prefix is None else token_ids[: shared_length([self._prefix, token_ids])]

    def prompts(self, rows: int | None = None) -> Prompts:
        return Prompts.of(self._lengths, rows, len(self._prefix or []), self._trained_tokens / len(self._lengths))


class Shape(Input):
    """The sizes of a job's model and of its prompts."""

    size: ModelSize
    training: Prompts
    validation: Prompts | None = None

    @property
    def longest_prompt(self) -> int:
        """Return the length of the longest prompt in either file, or 0 if an older release kept no such count."""
        return max(prompts.longest or 0 for prompts in (self.training, self.validation) if prompts)

    @classmethod
    def of(cls, size: ModelSize, files: Mapping[str, Prompts], weights: Sequence[float]) -> Self:
        """Combine the summaries of a job's files, and refuse a job that has too many validation rows.

        `files` is keyed by the names of the job's inputs. `weights` holds the weight of each of the job's tasks.
        """
        # An input's name ends in "training_file" or "validation_file", after any "tasks.<name>.".
        training, held_out = (
            [prompts for name, prompts in files.items() if split in name.rpartition(".")[2]]
            for split in ("training", "validation")
        )
        row_counts = [prompts.rows for prompts in held_out]
        rows = sum(row_counts)
        if rows > MAX_VALIDATION_ROWS:
            problem = f"the validation files have {rows:,} rows together, and the limit is {MAX_VALIDATION_ROWS:,}"
            raise InvalidInputError(f"tasks: {problem}. Remove some rows.", "tasks")
        validation = Prompts.mixed(held_out, row_counts) if held_out else None
        return cls(size=size, training=Prompts.mixed(training, weights), validation=validation)


class Round(Input):
    """The measurements of one training step, or of one validation."""

    prompts: list[_TokenCount] = Field(min_length=1, max_length=1024)
    answers: list[Annotated[int, Field(ge=-(2**31), le=2**31)]] = Field(
        min_length=1,
        max_length=65_536,
        description="Each answer's length in tokens, negated if the answer was cut off.",
    )
    sampling_seconds: Seconds
    grading_seconds: Seconds
    learning_seconds: Seconds = 0
    # Those three divide the round's real time, so they leave out whatever ran ahead of it. Grading is any wait in which
    # the job had nothing on its pool, so it includes tools. The next two are the pool's whole work for this round.
    pool_sampling_seconds: float | None = option(None, example=1.5, ge=0, le=1e9)
    pool_learning_seconds: float | None = option(None, example=1.5, ge=0, le=1e9)
    learned_groups: int = Field(0, ge=0, le=1000)
    distinct_share: float = Field(
        1,
        ge=0,
        le=1,
        description="The share of the answers' tokens that is left when a prefix that answers share is counted once.",
    )

    @property
    def seconds(self) -> float:
        return self.sampling_seconds + self.grading_seconds + self.learning_seconds

    @property
    def working_seconds(self) -> tuple[float, float]:
        """The seconds of sampling and of learning, without any wait for a turn."""
        if self.pool_sampling_seconds is None:  # an earlier release's runner did the work itself
            return self.sampling_seconds, self.learning_seconds
        return self.pool_sampling_seconds, self.pool_learning_seconds or 0


class Work(Input):
    """How the runner spent its time since its last report, not counting checkpoints."""

    training: Round | None = None
    validation: Round | None = None
    other_seconds: Seconds
    first: bool = Field(description="Whether `other_seconds` is the runner's start-up time.")
