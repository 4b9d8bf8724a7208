"""The operations that a training pool offers on an adapter, and their results. All of them work on token ids.

A training pool holds one base model, and trains many adapters of it. Each job's runner is a client of these routes:

- `PUT /files/{name}` and `GET /files/{name}` carry an adapter's files to and from the pool.
- `PUT /operations/{number}` starts an operation. Numbers count up from 1, and a repeated number starts nothing.
- `GET /operations/{number}` returns how that operation stands. Like `PUT`, it waits briefly for the end.
- `DELETE /operations/{number}` abandons it, if that is still possible.

An adapter has one operation at a time. Its samplings run beside that and beside each other, and are numbered apart:

- `PUT /samplings/{number}` starts a `Sample`. A repeated number starts nothing. See `fits_in_flight` for the limits.
- `GET /answers/{number}` waits briefly for `SamplingNews`. Its numbers count replies, and a repeat gets the same reply.
- `DELETE /samplings/{number}` abandons all the samplings, if that is the number of the latest.

The caller's token says which adapter is meant, so no request names one.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunery.schemas.attempts import EventReport
from tunery.schemas.hyperparameters import Hyperparameters, Recipe
from tunery.schemas.models import MAX_SAMPLED_ROWS, RANK_CEILING

MAX_OPERATION_BYTES = 64 * 1024 * 1024
MAX_ROWS_IN_FLIGHT = 8 * MAX_SAMPLED_ROWS
KEPT_STEPS = 64  # the time of samplings is remembered for this many steps, which is far more than are ever in flight
MAX_GRADIENT_NORM = 1.0

TokenIds = list[Annotated[int, Field(ge=0, lt=2**31)]]
JsonSchema = dict[str, Any]


class Wire(BaseModel):
    """The base of every operation and result."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Datum(Wire):
    """One sequence, and the tokens to score in it. Every list but `token_ids` has one entry for each scored token."""

    token_ids: TokenIds = Field(min_length=1, description="The model's input.")
    positions: TokenIds = Field(min_length=1, description="The place in the input that predicts each target.")
    targets: TokenIds
    values: dict[str, list[float]] = Field({}, description="What the loss needs for each target, such as `weights`.")
    advantage: float = Field(0, description="The whole sequence's advantage, for a recipe's loss.")
    schema_index: int | None = Field(None, ge=0, description="Which of the request's `schemas` held the targets.")

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        if {len(self.targets), *map(len, self.values.values())} != {len(self.positions)}:
            raise ValueError("positions, targets and each list of values must have the same length")
        if max(self.positions) >= len(self.token_ids):
            raise ValueError("a position lies beyond the end of token_ids")
        return self


class RecipeLoss(Wire):
    """The loss of GRPO or one of its variants. Summed over all the data of a step, it is TRL's loss for that step.

    A datum's values are `sampler_logprobs`, `reference_logprobs` if there is a KL penalty, and `old_logprobs` unless
    the current weights are the old policy.
    """

    kind: Literal["recipe"] = "recipe"
    recipe: Recipe
    kl_coef: float = Field(ge=0)
    max_completion_tokens: int = Field(ge=1)
    corrects_mismatch: bool = Field(description="Whether to weight each token by how far its sampler was off.")
    step_rollouts: int = Field(ge=1)
    step_tokens: int = Field(ge=1)


class TokenLoss(Wire):
    """A loss that is summed over the data. `learner/token_losses.py` has each one's values and settings."""

    kind: Literal["tokens"] = "tokens"
    name: str = Field(max_length=100)
    config: dict[str, float | str] = {}


Loss = Annotated[RecipeLoss | TokenLoss, Field(discriminator="kind")]


class Create(Wire):
    """Create the caller's adapter. Gives `Created`."""

    operation: Literal["create"] = "create"
    rank: int = Field(ge=1, le=RANK_CEILING)
    alpha: int = Field(ge=1)
    seed: int
    warm_start: bool = Field(False, description="Whether to start from the adapter's files that were sent.")
    keeps_reference: bool = Field(False, description="Whether to keep the starting weights, for a KL penalty.")
    layers: Literal["all", "attention", "mlp"] = "all"

    @classmethod
    def for_job(cls, settings: Hyperparameters, seed: int, warm_start: bool = False) -> Self:
        return cls(
            rank=settings.lora_rank,
            alpha=settings.lora_alpha,
            seed=seed,
            warm_start=warm_start,
            keeps_reference=bool(settings.kl_coef),
        )


class Created(Wire):
    """What a caller must know of the pool that holds its adapter."""

    context_length: int  # the most tokens in one sequence, which the pool's memory may have shortened
    vocabulary_size: int
    end_ids: list[int]  # the tokens that end the assistant's turn
    sampling_tokens: int  # about how many tokens, prompts included, are sampled as one batch
    exact_sampler: bool  # false if the sampler's arithmetic differs from the learner's, as vLLM's does
    notices: list[EventReport] = []  # what the tenant should be told, such as that a slower path is used


class Prompt(Wire):
    token_ids: TokenIds = Field(min_length=1)
    count: int = Field(1, ge=1, le=MAX_SAMPLED_ROWS, description="How many answers to sample.")
    schema_index: int | None = Field(None, ge=0, description="Which of the request's `schemas` holds the answers.")
    seed: int | None = Field(None, ge=0, lt=2**63, description="With this, its answers do not depend on the others.")
    max_tokens: int | None = Field(None, ge=1, description="A lower limit than the request's.")


