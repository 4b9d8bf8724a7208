"""What an operator sees of pools, and sets on the shared ones."""

import time

from sqlalchemy import or_
from sqlmodel import Session, col, select

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.memory.serving import EmbeddedPlan
from tunery.schemas.base import Page
from tunery.schemas.deployments import Pool, ReplicaRange, ReplicaStatus
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools import demand
from tunery.serving.pools.reconciler import configured_range
from tunery.serving.pools.tables import PoolRow, shared_pool_id


def list_pools(platform: Platform) -> Page[Pool]:
    """A deleted deployment's pool is listed until it has stopped."""
    deployments = select(DeploymentRow.id).where(col(DeploymentRow.deleted_at).is_(None))
    of_interest = or_(
        col(PoolRow.deployment_id).is_(None),
        col(PoolRow.deployment_id).in_(deployments),
        col(PoolRow.next_run_at).is_not(None),
    )
    with platform.db.read() as session:
        rows = session.exec(select(PoolRow).where(of_interest).order_by(col(PoolRow.id))).all()
        return Page.of([_describe(session, platform.settings, row) for row in rows])


def scale_pool(platform: Platform, model: str, wanted: ReplicaRange) -> Pool:
    """`model` is a base model's name, or the id of a shared pool."""
    with platform.db.write() as session:
        pool = session.get(PoolRow, model)
        if not pool or pool.deployment_id:
            if not (base := catalog.latest(session, model)):
                message = f"{model!r:.200} is neither a base model nor a shared pool."
                raise ApiError(404, message, "model", "model_not_found")
            pool = _shared_pool(platform, session, base.id)
        pool.min_replicas, pool.max_replicas = wanted.applied_to(*configured_range(platform.settings, pool, None))
        wake(pool)
        return _describe(session, platform.settings, pool)


def set_pinned(platform: Platform, name: str, pinned: bool) -> Pool:
    """`name` is an adapter's id, or its model's name."""
    named = select(AdapterRow).where(or_(col(AdapterRow.id) == name, col(AdapterRow.model) == name))
    with platform.db.write() as session:
        if not (adapter := session.exec(named.where(col(AdapterRow.deleted_at).is_(None))).first()):
            raise ApiError(404, f"No adapter has the id or name {name!r:.200}.", code="not_found")
        pool = _shared_pool(platform, session, adapter.base_model_id)
        unpin(session, adapter)
        if pinned:
            _require_room_for_a_pin(platform.settings, session, pool)
            pool.pinned = [*(pool.pinned or []), adapter.id]
        wake(pool)
        return _describe(session, platform.settings, pool)


def _require_room_for_a_pin(settings: Settings, session: Session, pool: PoolRow) -> None:
    loaded, limit = settings.max_loaded_adapters, "TUNERY_MAX_LOADED_ADAPTERS"
    plan = capacity.plan_replica(settings, catalog.get(session, pool.base_model_id), shared=True)
    if isinstance(plan, EmbeddedPlan) and plan.loaded_adapters < loaded:
        loaded, limit = plan.loaded_adapters, "the adapters that a replica has memory for"
    if len(pool.pinned or []) >= loaded - 1:
        raise ApiError(409, f"A pool may have {loaded - 1} pinned, one fewer than {limit}.")


def follow_catalog(platform: Platform, name: str) -> None:
    """A pool's range passes to the entry that replaces its own, and only an entry on offer keeps a minimum."""
    with platform.db.write() as session:
        *earlier, latest = catalog.revisions(session, name)
        before = session.get(PoolRow, shared_pool_id(earlier[-1].id)) if earlier else None
        if before and before.max_replicas and not session.get(PoolRow, pool_id := shared_pool_id(latest.id)):
            session.add(successor := PoolRow(id=pool_id, base_model_id=latest.id, demand_at=0, next_run_at=time.time()))
            successor.min_replicas, successor.max_replicas = before.min_replicas, before.max_replicas
            before.min_replicas = 0
        for row in [*earlier, latest] if latest.retired_at else []:
            if pool := session.get(PoolRow, shared_pool_id(row.id)):
                pool.min_replicas = 0


def unpin(session: Session, adapter: AdapterRow) -> None:
    if pool := session.get(PoolRow, shared_pool_id(adapter.base_model_id)):
        pool.pinned = [other for other in pool.pinned or [] if other != adapter.id]


def _shared_pool(platform: Platform, session: Session, base_model_id: str) -> PoolRow:
    catalog.require_runnable(platform, catalog.get(session, base_model_id))
    if not (pool := session.get(PoolRow, pool_id := shared_pool_id(base_model_id))):
        session.add(pool := PoolRow(id=pool_id, base_model_id=base_model_id, demand_at=0))
    return pool


def _describe(session: Session, settings: Settings, pool: PoolRow) -> Pool:
    deployment = session.get_one(DeploymentRow, pool.deployment_id) if pool.deployment_id else None
    (least, most), load = configured_range(settings, pool, deployment), demand.total(session, pool.id)
    replicas = [
        ReplicaStatus(
            id=each.id,
            status="draining" if each.draining_at else "ready" if each.serving else "starting",
            waiting_for=each.waiting_for,
            requests=load.by_replica[each.id],
            adapters=each.adapters or [],
        )
        for each in attempts.unended(session, pool.id)
    ]
    return Pool(
        id=pool.id,
        base_model=catalog.name_of(pool.base_model_id),
        deployment_id=pool.deployment_id,
        min_replicas=least,
        max_replicas=most,
        requests=load.requests,
        replicas=replicas,
        pinned=pool.pinned or [],
        error=pool.error,
    )
