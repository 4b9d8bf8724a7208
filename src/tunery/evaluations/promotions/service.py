"""Creates, lists and withdraws promotions. `reconciler` carries them out."""

import time

from sqlmodel import col

from tunery.accounts.callers import Caller
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, read_page
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.schemas.base import Page
from tunery.schemas.evaluations import Contestant, EvaluationSettings, Promotion, PromotionRequest
from tunery.serving.aliases.service import require_alias
from tunery.serving.models import Target, resolve, resolve_for_caller
from tunery.trainer_jobs.jobs.references import set_holds

UNFINISHED = ("evaluating", "deploying")


def create_promotion(
    platform: Platform, caller: Caller, request: PromotionRequest, idempotency_key: str | None
) -> Promotion:
    """Ask for an alias to move to a model if that model wins an evaluation, which may still be running."""
    tenant_id = caller.tenant_id
    promotion_id = new_id("promotion-")
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, PromotionRow, tenant_id, idempotency_key, request, promotion_id):
            return _describe(earlier)
        evaluation = get_owned(session, EvaluationRow, tenant_id, request.evaluation, "evaluation")
        alias = require_alias(session, tenant_id, request.alias)
        incumbent = resolve(session, tenant_id, alias.name)
        candidate = resolve_for_caller(platform, session, caller, request.model)
        candidate_index = _model_index(evaluation, candidate)
        incumbent_index = _model_index(evaluation, incumbent)
        if candidate_index == incumbent_index:
            raise ApiError(400, f"model: {alias.name} already points at that model", "model")
        same_alias = owned(PromotionRow, tenant_id).where(PromotionRow.alias == alias.name)
        if other := session.exec(same_alias.where(col(PromotionRow.status).in_(UNFINISHED))).first():
            raise ApiError(409, f"Wait for {other.id}, an unfinished promotion of {alias.name}.", "alias", "in_use")
        row = PromotionRow(
            **request.model_dump(include={"guard_rail_tolerance", "rollback_seconds", "canary_weight"}),
            id=promotion_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            via=caller.via,
            alias=alias.name,
            alias_version=alias.version,
            model=candidate.name,
            incumbent=incumbent.name,
            evaluation_id=evaluation.id,
            candidate_place=candidate_index,
            incumbent_place=incumbent_index,
            next_run_at=time.time(),
        )
        session.add(row)
        set_holds(session, row.id, [candidate.adapter.id] if candidate.adapter else [])
        return _describe(row)


def get_promotion(platform: Platform, tenant_id: str, promotion_id: str) -> Promotion:
    with platform.db.read() as session:
        return _describe(get_owned(session, PromotionRow, tenant_id, promotion_id))


def list_promotions(platform: Platform, tenant_id: str, paging: Paging) -> Page[Promotion]:
    return read_page(platform.db, owned(PromotionRow, tenant_id), PromotionRow, tenant_id, paging, _describe)


def withdraw(platform: Platform, promotion_id: str, reason: str) -> bool:
    """Fail a promotion that is still waiting for its evaluation. Return False if it has already been decided."""
    with platform.db.write() as session:
        row = session.get_one(PromotionRow, promotion_id)
        if row.status != "evaluating":
            return False
        row.status = "failed"
        row.reason = reason
        row.lease_token = None  # so that a reconciler which is in the middle of deciding can write nothing
        set_holds(session, row.id)  # releases the candidate's adapter
        return True


def _model_index(evaluation: EvaluationRow, target: Target) -> int:
    """Return the index of `target` among the evaluation's models, or raise 400.

    The model that a deployment was made from can stand in for the deployment. An entry with a system prompt or
    settings of its own does not count, because those would not apply to the alias's requests.
    """
    names = [
        None if _has_own_settings(entry) else entry.model for entry in EvaluationSettings(**evaluation.settings).models
    ]
    for name in (target.name, target.deployment and target.deployment.source_model):
        if name and name in names:
            return names.index(name)
    message = f"evaluation: it must include {target.name}, served here, with no system prompt or settings of its own"
    raise ApiError(400, message, "evaluation")


def _has_own_settings(entry: Contestant) -> bool:
    """Return whether an entry was asked differently from a plain name. Only its label and prices change no answer."""
    return any(entry.model_dump(exclude={"model", "label", "input_price", "output_price"}).values())


def _describe(row: PromotionRow) -> Promotion:
    return Promotion(
        **row.model_dump(include={"id", "status", "reason", "alias", "model", "incumbent"}),
        created_at=int(row.created_at),
        evaluation=row.evaluation_id,
        deployment=row.successor_id,
        rollback_until=int(row.rollback_until) if row.rollback_until else None,
    )