class Sample(Wire):
    """Sample answers from the adapter's weights as they are when this starts on the pool. Earlier steps go first."""

    prompts: list[Prompt] = Field(min_length=1)
    schemas: list[JsonSchema] = []
    max_tokens: int = Field(ge=1)
    temperature: float = Field(1.0, ge=0, le=2)  # a huge one can draw an unknown token, which on a GPU ends the pool
    seed: int | None = Field(None, ge=0, lt=2**63)
    step: int = Field(0, ge=0, description="The caller's step that the answers are for. See `Save.step`.")

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if sum(prompt.count for prompt in self.prompts) > MAX_SAMPLED_ROWS:
            raise ValueError(f"one request may sample at most {MAX_SAMPLED_ROWS} answers")
        _require_schemas([prompt.schema_index for prompt in self.prompts], self.schemas)
        return self


class Answer(Wire):
    token_ids: list[int]
    logprobs: list[float]  # after temperature
    finish_reason: Literal["stop", "length"]
    version: int = 0  # how many updates the weights that drew it had had


class _Scoring(Wire):
    data: list[Datum] = Field(min_length=1)
    schemas: list[JsonSchema] = []
    temperature: float = Field(1.0, gt=0)

    @model_validator(mode="after")
    def _schemas_exist(self) -> Self:
        _require_schemas([datum.schema_index for datum in self.data], self.schemas)
        return self


class Forward(_Scoring):
    """Score the data's targets, and work out the loss if one is given. Gives `Scored`."""

    operation: Literal["forward"] = "forward"
    loss: Loss | None = None
    reference: bool = Field(False, description="Whether to use the weights that the adapter was created with.")


class ForwardBackward(_Scoring):
    """Add the loss's gradient to the adapter's. If it fails, the gradient stays as it was. Gives `Scored`."""

    operation: Literal["forward_backward"] = "forward_backward"
    loss: Loss


class Scored(Wire):
    logprobs: list[list[float]]  # of each datum's targets
    top_count: int  # how many of the targets were the likeliest token
    loss: float
    metrics: dict[str, float] = {}  # means over the targets


class OptimStep(Wire):
    """Take a step of AdamW along the gradient, and clear the gradient. Gives `Stepped`."""

    operation: Literal["optim_step"] = "optim_step"
    learning_rate: float = Field(ge=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.999, ge=0, lt=1)
    eps: float = Field(1e-8, ge=0)
    weight_decay: float = Field(0, ge=0)
    max_gradient_norm: float | None = Field(MAX_GRADIENT_NORM, gt=0, description="Null means no clipping.")


class Stepped(Wire):
    gradient_norm: float  # before clipping
    version: int


class Save(Wire):
    """Write the adapter's files, for the caller to fetch. Gives `Stored`."""

    operation: Literal["save"] = "save"
    with_optimizer: bool = True
    step: int | None = Field(
        None, ge=0, description="Samplings for later steps are left out of the time that is saved."
    )


class Load(Wire):
    """Replace the adapter's weights and its optimiser's state with the files that were sent. Gives `Stored`."""

    operation: Literal["load"] = "load"
    with_optimizer: bool = Field(True, description="If false, the optimiser starts afresh.")


class Stored(Wire):
    version: int


Operation = Annotated[Create | Forward | ForwardBackward | OptimStep | Save | Load, Field(discriminator="operation")]


class Failure(Wire):
    """Why an operation or a sampling failed. The adapter is as it was before."""

    code: Literal[
        "invalid_input",
        "does_not_fit",
        "not_finite",
        "out_of_memory",
        "invalid_adapter",
        "abandoned",
        "internal_error",
    ]
    message: str
    param: str | None = None


ABANDONED = Failure(code="abandoned", message="The operation was abandoned.")


class OperationStatus(Wire):
    """How an operation stands. It has ended once it has a `result` or a `failure`."""

    result: Created | Scored | Stepped | Stored | None = None
    failure: Failure | None = None
    seconds: float  # the adapter's share of the pool's time, over all its operations so far, without its samplings
    stopping: bool = False  # whether the pool's machine is being taken back, so that the caller should save and leave


class AnsweredRow(Wire):
    sampling: int
    row: int  # counted over the sampling's prompts, in order
    answer: Answer


class EndedSampling(Wire):
    sampling: int
    failure: Failure | None = None  # of its rows that have no answer


class SamplingNews(Wire):
    """What has become of an adapter's samplings since the last reply."""

    answers: list[AnsweredRow]
    ended: list[EndedSampling]
    seconds: dict[int, float]  # the pool's time for them, by `Sample.step`
    stopping: bool = False  # as in `OperationStatus`


def fits_in_flight(rows: int, size_bytes: int) -> bool:
    """Return whether an adapter may have samplings of this total size whose ends its runner has not heard of."""
    return rows <= MAX_ROWS_IN_FLIGHT and size_bytes <= MAX_OPERATION_BYTES


def _require_schemas(indices: list[int | None], schemas: list[JsonSchema]) -> None:
    if any(index is not None and index >= len(schemas) for index in indices):
        raise ValueError("a schema_index lies beyond the end of schemas")
