"""Marks. A mark is a reviewer's label, good or bad, on a rollout (an answer that a job sampled)."""

from typing import Any, Literal

from pydantic import Field

from tunery.schemas.base import Input, Output

Label = Literal["good", "bad"]


class MarkRequest(Input):
    label: Label


class MarkReference(Output):
    """Names a mark, and the job that has it."""

    id: str
    job_id: str


class Mark(Output):
    """A labelled copy of a rollout. It is kept as an example for audits, even after the rollout has expired."""

    id: str = Field(description="The id of the rollout that was marked.")
    object: Literal["mark"] = "mark"
    created_at: int
    job_id: str
    task: str | None
    grader: str | None = Field(description="The name of the saved grader that the job trained with, if it used one.")
    label: str
    answer: str
    tool_calls: list[dict[str, Any]] = Field([], description="The calls that the answer made, if its row has tools.")
    reasoning: str = ""
    raw_text: str | None = Field(None, description="All that the model wrote, if that is not `answer`.")
    finish_reason: str = "stop"
    calls: list[dict[str, Any]] = Field(description="In an environment, the calls that came before the answer.")
    item: dict[str, Any]
    turns: list[dict[str, Any]] = Field([], description="In an environment, the messages that followed the prompt.")
    step: int | None = Field(None, description="The rollout's step. Null once the rollout is no longer stored.")
    split: str | None = Field(None, description="The rollout's split, for as long as it is stored.")
    group: str | None = Field(None, description="The rollout's group, for as long as it is stored.")
