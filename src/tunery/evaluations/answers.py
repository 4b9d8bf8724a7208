"""Lists an evaluation's rows with every model's answer, sorted and filtered by how the models compare."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import JSON, func
from sqlmodel import Session, col, select

from tunery.core import slow_work
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.schemas.base import Page
from tunery.schemas.evaluations import Outcome, RowFilter, RowSort, SideBySide

Outcomes = Sequence[dict[str, Any]]  # one row's, in the order of the models
_BY_DIFFERENCE = {"difference", "gap", "better", "worse", "different", "same"}


class View(NamedTuple):
    """Which of an evaluation's rows to list, and what to sort them by. `model` is a position among its models."""

    sort: RowSort
    only: RowFilter | None
    model: int | None

    def includes(self, outcomes: Outcomes) -> bool:
        chosen = outcomes if self.model is None else [outcomes[self.model]]
        match self.only:
            case None:
                return True
            case "errors":
                return any(outcome.get("error") for outcome in chosen)
            case "cut_off":
                return any(outcome.get("finish_reason") == "length" for outcome in chosen)
        if (change := self._difference(outcomes)) is None:
            return False
        return {"better": change > 0, "worse": change < 0, "different": change != 0, "same": change == 0}[self.only]

    def sort_value(self, number: int, outcomes: Outcomes) -> float | None:
        """Return what the row is sorted by, or None if it lacks a score that is needed."""
        if self.sort == "line":
            return number
        if self.sort == "score":
            return self._score(outcomes)
        change = self._difference(outcomes)
        return change if change is None or self.sort == "difference" else abs(change)

    def _score(self, outcomes: Outcomes) -> float | None:
        """Return the chosen model's score. By default that is the second model, if there is one."""
        return outcomes[min(1, len(outcomes) - 1) if self.model is None else self.model].get("score")

    def _difference(self, outcomes: Outcomes) -> float | None:
        """Return the chosen model's score minus the first model's. An error of rounding counts as no difference."""
        score = self._score(outcomes)
        baseline = outcomes[0].get("score")
        if score is None or baseline is None:
            return None
        return 0 if math.isclose(score, baseline) else score - baseline


def in_brief(outcome: Outcome) -> dict[str, Any]:
    """Return the part of an outcome that a `View` reads."""
    return {"score": outcome.score, "error": bool(outcome.error), "finish_reason": outcome.finish_reason}


def list_answers(
    platform: Platform,
    tenant_id: str,
    evaluation_id: str,
    paging: Paging,
    sort: RowSort = "line",
    only: RowFilter | None = None,
    model: str | None = None,
) -> Page[SideBySide]:
    """List the rows answered so far, each with every model's answer under the model's label."""
    with platform.db.read() as session:
        evaluation = get_owned(session, EvaluationRow, tenant_id, evaluation_id)
        labels = [contestant["label"] for contestant in evaluation.settings["models"]]
        view = _view(labels, sort, only, model)
        query = owned(AnswersRow, tenant_id).where(AnswersRow.evaluation_id == evaluation_id)
        if sort == "line" and not only:
            rows, more = page(session, query, AnswersRow, tenant_id, paging, by=AnswersRow.number)
            total = evaluation.rows_done
        else:
            ids, more, total = _page_of_ids(session, evaluation_id, view, paging)
            rows = sorted(session.exec(query.where(col(AnswersRow.id).in_(ids))), key=lambda row: ids.index(row.id))
    return Page.of([_describe(row, labels) for row in rows], more).model_copy(update={"total": total})


def _view(labels: list[str], sort: RowSort, only: RowFilter | None, model: str | None) -> View:
    if model is not None and model not in labels:
        raise ApiError(400, f"model: this evaluation has no model with the label {model!r:.200}", "model")
    if {sort, only} & _BY_DIFFERENCE:
        if len(labels) == 1:
            param = "sort" if sort in _BY_DIFFERENCE else "only"
            raise ApiError(400, f"{param}: a difference needs two models, and this evaluation has one", param)
        if model == labels[0]:
            raise ApiError(400, "model: the others are compared with that model, so choose one of them", "model")
    return View(sort, only, None if model is None else labels.index(model))


def _page_of_ids(session: Session, evaluation_id: str, view: View, paging: Paging) -> tuple[list[str], bool, int]:
    """Return the ids of one page of the view's rows, whether more follow, and how many rows the view has.

    An evaluation has at most `MAX_ROWS` rows, so they are sorted here. Ties stay in the file's order, and rows that
    have nothing to be sorted by come last.
    """
    brief = func.coalesce(AnswersRow.brief_outcomes, AnswersRow.outcomes, type_=JSON)
    query = select(AnswersRow.id, AnswersRow.number, brief).where(AnswersRow.evaluation_id == evaluation_id)
    sign = 1 if paging.order == "asc" else -1
    places = {}
    included = []
    for row_id, number, outcomes in slow_work.paced(session.exec(query.execution_options(yield_per=100))):
        value = view.sort_value(number, outcomes)
        places[row_id] = (value is None, sign * (value or 0), number)
        if view.includes(outcomes):
            included.append(row_id)
    if paging.after and paging.after not in places:
        raise ApiError(404, f"Nothing in this list has the id {paging.after!r:.100}.", "after", "not_found")
    later = [row_id for row_id in included if not paging.after or places[row_id] > places[paging.after]]
    later.sort(key=places.__getitem__)
    return later[: paging.limit], len(later) > paging.limit, len(included)


def _describe(row: AnswersRow, labels: list[str]) -> SideBySide:
    outcomes = dict(zip(labels, row.outcomes, strict=True))
    return SideBySide(id=row.id, line=row.line, prompt=row.prompt, item=row.item, outcomes=outcomes)
