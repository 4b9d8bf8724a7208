"""Creates, lists, stops and deletes evaluations. `reconciler` carries them out, and `answers` lists their rows."""

import time

from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.core import idempotency, record_sizes
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, get_owned, owned, read_page
from tunery.evaluations import failures
from tunery.evaluations.tables import AnswersRow, EvaluationRow
from tunery.files.tables import FileRow
from tunery.grading.judges import endpoints
from tunery.grading.saved import pinning
from tunery.schemas.base import Deleted, Page
from tunery.schemas.evaluations import (
    Contestant,
    Evaluation,
    EvaluationRequest,
    EvaluationSettings,
    ModelResult,
    Outcome,
)
from tunery.schemas.jobs import JobError
from tunery.serving.models import resolve_for_caller
from tunery.trainer_jobs.jobs.references import set_holds

UNFINISHED = ("queued", "running")
MAX_UNFINISHED = 20
STOPPED = JobError(code="stopped", message="It was stopped on request.")


def create_evaluation(
    platform: Platform, caller: Caller, request: EvaluationRequest, idempotency_key: str | None
) -> Evaluation:
    """Queue an evaluation. Its graders and models are fixed now, and what it uses cannot be deleted until it ends."""
    tenant_id = caller.tenant_id
    evaluation_id = new_id("eval-")
    settings = EvaluationSettings(**{name: getattr(request, name) for name in EvaluationSettings.model_fields})
    settings.grader = pinning.pin(platform, caller, request.grader)
    settings.guard_rails = {name: pinning.pin(platform, caller, rail) for name, rail in request.guard_rails.items()}
    pinning.check_environment(platform, caller, settings.environment, settings.graders)
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, EvaluationRow, tenant_id, idempotency_key, request, evaluation_id):
            return _describe(earlier)
        caps.require_under_cap(session, tenant_id, caller.key_id)
        held_ids = [get_owned(session, FileRow, tenant_id, request.file, "file").id]
        settings.models = [_pin_model(platform, session, caller, model, held_ids) for model in request.models]
        unfinished = owned(EvaluationRow, tenant_id).where(col(EvaluationRow.status).in_(UNFINISHED))
        if count(session, unfinished) >= MAX_UNFINISHED:
            message = f"You have {MAX_UNFINISHED} unfinished evaluations, which is the limit."
            raise ApiError(429, f"{message} Wait for one to end, or delete one.")
        row = EvaluationRow(
            id=evaluation_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            file_id=request.file,
            settings=settings.model_dump(mode="json", exclude_none=True),
            next_run_at=time.time(),
        )
        session.add(row)
        record_sizes.add(session, "evaluations", row, record_sizes.size_of(row))
        set_holds(session, row.id, [*held_ids, *pinning.judge_adapters(session, tenant_id, *settings.graders)])
        return _describe(row)


def get_evaluation(platform: Platform, tenant_id: str, evaluation_id: str) -> Evaluation:
    with platform.db.read() as session:
        return _describe(get_owned(session, EvaluationRow, tenant_id, evaluation_id))


def list_evaluations(platform: Platform, tenant_id: str, paging: Paging) -> Page[Evaluation]:
    return read_page(platform.db, owned(EvaluationRow, tenant_id), EvaluationRow, tenant_id, paging, _describe)


def stop_evaluation(platform: Platform, tenant_id: str, evaluation_id: str) -> Evaluation:
    """Ask for an evaluation to stop. The reconciler then ends it, with results for the rows that it has answered."""
    with platform.db.write() as session:
        row = get_owned(session, EvaluationRow, tenant_id, evaluation_id)
        if row.status in UNFINISHED:
            row.error = STOPPED.model_dump()
            wake(row)
        elif not _stop_requested(row):
            raise ApiError(409, f"The evaluation has already {row.status}, so there is nothing to stop.")
        return _describe(row)


def delete_evaluation(platform: Platform, tenant_id: str, evaluation_id: str) -> Deleted:
    """Mark an evaluation as deleted. The reconciler then stops it if it is running, and removes its answers."""
    with platform.db.write() as session:
        row = get_owned(session, EvaluationRow, tenant_id, evaluation_id)
        row.deleted_at = time.time()
        record_sizes.forget(session, row.id)
        wake(row)
    return Deleted(id=evaluation_id, object="evaluation")


def outcomes(session: Session, evaluation: EvaluationRow) -> list[list[Outcome]]:
    """Return an evaluation's outcomes, indexed by model and then by row. The answers' text is left out."""
    query = select(AnswersRow.outcomes).where(AnswersRow.evaluation_id == evaluation.id)
    rows = session.exec(query.order_by(col(AnswersRow.number)).execution_options(yield_per=100))
    by_row = [[Outcome(**outcome | {"answer": "", "tool_calls": [], "turns": []}) for outcome in row] for row in rows]
    return [list(model_outcomes) for model_outcomes in zip(*by_row, strict=True)]


def _pin_model(
    platform: Platform, session: Session, caller: Caller, contestant: Contestant, held_ids: list[str]
) -> Contestant:
    """Check a model to be evaluated, and return a copy with its label and prices filled in.

    An alias is resolved now, so that one model answers every row. The model's adapter is appended to `held_ids`.
    """
    pinned = contestant.model_copy(update={"label": contestant.label or contestant.model})
    if contestant.endpoint:
        endpoints.address(platform, session, caller.tenant_id, contestant.endpoint)  # raises if it is unusable
        return pinned
    target = resolve_for_caller(platform, session, caller, contestant.model)
    if target.adapter:
        held_ids.append(target.adapter.id)
    pinned.model = target.name
    if target.deployment:  # a deployment is paid for by the second, so its tokens have no price
        pinned.input_price = pinned.output_price = None
    else:
        pinned.input_price = target.rates["input_tokens"] / 1e6
        pinned.output_price = target.rates["output_tokens"] / 1e6
    return pinned


def _stop_requested(row: EvaluationRow) -> bool:
    return row.error is not None and row.error["code"] == STOPPED.code


def _describe(row: EvaluationRow) -> Evaluation:
    fields = row.model_dump(include={"id", "status", "error", "settings", "rows_done", "total_rows"})
    fields["stop_requested"] = _stop_requested(row)
    if row.status in UNFINISHED:
        fields["error"] = None
    results = [ModelResult(**result) for result in row.results or []]
    error_score = row.settings.get("grader_error_score", 0)
    warnings = [warning for result in results for warning in failures.warnings(result, row.rows_done, error_score)]
    return Evaluation(**fields, created_at=int(row.created_at), file=row.file_id, results=results, warnings=warnings)
