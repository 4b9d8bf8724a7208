"""Rollouts that a reviewer has marked good or bad."""

from typing import Any, Literal

from pydantic import Field

from tunery.schemas.base import Input, Output

Label = Literal["good", "bad"]


class MarkRequest(Input):
    label: Label


class Mark(Output):
    """A copy of a rollout, which outlives it as an example for audits."""

    id: str = Field(description="The rollout's.")
    object: Literal["mark"] = "mark"
    created_at: int
    job_id: str
    task: str | None
    grader: str | None = Field(description="The saved grader that the job trained with, if it was one.")
    label: str
    answer: str
    calls: list[dict[str, Any]]
    item: dict[str, Any]
