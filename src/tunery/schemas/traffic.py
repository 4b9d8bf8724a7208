"""A tenant's stored chat completions, and the feedback on them."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from pydantic_core import to_json

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.hyperparameters import MAX_SCORE
from tunery.schemas.jobs import MAX_METADATA_PAIRS, MethodType
from tunery.schemas.usage import END_OF_TIME

MAX_FEEDBACK_CHARACTERS = 64 * 1024
Score = Annotated[float, Field(ge=-MAX_SCORE, le=MAX_SCORE)]
Moment = Annotated[float, Field(ge=0, le=END_OF_TIME)]


class TrafficSettingsChange(Input):
    """What is left out stays as it is."""

    enabled: bool = Field(False, description="Whether chat completions are stored from now on.")
    retention_days: float = Field(30, gt=0, le=3650, description="It holds for those already stored too.")


class TrafficSettings(Output):
    enabled: bool
    retention_days: float


class Feedback(Input):
    score: Score | None = None
    correction: str | None = Field(
        None, min_length=1, max_length=MAX_FEEDBACK_CHARACTERS, description="A right answer."
    )
    fields: dict[str, Any] = Field({}, description="Go into the row of a reinforcement dataset, for its grader.")

    @field_validator("fields")
    @classmethod
    def _fit_in_a_row(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if taken := fields.keys() & {"messages", "tools", "completion", "completion_id", "answer", "score"}:
            raise ValueError(f"a row has its own {min(taken)}, so choose another name")
        if len(to_json(fields)) > MAX_FEEDBACK_CHARACTERS:
            raise ValueError(f"they may hold {MAX_FEEDBACK_CHARACTERS // 1024} kB")
        return fields


class TrafficFilter(Input):
    """A completion must meet all that is given."""

    model: Name | None = Field(None, description="The name that it was asked for by, such as an alias.")
    since: Moment | None = None
    until: Moment | None = None
    min_score: Score | None = None
    max_score: Score | None = None
    has_feedback: bool | None = None
    has_correction: bool | None = None
    metadata: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_. -]{1,64}$")], Name] = Field(
        {}, max_length=MAX_METADATA_PAIRS
    )


class StoredCompletion(Output):
    id: str
    object: Literal["stored_completion"] = "stored_completion"
    created_at: int
    model: str
    served_by: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    answer: dict[str, Any] = Field(description="The first choice's message.")
    finish_reason: str
    metadata: dict[str, str]
    score: float | None
    correction: str | None
    fields: dict[str, Any]


class TrafficDatasetRequest(Input):
    filter: TrafficFilter = TrafficFilter()
    method: MethodType = Field("supervised", description="The kind of job that it is for.")
    limit: int = Field(10_000, ge=1, le=100_000, description="The latest so many completions are read.")


class TrafficDeleted(Output):
    deleted: int
