"""Schedules, which keep retraining an alias on its traffic, and their cycles."""

from typing import Any, Literal

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.graders import AnyGrader, PartName
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import MethodType
from tunery.schemas.traffic import TrafficFilter
from tunery.schemas.usage import Micros

MAX_ROWS = 10_000


class ScheduleRequest(Input):
    budget_micros: Micros = Field(description="For its jobs and evaluations together, in a calendar month.")
    grader: AnyGrader = Field(description="Decides who wins, and in a reinforcement job is the reward.")
    method: MethodType = "reinforcement"
    environment: AnyEnvironment | None = None
    hyperparameters: Hyperparameters = Hyperparameters()

    filter: TrafficFilter = Field(TrafficFilter(), description="Its `model` is by default the alias.")
    min_new_rows: int = Field(100, ge=1, le=MAX_ROWS, description="A cycle starts once so many have come.")
    max_rows: int = Field(2000, ge=1, le=MAX_ROWS, description="In one cycle's training file.")
    older_share: float = Field(0.5, ge=0, le=0.9, description="Of that file, the most that older rows fill.")
    interval_seconds: float = Field(3600, ge=0, le=366 * 86_400, description="The least from one start to the next.")

    evaluation_file: Name | None = Field(None, description="By default a tenth of the prompts are held out for this.")
    evaluation_grader: AnyGrader | None = Field(None, description="Decides who wins, in place of `grader`.")
    guard_rails: dict[PartName, AnyGrader] = Field({}, max_length=8)
    guard_rail_tolerance: float = Field(0, ge=0)
    max_completion_tokens: int = Field(256, ge=1, description="In the evaluation.")
    canary_weight: float | None = Field(None, gt=0, lt=1, description="A winner gets this share, not the alias.")

    _by_default = model_validator(mode="before")(graded_by_its_environment)

    @property
    def deciding(self) -> list[AnyGrader]:
        """The evaluation's grader, and its guard rails."""
        return [self.evaluation_grader or self.grader, *self.guard_rails.values()]


class Schedule(Output):
    id: str
    object: Literal["schedule"] = "schedule"
    created_at: int
    alias: str
    settings: dict[str, Any]
    waiting_for: str | None = Field(description="Why no cycle has started.")
    spent_micros: int = Field(description="By the alias's cycles that started this month.")


class Cycle(Output):
    id: str
    object: Literal["schedule.cycle"] = "schedule.cycle"
    created_at: int
    alias: str
    status: str = Field(description="training, evaluating, and then promoted, canary, rejected or failed.")
    reason: str | None
    incumbent: str
    candidate: str | None
    new_rows: int
    older_rows: int
    job_id: str | None
    evaluation_id: str | None
    spent_micros: int
