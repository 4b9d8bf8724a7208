"""Creates, lists, scales, exports and deletes a tenant's deployments. `reconciler` carries the changes out."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.accounts.tables import TenantRow
from tunery.billing import caps
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts, idempotency
from tunery.core.blobs import tar_of
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, page
from tunery.core.tables import AttemptRow
from tunery.core.workloads.supervision import WAITING_FOR_ROOM
from tunery.schemas.base import Deleted, Page
from tunery.schemas.deployments import Deployment, DeploymentRequest, ReplicaRange
from tunery.schemas.jobs import JobError
from tunery.schemas.models import CatalogEntry
from tunery.serving.aliases.service import aliases_using
from tunery.serving.deployments.metering import bill_replica, refusal_to_run
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.models import resolve_for_caller, tuned_name
from tunery.serving.pools import demand
from tunery.serving.pools.reconciler import DRAIN_SECONDS
from tunery.serving.pools.tables import DemandRow, PoolRow


def create_deployment(
    platform: Platform, caller: Caller, request: DeploymentRequest, idempotency_key: str | None
) -> Deployment:
    tenant_id = caller.tenant_id
    deployment_id = new_id("deployment-")
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, DeploymentRow, tenant_id, idempotency_key, request, deployment_id):
            return _describe(session, earlier)
        return _describe(session, add(platform, session, caller, request, deployment_id))


def add(
    platform: Platform, session: Session, caller: Caller, request: DeploymentRequest, deployment_id: str | None = None
) -> DeploymentRow:
    """Check a request and add its deployment, inside the transaction of `session`."""
    tenant_id = caller.tenant_id
    deployment_id = deployment_id or new_id("deployment-")
    target = resolve_for_caller(platform, session, caller, request.model)
    min_replicas, max_replicas = request.applied_to(1, 1)
    precision = None if request.precision == "auto" else request.precision
    served = target.base.merged(precision) if target.adapter else target.base.in_precision(precision)
    capacity.plan_replica(platform.settings, served, shared=False)  # raises if the model cannot fit in a replica
    if target.adapter:
        capacity.require_merge(platform.settings, target.base, target.adapter.rank)
    caps.require_under_cap(session, tenant_id, caller.key_id)
    _require_quota(session, tenant_id, max_replicas)
    row = DeploymentRow(
        id=deployment_id,
        tenant_id=tenant_id,
        key_id=caller.key_id,
        model=tuned_name(target.base.id, tenant_id, "dedicated", deployment_id),
        source_model=target.adapter.model if target.adapter else target.base.id,
        base_model_id=target.base_model_id,
        adapter_id=target.adapter.id if target.adapter else None,
        asked_precision=request.precision,
        min_replicas=min_replicas,
        max_replicas=max_replicas,
        next_run_at=time.time(),
    )
    session.add(row)
    return row


def get_deployment(platform: Platform, tenant_id: str, deployment_id: str) -> Deployment:
    with platform.db.read() as session:
        return _describe(session, get_owned(session, DeploymentRow, tenant_id, deployment_id))


def list_deployments(platform: Platform, tenant_id: str, paging: Paging) -> Page[Deployment]:
    with platform.db.read() as session:
        rows, more = page(session, owned(DeploymentRow, tenant_id), DeploymentRow, tenant_id, paging)
        return Page.of(_describe_all(session, tenant_id, rows), more)


def scale_deployment(platform: Platform, tenant_id: str, deployment_id: str, request: ReplicaRange) -> Deployment:
    with platform.db.write() as session:
        row = get_owned(session, DeploymentRow, tenant_id, deployment_id)
        if row.status == "failed":
            advice = "Deploy the model again, and delete this deployment once no alias points at it."
            raise ApiError(409, f"{row.id} has failed, so it cannot be scaled. {advice}", code="finished")
        min_replicas, max_replicas = request.applied_to(row.min_replicas, row.max_replicas)
        if max_replicas > row.max_replicas:
            _require_quota(session, tenant_id, max_replicas - row.max_replicas)
        row.min_replicas, row.max_replicas = min_replicas, max_replicas
        wake_pool(session, row)
        return _describe(session, row)


def delete_deployment(platform: Platform, tenant_id: str, deployment_id: str) -> Deleted:
    """Delete a deployment that no alias points at. Billing ends now, and answers in progress are finished."""
    with platform.db.write() as session:
        row = get_owned(session, DeploymentRow, tenant_id, deployment_id)
        if aliases := aliases_using(session, tenant_id, row.model, or_after_rollback=False):
            message = f"{row.id} is in use by the alias {', '.join(aliases)}. Point it at another model first."
            raise ApiError(409, message, code="in_use")
        mark_deleted(session, row)
    return Deleted(id=row.id, object="deployment")


def mark_deleted(session: Session, row: DeploymentRow) -> None:
    """Mark a deployment as deleted and close its replicas' billing, whether or not an alias points at it."""
    for replica in attempts.unended(session, row.pool_id):
        bill_replica(session, row, replica, closing=True)
    row.deleted_at = time.time()
    wake(row)
    wake_pool(session, row)


