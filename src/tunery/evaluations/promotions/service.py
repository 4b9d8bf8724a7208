"""What a tenant asks of promotions. `promoting` carries them out."""

import time

from sqlmodel import col

from tunery.accounts.callers import Caller
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.schemas.base import Page
from tunery.schemas.evaluations import EvaluationSettings, Promotion, PromotionRequest
from tunery.serving.aliases.service import require_alias
from tunery.serving.models import Target, callable_target, resolve
from tunery.trainer_jobs.jobs.references import hold

UNFINISHED = ("evaluating", "deploying")


def create_promotion(
    platform: Platform, caller: Caller, request: PromotionRequest, idempotency_key: str | None
) -> Promotion:
    tenant_id, promotion_id = caller.tenant_id, new_id("promotion-")
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, PromotionRow, tenant_id, idempotency_key, request, promotion_id):
            return _describe(earlier)
        evaluation = get_owned(session, EvaluationRow, tenant_id, request.evaluation, "evaluation")
        alias = require_alias(session, tenant_id, request.alias)
        incumbent = resolve(session, tenant_id, alias.name)
        candidate = callable_target(platform, session, caller, request.model)
        places = [_place(evaluation, candidate), _place(evaluation, incumbent)]
        if places[0] == places[1]:
            raise ApiError(400, f"model: {alias.name} already points at that model", "model")
        of_alias = owned(PromotionRow, tenant_id).where(PromotionRow.alias == alias.name)
        if other := session.exec(of_alias.where(col(PromotionRow.status).in_(UNFINISHED))).first():
            raise ApiError(409, f"{other.id} is still deciding on {alias.name}. Wait for it.", "alias", "in_use")
        row = PromotionRow(
            **request.model_dump(include={"guard_rail_tolerance", "rollback_seconds", "canary_weight"}),
            id=promotion_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            alias=alias.name,
            alias_version=alias.version,
            model=candidate.name,
            incumbent=incumbent.name,
            evaluation_id=evaluation.id,
            candidate_place=places[0],
            incumbent_place=places[1],
            next_run_at=time.time(),
        )
        session.add(row)
        hold(session, row.id, [candidate.adapter.id] if candidate.adapter else [])
        return _describe(row)


def get_promotion(platform: Platform, tenant_id: str, promotion_id: str) -> Promotion:
    with platform.db.read() as session:
        return _describe(get_owned(session, PromotionRow, tenant_id, promotion_id))


def list_promotions(platform: Platform, tenant_id: str, paging: Paging) -> Page[Promotion]:
    with platform.db.read() as session:
        rows, more = page(session, owned(PromotionRow, tenant_id), PromotionRow, tenant_id, paging)
    return Page.of([_describe(row) for row in rows], more)


def withdraw(platform: Platform, promotion_id: str, reason: str) -> bool:
    """False if it has been decided already."""
    with platform.db.write() as session:
        if (row := session.get_one(PromotionRow, promotion_id)).status != "evaluating":
            return False
        # Without its token, a reconciler in the middle of deciding can write nothing.
        row.status, row.reason, row.lease_token = "failed", reason, None
        hold(session, row.id)
        return True


def _place(evaluation: EvaluationRow, target: Target) -> int:
    """A deployment's source model stands in for it. Settings of its own would not come with the alias."""
    models = EvaluationSettings(**evaluation.settings).models
    names = [
        None if each.endpoint or each.system or each.temperature or each.max_completion_tokens else each.model
        for each in models
    ]
    for name in (target.name, target.deployment and target.deployment.source_model):
        if name and name in names:
            return names.index(name)
    message = f"evaluation: it must include {target.name}, served here, with no system prompt or settings of its own"
    raise ApiError(400, message, "evaluation")


def _describe(row: PromotionRow) -> Promotion:
    return Promotion(
        **row.model_dump(include={"id", "status", "reason", "alias", "model", "incumbent"}),
        created_at=int(row.created_at),
        evaluation=row.evaluation_id,
        deployment=row.successor_id,
        rollback_until=int(row.rollback_until) if row.rollback_until else None,
    )
