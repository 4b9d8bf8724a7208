"""Every type of grader. Text in double braces, such as `{{ item.answer }}`, is filled in for each sample."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunery.schemas.base import Input, Name

MAX_SOURCE_CHARACTERS = 256 * 1024
DEFAULT_TIMEOUT_SECONDS = 5.0
MAX_PARTS = 16
ANSWER = "{{ sample.output_text }}"

Template = Annotated[str, Field(max_length=MAX_SOURCE_CHARACTERS)]
ShortName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=64)]
PartName = Annotated[Name, Field(max_length=64)]
Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


class Named(Input):
    name: Name = "grader"


class Source(Named):
    source: str = Field(max_length=MAX_SOURCE_CHARACTERS)
    bundle: str | None = Field(None, pattern="^bundle-[0-9a-f]{32}$", description="The folder around the source.")

    @property
    def code(self) -> str:
        # A client that reads a Windows editor's file as plain UTF-8 sends its byte-order mark along.
        return self.source.removeprefix("\ufeff")


class PythonGrader(Source):
    """Source that defines `grade(sample, item)`, or TRL's reward functions."""

    type: Literal["python"]
    image_tag: Name | None = Field(None, description="Accepted for OpenAI's clients; it selects nothing.")
    functions: list[PartName] | None = Field(
        None, min_length=1, max_length=MAX_PARTS, description="By default, all that take `completions` and `**kwargs`."
    )
    weights: list[Weight] | None = Field(None, description="One for each of `functions`.")

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.functions or []):
            raise ValueError("weights: give one for each of functions")
        if len(set(self.functions or [])) != len(self.functions or []):
            raise ValueError("functions: name each only once")
        return self


class StringCheck(Named):
    type: Literal["string_check"]
    input: Template
    reference: Template
    operation: Literal["eq", "ne", "neq", "like", "ilike"]


class TextSimilarity(Named):
    type: Literal["text_similarity"]
    input: Template
    reference: Template
    evaluation_metric: Literal[
        "fuzzy_match", "bleu", "gleu", "rouge_1", "rouge_2", "rouge_3", "rouge_4", "rouge_5", "rouge_l"
    ]
    pass_threshold: float | None = Field(None, description="What it must reach as a gate.")

    @field_validator("evaluation_metric", mode="before")
    @classmethod
    def _needs_no_download(cls, metric: object) -> object:
        if metric in ("meteor", "cosine"):
            needs = "WordNet" if metric == "meteor" else "an embedding model"
            raise ValueError(f"{metric} is not supported, because it needs {needs}, which would have to be downloaded")
        return metric


class Amount(Named):
    """The answer states one amount, with its currency, and it is the reference."""

    type: Literal["amount"]
    input: Template = ANSWER
    reference: Template
    currency: Template | None = Field(None, description="A code or a symbol, if the reference has none.")
    tolerance: float = Field(0, ge=0)


class JsonMatch(Named):
    """The share of fields that are right, of all those in the answer or the reference."""

    type: Literal["json_match"]
    input: Template = ANSWER
    reference: Template


class Sql(Named):
    """The answer is a read-only query that returns the rows that the reference query does."""

    type: Literal["sql"]
    input: Template = ANSWER
    reference: Template
    setup: Template = Field(description="SQL that creates and fills the tables.")


class Citation(Named):
    """The answer cites the reference's clauses, and no others."""

    type: Literal["citation"]
    input: Template = ANSWER
    reference: Template


class Length(Named):
    """The answer is not empty, was not cut off, and is within the limits."""

    type: Literal["length"]
    input: Template = ANSWER
    max_words: int | None = Field(None, ge=1)
    max_characters: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _has_a_limit(self) -> Self:
        if not (self.max_words or self.max_characters):
            raise ValueError("give max_words or max_characters")
        return self


class Forbidden(Named):
    """The answer has none of the phrases."""

    type: Literal["forbidden"]
    input: Template = ANSWER
    phrases: list[Annotated[str, Field(pattern=r"\S", max_length=200)]] = Field(min_length=1, max_length=1000)


