"""What a tenant asks of evaluations. `evaluating` carries them out."""

import time

from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, get_owned, owned, page
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.files.tables import FileRow
from tunery.grading import endpoints, pinning
from tunery.schemas.base import Deleted, Page
from tunery.schemas.evaluations import (
    Contestant,
    Evaluation,
    EvaluationRequest,
    EvaluationSettings,
    Outcome,
    SideBySide,
)
from tunery.serving.models import callable_target
from tunery.trainer_jobs.jobs.references import hold

UNFINISHED = ("queued", "running")
MAX_UNFINISHED = 20


def create_evaluation(
    platform: Platform, caller: Caller, request: EvaluationRequest, idempotency_key: str | None
) -> Evaluation:
    tenant_id, evaluation_id = caller.tenant_id, new_id("eval-")
    settings = EvaluationSettings(**{name: getattr(request, name) for name in EvaluationSettings.model_fields})
    settings.grader = pinning.pin(platform, caller, request.grader)
    settings.guard_rails = {name: pinning.pin(platform, caller, rail) for name, rail in request.guard_rails.items()}
    pinning.check_environment(platform, caller, settings.environment, settings.graders)
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, EvaluationRow, tenant_id, idempotency_key, request, evaluation_id):
            return _describe(earlier)
        caps.require_room(session, tenant_id, caller.key_id)
        needed = [get_owned(session, FileRow, tenant_id, request.file, "file").id]
        settings.models = [_pin(platform, session, caller, each, needed) for each in request.models]
        if (
            count(session, owned(EvaluationRow, tenant_id).where(col(EvaluationRow.status).in_(UNFINISHED)))
            >= MAX_UNFINISHED
        ):
            raise ApiError(429, f"You have {MAX_UNFINISHED} unfinished evaluations, which is the limit.")
        row = EvaluationRow(
            id=evaluation_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            file_id=request.file,
            settings=settings.model_dump(mode="json", exclude_none=True),
            next_run_at=time.time(),
        )
        session.add(row)
        hold(session, row.id, [*needed, *pinning.judge_adapters(session, tenant_id, *settings.graders)])
        return _describe(row)


def get_evaluation(platform: Platform, tenant_id: str, evaluation_id: str) -> Evaluation:
    with platform.db.read() as session:
        return _describe(get_owned(session, EvaluationRow, tenant_id, evaluation_id))


def list_evaluations(platform: Platform, tenant_id: str, paging: Paging) -> Page[Evaluation]:
    with platform.db.read() as session:
        rows, more = page(session, owned(EvaluationRow, tenant_id), EvaluationRow, tenant_id, paging)
    return Page.of([_describe(row) for row in rows], more)


def list_answers(platform: Platform, tenant_id: str, evaluation_id: str, paging: Paging) -> Page[SideBySide]:
    with platform.db.read() as session:
        labels = [
            each["label"] for each in get_owned(session, EvaluationRow, tenant_id, evaluation_id).settings["models"]
        ]
        query = owned(AnswersRow, tenant_id).where(AnswersRow.evaluation_id == evaluation_id)
        rows, more = page(session, query, AnswersRow, tenant_id, paging, by=AnswersRow.number)
    sides = [
        SideBySide(id=r.id, line=r.line, prompt=r.prompt, outcomes=dict(zip(labels, r.outcomes, strict=True)))
        for r in rows
    ]
    return Page.of(sides, more)


def delete_evaluation(platform: Platform, tenant_id: str, evaluation_id: str) -> Deleted:
    """It stops if it is running, and its answers go."""
    with platform.db.write() as session:
        row = get_owned(session, EvaluationRow, tenant_id, evaluation_id)
        row.deleted_at = time.time()
        wake(row)
    return Deleted(id=evaluation_id, object="evaluation")


def outcomes(session: Session, evaluation: EvaluationRow) -> list[list[Outcome]]:
    """By model, then by row. The answers' text is left out."""
    query = (
        select(AnswersRow.outcomes).where(AnswersRow.evaluation_id == evaluation.id).order_by(col(AnswersRow.number))
    )
    rows = [
        [Outcome(**each | {"answer": "", "turns": []}) for each in row]
        for row in session.exec(query.execution_options(yield_per=100))
    ]
    return [list(of_model) for of_model in zip(*rows, strict=True)]


def _pin(platform: Platform, session: Session, caller: Caller, contestant: Contestant, needed: list[str]) -> Contestant:
    """An alias is resolved now, so that one model answers every row. `needed` gains its adapter."""
    pinned = contestant.model_copy(update={"label": contestant.label or contestant.model})
    if contestant.endpoint:
        endpoints.address(platform, session, caller.tenant_id, contestant.endpoint)
        return pinned
    target = callable_target(platform, session, caller, contestant.model)
    needed += [target.adapter.id] if target.adapter else []
    prices = (
        (None, None) if target.deployment else (target.rates["input_tokens"] / 1e6, target.rates["output_tokens"] / 1e6)
    )
    pinned.model, (pinned.input_price, pinned.output_price) = target.name, prices
    return pinned


def _describe(row: EvaluationRow) -> Evaluation:
    fields = row.model_dump(include={"id", "status", "error", "settings", "rows_done", "total_rows"})
    return Evaluation(**fields, created_at=int(row.created_at), file=row.file_id, results=row.results or [])
