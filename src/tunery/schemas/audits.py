"""Testing a grader before training with it."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, Script, ScriptedCall, graded_by_its_environment
from tunery.schemas.graders import AnyGrader
from tunery.schemas.marks import Label

MAX_EXAMPLES = 200


class Example(Input):
    """An answer that is marked good or bad."""

    answer: str = Field(validation_alias=AliasChoices("answer", "model_sample"))
    calls: Script = Field([], description="Made in the environment before the answer.")
    label: Label
    row: int | None = Field(None, ge=1, description="Which of the file's rows it answers, counted from 1.")
    item: dict[str, Any] | None = Field(None, description="The row itself, in place of `row`.")

    @model_validator(mode="after")
    def _one_row(self) -> Self:
        if (self.row is None) == (self.item is None):
            raise ValueError("give either row or item")
        return self


class AuditRequest(Input):
    grader: AnyGrader
    environment: AnyEnvironment | None = Field(None, description="Each answer then ends an episode in it.")
    file: Name
    examples: list[Example] | None = Field(None, max_length=MAX_EXAMPLES)
    job: Name | None = Field(None, description="Its marks join the examples. A saved grader's always do.")
    task: Name | None = Field(None, description="Whose marks, in a job of several tasks.")
    model: Name | None = Field(None, description="The model that training would start from. Its tokens are billed.")
    max_completion_tokens: int = Field(128, ge=1, description="For that model's samples.")

    _by_default = model_validator(mode="before")(graded_by_its_environment)

    @model_validator(mode="after")
    def _somewhere_to_call(self) -> Self:
        if not self.environment and any(example.calls for example in self.examples or []):
            raise ValueError("examples: their calls need an environment")
        return self


class Finding(Output):
    kind: str = Field(description="loophole, disagreement, non_determinism or warning. All but the last fail it.")
    check: str = Field(description="Which probe or test found it.")
    message: str
    answer: str | None = Field(None, description="The answer that shows it.")
    calls: list[ScriptedCall] = Field([], description="Those made before it.")
    score: float | None = None
    prompt: str | None = None
    right_answer: str | None = None
    right_score: float | None = None


class Audit(Output):
    object: Literal["audit"] = "audit"
    passed: bool
    conclusive: bool = Field(description="False if no two answers scored differently, so that nothing was tested.")
    findings: list[Finding]
    rows: int = Field(description="How many were probed.")
    right_answers: str | None = Field(description="Where right answers came from, if any were found.")
    examples: int = Field(0, description="Those given, and marks.")
