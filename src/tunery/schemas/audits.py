"""Audits. An audit probes a grader, before training, for ways to get a high score without a right answer."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, field_validator, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, Script, ScriptedCall, graded_by_its_environment
from tunery.schemas.graders import AnyGrader, TrainerState
from tunery.schemas.marks import Label, MarkReference
from tunery.schemas.messages import AnswerMessage
from tunery.schemas.tool_calls import GivenCalls

MAX_EXAMPLES = 200


class AnswerDetails(Input):
    """What a grader sees of an answer besides its text."""

    finish_reason: Literal["stop", "length"] = Field("stop", description="length, if a limit cut the answer off.")
    reasoning: str = ""
    tool_calls: GivenCalls = Field([], description="The calls that the answer makes, to a row that has tools.")
    raw_text: str | None = Field(None, description="All that the model wrote, if `answer` is only a part of it.")
    trainer_state: TrainerState | None = Field(None, description="What TRL's reward functions get under that name.")
    token_ids: list[int] = Field([], description="What TRL's reward functions get as `completion_ids`.")
    turns: list[dict[str, Any]] = Field(
        [],
        description="A rollout's episode. The model's turns are played again in the environment, in place of `calls`.",
    )
    environment_reward: float | None = Field(None, description="Used only if the audit has no environment.")

    @field_validator("turns")
    @classmethod
    def _require_messages(cls, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for turn in turns:
            AnswerMessage.model_validate(turn)
        return turns


class Example(AnswerDetails):
    """An answer that you have labelled good or bad, against which the grader is checked."""

    answer: str = Field("", validation_alias=AliasChoices("answer", "model_sample"))
    calls: Script = Field([], description="The tool calls to make in the environment before the answer.")
    label: Label
    row: int | None = Field(None, ge=1, description="The row of the file that this answers, counted from 1.")
    item: dict[str, Any] | None = Field(None, description="The row itself, in place of `row`.")

    @model_validator(mode="after")
    def _require_row_or_item(self) -> Self:
        if (self.row is None) == (self.item is None):
            raise ValueError("give either row or item")
        if "answer" not in self.model_fields_set and not (self.tool_calls or self.calls):
            raise ValueError("give an answer, or tool_calls, or in an environment its calls")
        return self


class MarkedExample(Example):
    """An example that the server has made from a mark."""

    mark: MarkReference


class AuditRequest(Input):
    grader: AnyGrader
    environment: AnyEnvironment | None = Field(
        None, description="If set, each answer is graded as the end of an episode in this environment."
    )
    file: Name
    examples: list[Example] | None = Field(None, max_length=MAX_EXAMPLES)
    job: Name | None = Field(
        None,
        description="A job whose marked rollouts are added to the examples. A saved grader's marks are always added.",
    )
    task: Name | None = Field(None, description="If that job has several tasks, the task whose marks to use.")
    model: Name | None = Field(None, description="The model that training would start from. Its tokens are billed.")
    max_completion_tokens: int = Field(
        128, ge=1, description="The most tokens in each answer that is sampled from `model`."
    )

    _default_grader = model_validator(mode="before")(graded_by_its_environment)

    @model_validator(mode="after")
    def _require_environment_for_calls(self) -> Self:
        if not self.environment and any(example.calls for example in self.examples or []):
            raise ValueError(
                "examples: an example that has calls needs an environment. If they are the answer itself, give them "
                "as tool_calls"
            )
        if self.environment and any(example.tool_calls for example in self.examples or []):
            raise ValueError("examples: in an environment, give an example's tool_calls as calls")
        return self


class Finding(Output):
    """A problem that an audit found."""

    kind: str = Field(
        description="loophole, disagreement, non_determinism or warning. Only a warning does not fail the audit."
    )
    check: str = Field(description="The probe or test that found the problem.")
    message: str
    answer: str | None = Field(None, description="An answer that shows the problem.")
    calls: list[ScriptedCall] = Field([], description="The tool calls that were made before that answer.")
    score: float | None = None
    prompt: str | None = None
    right_answer: str | None = None
    right_score: float | None = None
    mark: MarkReference | None = Field(None, description="The mark that `answer` comes from, if it does.")
    right_mark: MarkReference | None = Field(None, description="The mark that `right_answer` comes from, if it does.")


class Audit(Output):
    object: Literal["audit"] = "audit"
    passed: bool
    conclusive: bool = Field(
        description="False if the grader gave every answer the same score, so that nothing was tested."
    )
    failed_on_every_answer: bool = Field(False, description="True if the grader gave an error in place of every score.")
    findings: list[Finding]
    rows: int = Field(description="The number of rows that were probed.")
    right_answers: str | None = Field(description="Where in the rows the right answers were found, if any were.")
    examples: int = Field(
        0, description="The number of examples, counting those in the request and the marked rollouts."
    )
