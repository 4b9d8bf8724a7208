"""The promotion reconciler: a background loop that takes each promotion through these stages.

1. It waits for the evaluation, and decides whether the candidate has won.
2. If the incumbent has a dedicated deployment, it starts one for the candidate and waits until that is ready.
3. It moves the alias.
4. After the rollback window, it deletes whichever of the two deployments is no longer in use.
"""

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
from tunery.schemas.aliases import Alias, AliasRequest, CanaryRequest
from tunery.schemas.deployments import DeploymentRequest
from tunery.serving.aliases import service as aliases
from tunery.serving.deployments import service as deployments
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.models import find_alias, resolve
from tunery.trainer_jobs.jobs.references import set_holds

WATCH_SECONDS = 0.5
DEPLOY_TIMEOUT_SECONDS = 3600


def step(platform: Platform, lease: Lease[PromotionRow]) -> float | None:
    """Take the promotion's next step. Return the seconds until the step after it, or None if nothing is left."""
    if lease.row.status not in UNFINISHED:
        return _delete_unused_deployments(platform, lease)
    try:
        return _decide(platform, lease) if lease.row.status == "evaluating" else _deploy(platform, lease)
    except ApiError as error:
        with lease.write() as (session, row):
            _end(session, row, "failed", error.message)
        return 0


def _decide(platform: Platform, lease: Lease[PromotionRow]) -> float:
    """Once the evaluation has succeeded, either reject the candidate or go on to deploy it."""
    row = lease.row
    with platform.db.read() as session:
        evaluation = session.get_one(EvaluationRow, row.evaluation_id)
        if evaluation.deleted_at:
            raise ApiError(409, "The evaluation was deleted.")
        if evaluation.error:
            raise ApiError(409, f"The evaluation failed: {evaluation.error['message']}")
        if evaluation.status != "succeeded":
            return WATCH_SECONDS
        by_model = evaluations.outcomes(session, evaluation)
    rails = list(evaluation.settings["guard_rails"])
    won, reason = comparisons.verdict(
        by_model[row.candidate_place], by_model[row.incumbent_place], rails, row.guard_rail_tolerance
    )
    with lease.write() as (session, row):
        if won:
            row.status = "deploying"
            row.reason = reason
            row.deploying_since = time.time()
        else:
            _end(session, row, "rejected", reason)
    return 0


def _deploy(platform: Platform, lease: Lease[PromotionRow]) -> float:
    """Move the alias to the winning candidate, once any deployment that the candidate needs is ready.

    Each call is one transaction, so that the candidate's deployment is never created twice, and the alias moves only
    if nobody has changed it since the promotion was created.
    """
    with lease.write() as (session, row):
        alias = find_alias(session, row.tenant_id, row.alias)
        caller = on_behalf(session, row.tenant_id, row.key_id, via=row.via or "promotion")
        if not alias or alias.version != row.alias_version:
            raise ApiError(409, f"{row.alias} was changed meanwhile, so it is left as it is.")
        if row.canary_weight:
            canary = CanaryRequest(model=row.model, weight=row.canary_weight)
            moved = aliases.point(session, caller, row.alias, AliasRequest(model=alias.model, canary=canary))
            _end(session, row, "canary", _reason_for_move(row, moved))
            return 0
        replaced = resolve(session, row.tenant_id, row.alias).deployment
        if row.successor_id:
            successor = session.get(DeploymentRow, row.successor_id)
        else:
            successor = resolve(session, row.tenant_id, row.model).deployment
        if replaced and not successor:
            request = DeploymentRequest(
                model=row.model,
                min_replicas=replaced.min_replicas,
                max_replicas=replaced.max_replicas,
                precision=replaced.asked_precision,
            )
            row.successor_id = deployments.add(platform, session, caller, request).id
            return WATCH_SECONDS
        if successor and not _is_ready(session, row, successor):
            return WATCH_SECONDS
        model = successor.model if successor else row.model
        moved = aliases.point(session, caller, row.alias, AliasRequest(model=model))
        if replaced:
            row.replaced_id = replaced.id
            row.rollback_until = time.time() + row.rollback_seconds
        _end(session, row, "promoted", _reason_for_move(row, moved))
    return 0


def _reason_for_move(row: PromotionRow, alias: Alias) -> str:
    """Return the verdict, and name the canary that the move removed, unless that was the candidate itself."""
    removed = alias.removed_canary
    if removed and removed.model != row.model:
        return f"{row.reason} The alias's earlier canary, {removed.model}, was removed."
    return row.reason or ""


def _is_ready(session: Session, row: PromotionRow, deployment: DeploymentRow) -> bool:
    """Return whether the deployment has its minimum of replicas serving. Raise if it has failed or timed out."""
    if deployment.deleted_at or deployment.error:
        cause = f"failed: {deployment.error['message']}" if deployment.error else "was deleted."
        raise ApiError(409, f"The candidate won, but its deployment {cause}")
    if time.time() - (row.deploying_since or 0) > DEPLOY_TIMEOUT_SECONDS:
        raise ApiError(409, f"The candidate won, but its deployment was not ready in {DEPLOY_TIMEOUT_SECONDS} seconds.")
    ready = sum(replica.serving for replica in attempts.unended(session, deployment.pool_id))
    return deployment.status == "ready" and ready >= deployment.min_replicas


def _end(session: Session, row: PromotionRow, status: str, reason: str) -> None:
    row.status = status
    row.reason = reason
    set_holds(session, row.id)  # releases the candidate's adapter


def _delete_unused_deployments(platform: Platform, lease: Lease[PromotionRow]) -> float | None:
    """After the rollback window, delete whichever of the promotion's two deployments no alias sends traffic to.

    A deployment is kept if it is in the rollback window of a later promotion.
    """
    row = lease.row
    seconds_left = (row.rollback_until or 0) - time.time()
    if seconds_left > 0:
        return seconds_left
    with platform.db.read() as session:
        in_window = owned(PromotionRow, row.tenant_id).where(col(PromotionRow.rollback_until) > time.time())
        kept_ids = {other.replaced_id for other in session.exec(in_window)}
    for deployment_id in {row.replaced_id, row.successor_id} - kept_ids:
        with suppress(ApiError):  # the deployment is already gone, or an alias sends it traffic
            deployments.delete_deployment(platform, row.tenant_id, deployment_id or "")
    return None
