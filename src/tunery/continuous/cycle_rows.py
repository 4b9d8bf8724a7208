"""Chooses the stored completions that a cycle trains on, and those that it holds out."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import func
from sqlmodel import Session, col

from tunery.continuous.traffic_datasets import LATEST_FIRST
from tunery.core.scope import count
from tunery.schemas.schedules import ScheduleRequest
from tunery.serving.traffic import service as traffic
from tunery.serving.traffic.tables import CompletionRow

HELD_OUT_ONE_IN = 10
MAX_HELD_OUT = 500
_HELD_OUT = col(CompletionRow.prompt_hash) % HELD_OUT_ONE_IN == 0  # by prompt, so no cycle ever trains on one


@dataclass(frozen=True)
class CycleRows:
    tenant_id: str
    alias: str
    settings: ScheduleRequest
    new_since: float
    until: float

    def count_new(self, session: Session) -> int:
        """Up to the number that is needed."""
        return len(traffic.ids(session, self._new, self.settings.min_new_rows))

    def count_held_out(self, session: Session, most: int) -> int:
        prompts: Any = self._all.where(_HELD_OUT).with_only_columns(col(CompletionRow.prompt_hash))
        return count(session, prompts.distinct().limit(most))

    def training(self, session: Session) -> dict[str, list[str]]:
        """The latest new ones, and a random draw of older ones, which keeps the model from forgetting them."""
        share, most = self.settings.older_share, self.settings.max_rows
        older = self._trainable.where(CompletionRow.changed_at <= self.new_since).order_by(func.random())
        drawn = traffic.ids(session, older, int(most * share))
        new = traffic.ids(session, self._new.order_by(LATEST_FIRST), most - len(drawn))
        return {"new": new, "older": drawn[: round(len(new) * share / (1 - share))]}

    def held_out(self, session: Session) -> dict[str, list[str]]:
        return {"": traffic.ids(session, self._all.where(_HELD_OUT).order_by(LATEST_FIRST), MAX_HELD_OUT)}

    @property
    def _all(self) -> traffic.Query:
        wanted = self.settings.filter.model_copy(update={"model": self.settings.filter.model or self.alias})
        return traffic.matching(self.tenant_id, wanted).where(CompletionRow.changed_at <= self.until)

    @property
    def _trainable(self) -> traffic.Query:
        return self._all if self.settings.evaluation_file else self._all.where(~_HELD_OUT)

    @property
    def _new(self) -> traffic.Query:
        return self._trainable.where(CompletionRow.changed_at > self.new_since)
