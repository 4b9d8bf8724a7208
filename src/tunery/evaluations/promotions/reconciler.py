"""The promotion reconciler: it waits for the evaluation, warms a successor, moves the alias, and stops the loser."""

import time
from contextlib import suppress

from sqlmodel import Session, col

from tunery.accounts.callers import on_behalf
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.evaluations import comparisons
from tunery.evaluations import service as evaluations
from tunery.evaluations.promotions.service import UNFINISHED
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.schemas.aliases import AliasRequest, CanaryRequest
from tunery.schemas.deployments import DeploymentRequest
from tunery.serving.aliases import service as aliases
from tunery.serving.deployments import service as deployments
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.models import find_alias, resolve
from tunery.trainer_jobs.jobs.references import hold

WATCH_SECONDS = 0.5
DEPLOYING_SECONDS = 3600


def step(platform: Platform, lease: Lease[PromotionRow]) -> float | None:
    if lease.row.status not in UNFINISHED:
        return _stop_the_unused(platform, lease)
    try:
        return (_decide if lease.row.status == "evaluating" else _deploy)(platform, lease)
    except ApiError as error:
        with lease.write() as (session, row):
            _end(session, row, "failed", error.message)
        return 0


def _decide(platform: Platform, lease: Lease[PromotionRow]) -> float:
    row = lease.row
    with platform.db.read() as session:
        evaluation = session.get_one(EvaluationRow, row.evaluation_id)
        if evaluation.deleted_at or evaluation.error:
            cause = (
                f"failed: {evaluation.error['message']}"
                if evaluation.error and not evaluation.deleted_at
                else "was deleted."
            )
            raise ApiError(409, f"The evaluation {cause}")
        if evaluation.status != "succeeded":
            return WATCH_SECONDS
        by_model, rails = evaluations.outcomes(session, evaluation), list(evaluation.settings["guard_rails"])
    won, reason = comparisons.verdict(
        by_model[row.candidate_place], by_model[row.incumbent_place], rails, row.guard_rail_tolerance
    )
    with lease.write() as (session, row):
        if won:
            row.status, row.reason, row.deploying_since = "deploying", reason, time.time()
        else:
            _end(session, row, "rejected", reason)
    return 0


def _deploy(platform: Platform, lease: Lease[PromotionRow]) -> float:
    """In one transaction, so no successor is made twice, and the alias moves only from the version that lost."""
    with lease.write() as (session, row):
        alias, caller = find_alias(session, row.tenant_id, row.alias), on_behalf(session, row.tenant_id, row.key_id)
        if not alias or alias.version != row.alias_version:
            raise ApiError(409, f"{row.alias} was changed meanwhile, so it is left as it is.")
        if row.canary_weight:
            canary = CanaryRequest(model=row.model, weight=row.canary_weight)
            aliases.point(session, caller, row.alias, AliasRequest(model=alias.model, canary=canary))
            _end(session, row, "canary", row.reason or "")
            return 0
        old = resolve(session, row.tenant_id, row.alias).deployment
        new = (
            session.get(DeploymentRow, row.successor_id)
            if row.successor_id
            else resolve(session, row.tenant_id, row.model).deployment
        )
        if old and not new:
            like_the_old = old.model_dump(include={"min_replicas", "max_replicas"}) | {"precision": old.asked_precision}
            row.successor_id = deployments.add(
                platform, session, caller, DeploymentRequest(model=row.model, **like_the_old)
            ).id
            return WATCH_SECONDS
        if new and not _is_warm(session, row, new):
            return WATCH_SECONDS
        aliases.point(session, caller, row.alias, AliasRequest(model=new.model if new else row.model))
        if old:
            row.replaced_id, row.rollback_until = old.id, time.time() + row.rollback_seconds
        _end(session, row, "promoted", row.reason or "")
    return 0


def _is_warm(session: Session, row: PromotionRow, deployment: DeploymentRow) -> bool:
    if deployment.deleted_at or deployment.error:
        cause = f"failed: {deployment.error['message']}" if deployment.error else "was deleted."
        raise ApiError(409, f"The candidate won, but its deployment {cause}")
    if time.time() - (row.deploying_since or 0) > DEPLOYING_SECONDS:
        raise ApiError(409, f"The candidate won, but its deployment was not ready in {DEPLOYING_SECONDS} seconds.")
    ready = sum(replica.serving for replica in attempts.unended(session, deployment.pool_id))
    return deployment.status == "ready" and ready >= deployment.min_replicas


def _end(session: Session, row: PromotionRow, status: str, reason: str) -> None:
    row.status, row.reason = status, reason
    hold(session, row.id)


def _stop_the_unused(platform: Platform, lease: Lease[PromotionRow]) -> float | None:
    """Whichever of its two deployments has no traffic by now, unless a later promotion still counts on it."""
    row = lease.row
    if (left := (row.rollback_until or 0) - time.time()) > 0:
        return left
    with platform.db.read() as session:
        later = session.exec(
            owned(PromotionRow, row.tenant_id).where(col(PromotionRow.rollback_until) > time.time())
        ).all()
    for unused in {row.replaced_id, row.successor_id} - {other.replaced_id for other in later}:
        with suppress(ApiError):  # it is gone already, or an alias sends it traffic
            deployments.delete_deployment(platform, row.tenant_id, unused or "")
    return None