def export_deployment(platform: Platform, tenant_id: str, deployment_id: str) -> Iterator[bytes]:
    """Stream the deployment's merged weights as a tar."""
    with platform.db.read() as session:
        row = get_owned(session, DeploymentRow, tenant_id, deployment_id)
    if not row.merge or row.error:
        cause = f"its status is {row.status}" if row.adapter_id else "it serves a base model"
        raise ApiError(409, f"{row.id} has no merged weights: {cause}.", code="no_weights")
    return tar_of(platform.blobs, row.weights_prefix, row.merge["files"], row.created_at)


def wake_pool(session: Session, row: DeploymentRow) -> None:
    """Have the pool reconciler look at the deployment's pool now, if the pool exists yet."""
    if pool := session.get(PoolRow, row.pool_id):
        wake(pool)


def _require_quota(session: Session, tenant_id: str, added_replicas: int) -> None:
    """Raise 429 if the tenant's deployments, each at its `max_replicas`, would exceed the tenant's quota."""
    quota = session.get_one(TenantRow, tenant_id, with_for_update=True).dedicated_replicas
    active = owned(DeploymentRow, tenant_id).where(DeploymentRow.status != "failed").subquery()
    taken = session.exec(select(func.coalesce(func.sum(active.c.max_replicas), 0))).one()
    # A deleted deployment's replicas count for as long as they are finishing answers. Most have had no request at all.
    asked_for = select(PoolRow.deployment_id).join(DemandRow)
    draining = select(DeploymentRow).where(
        DeploymentRow.tenant_id == tenant_id,
        col(DeploymentRow.deleted_at) > time.time() - DRAIN_SECONDS,
        col(DeploymentRow.id).in_(asked_for),
    )
    taken += sum(len(demand.total(session, row.pool_id).by_replica) for row in session.exec(draining).all())
    if taken + added_replicas > quota:
        message = (
            f"Your deployments may have {quota} replicas in all. They have up to {taken}, "
            f"and this adds {added_replicas}. Delete one, lower a max_replicas, or ask the operator."
        )
        raise ApiError(429, message, "max_replicas", "quota_exceeded")


def _describe(session: Session, row: DeploymentRow) -> Deployment:
    return _describe_all(session, row.tenant_id, [row])[0]


def _describe_all(session: Session, tenant_id: str, rows: Sequence[DeploymentRow]) -> list[Deployment]:
    """Describe some of a tenant's deployments, with no query for each."""
    pool_ids = [row.pool_id for row in rows]
    pools = {pool.id: pool for pool in session.exec(select(PoolRow).where(col(PoolRow.id).in_(pool_ids)))}
    running = defaultdict(list)
    unended = select(AttemptRow).filter_by(ended_at=None).order_by(col(AttemptRow.number))
    for attempt in session.exec(unended.where(col(AttemptRow.owner_id).in_([*pool_ids, *(row.id for row in rows)]))):
        running[attempt.owner_id].append(attempt)
    base = cache(partial(catalog.get, session))
    refusal = cache(partial(refusal_to_run, session, tenant_id))
    return [
        _deployment(
            row,
            base(row.base_model_id),
            pools.get(row.pool_id),
            merges=running[row.id],
            replicas=running[row.pool_id],
            refusal=None if row.status == "failed" else refusal(row.key_id, row.base_model_id),
        )
        for row in rows
    ]


def _deployment(
    row: DeploymentRow,
    base: CatalogEntry,
    pool: PoolRow | None,
    merges: list[AttemptRow],
    replicas: list[AttemptRow],
    refusal: ApiError | None,
) -> Deployment:
    engine_error = None
    if pool and pool.error:
        engine_error = JobError(code="engine_failed", message=f"The deployment's engine failed: {pool.error}")
    waiting_for = next((attempt.waiting_for for attempt in [*merges, *replicas] if attempt.waiting_for), None)
    if any(merge.room_needed for merge in merges):
        waiting_for = WAITING_FOR_ROOM
    stop_reason = None
    if refusal:
        waiting_for = f"spending to be allowed again. {refusal.message}"
        # The message is worded for a request's own key, but any of the tenant's keys can read it here.
        message = refusal.message.replace("This key ", "The key that made this deployment ")
        stop_reason = JobError(code=refusal.code or "", message=message)
    return Deployment(
        **row.model_dump(include={"id", "model", "source_model", "status", "min_replicas", "max_replicas"}),
        created_at=int(row.created_at),
        base_model=base.id,
        error=row.error or engine_error,
        precision=row.precision or (None if row.adapter_id else base.hardware.dtype),
        check=row.merge["check"] if row.merge else None,
        ready_replicas=sum(replica.serving for replica in replicas),
        waiting_for=waiting_for,
        state=_state(row, pool, replicas, is_stopped=refusal is not None),
        stop_reason=stop_reason,
    )


def _state(row: DeploymentRow, pool: PoolRow | None, replicas: list[AttemptRow], is_stopped: bool) -> str:
    """Say what a deployment is doing now. Its stored status stays `ready` once it has first been ready."""
    if is_stopped and row.status in ("starting", "ready"):
        return "stopped"
    if row.status != "ready" or any(replica.serving for replica in replicas):
        return row.status
    if pool and pool.failing:
        return "failing"
    return "starting" if row.min_replicas or any(not replica.draining_at for replica in replicas) else "idle"