class EnvironmentReward(Named):
    """What the environment makes of an episode's final state."""

    type: Literal["environment"]


class Http(Named):
    """A service that is sent `{sample, item}` and answers `{"score": number}`."""

    type: Literal["http"]
    url: Name | None = None
    endpoint: ShortName | None = Field(None, description="A saved endpoint, in place of `url`. Its key is sent too.")

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if bool(self.url) == bool(self.endpoint):
            raise ValueError("give either url or endpoint")
        return self


class JudgeMessage(Input):
    role: Literal["system", "developer", "user", "assistant"]
    content: Template
    type: Literal["message"] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> object:
        parts = content if isinstance(content, list) else [content]
        texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("only text is supported")
        return "\n".join(texts)


class JudgeSampling(Input):
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_completions_tokens: int | None = Field(None, ge=1, description="OpenAI's spelling.")
    reasoning_effort: Name | None = None


class Judge(Named):
    model: Name
    endpoint: ShortName | None = Field(None, description="A saved endpoint. Without one, the model is served here.")
    sampling_params: JudgeSampling | None = None


class ScoreModel(Judge):
    type: Literal["score_model"]
    input: list[JudgeMessage] = Field(min_length=1, max_length=64)
    range: tuple[Weight, Weight] = (0.0, 1.0)
    pass_threshold: float | None = Field(None, description="What it must reach as a gate.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("range: the lower bound goes first")
        return self


class LabelModel(Judge):
    type: Literal["label_model"]
    input: list[JudgeMessage] = Field(min_length=1, max_length=64)
    labels: list[PartName] = Field(min_length=1, max_length=100)
    passing_labels: list[PartName]

    @model_validator(mode="after")
    def _known_labels(self) -> Self:
        if unknown := set(self.passing_labels) - set(self.labels):
            raise ValueError(f"passing_labels: {min(unknown)!r} is not one of labels")
        return self


class RankModel(Judge):
    """A judge that sees a prompt's whole group at once, in shuffled order, and scores each from 0 to 1."""

    type: Literal["rank_model"]
    rubric: Template


class Saved(Input):
    """Stands for a grader that was saved by name."""

    type: Literal["saved"]
    name: ShortName
    version: int | None = Field(None, ge=1, lt=2**31, description="By default the latest.")


Single = (
    PythonGrader
    | StringCheck
    | TextSimilarity
    | Amount
    | JsonMatch
    | Sql
    | Citation
    | Length
    | Forbidden
    | EnvironmentReward
    | Http
    | ScoreModel
    | LabelModel
    | RankModel
)


class Multi(Named):
    """By default, the mean of the parts that are not gates."""

    type: Literal["multi"]
    graders: dict[PartName, Annotated[Single | Saved, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_PARTS
    )
    calculate_output: str | None = Field(None, max_length=1000, description="A formula over the parts' keys.")
    weights: dict[str, Weight] | None = Field(None, description="For a weighted sum, in place of a formula.")
    gates: list[str] = Field([], description="Parts that zero the reward if below their `pass_threshold`, or 1.")

    @model_validator(mode="after")
    def _known_parts(self) -> Self:
        if self.calculate_output is not None and self.weights is not None:
            raise ValueError("give calculate_output or weights, not both")
        if unknown := {*self.gates, *(self.weights or {})} - self.graders.keys():
            raise ValueError(f"{min(unknown)!r:.100} is not a key of graders")
        return self


AnyGrader = Annotated[Single | Multi | Saved, Field(discriminator="type")]


def singles(*graders: AnyGrader | None) -> Iterator[Single | Saved]:
    """Each grader, or each of its parts."""
    for grader in filter(None, graders):
        yield from grader.graders.values() if isinstance(grader, Multi) else [grader]


class GraderBody(Input):
    grader: AnyGrader


class GraderRunRequest(GraderBody):
    model_sample: str
    item: dict[str, Any] | None = None
