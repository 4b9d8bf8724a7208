"""The pool reconciler, which alone starts and stops engines. A replica is drained before it is stopped."""

import logging
import math
import time
from dataclasses import asdict

from sqlmodel import Session

from tunery.accounts.tables import TenantRow
from tunery.billing import caps
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.ids import new_secret
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.serving.deployments.metering import bill_replica
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools import demand
from tunery.serving.pools.demand import Demand
from tunery.serving.pools.scaling import Scale, next_scale, restart_delay
from tunery.serving.pools.tables import PoolRow

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
BARRED_SECONDS = 5.0
# Time for every gateway to drop what it has cached, and then to report what it has already sent.
SETTLE_SECONDS = 3.0
DRAIN_SECONDS = 300.0


def step(platform: Platform, lease: Lease[PoolRow]) -> float | None:
    now = time.time()
    with platform.db.read() as session:
        replicas, load = attempts.unended(session, lease.row.id), demand.total(session, lease.row.id)
        hardware = catalog.get(session, lease.row.base_model_id).hardware
    for replica in replicas:
        drained = replica.draining_at and not (
            replica.engine_port and is_draining(now - replica.draining_at, load.by_replica[replica.id])
        )
        if ending := Ending("stopped") if drained else attempts.supervise(platform, lease, replica, hardware):
            _end(platform, lease, replica, ending)
            return 0
    with lease.write() as (session, pool):
        return _resize(session, platform.settings, pool, load, now)


def is_draining(seconds: float, requests: int) -> bool:
    """Whether something that was withdrawn that long ago may still be answering."""
    return seconds < SETTLE_SECONDS or (requests > 0 and seconds < DRAIN_SECONDS)


def configured_range(settings: Settings, pool: PoolRow, deployment: DeploymentRow | None) -> tuple[int, int]:
    if deployment:
        return deployment.min_replicas, deployment.max_replicas
    least = pool.min_replicas or 0
    return least, pool.max_replicas or max(least, settings.pool_max_replicas)


def _end(platform: Platform, lease: Lease[PoolRow], replica: AttemptRow, ending: Ending) -> None:
    platform.compute.stop(replica.id)
    with lease.write() as (session, pool):
        replica = attempts.end(session, replica.id, ending)
        if pool.deployment_id:
            bill_replica(session, session.get_one(DeploymentRow, pool.deployment_id), replica, closing=True)
        if ending.reason == "crashed":
            log.warning("An engine of %s failed: %s", pool.id, ending.detail)
            pool.failures, pool.failed_at, pool.error = pool.failures + 1, time.time(), ending.detail


def _resize(session: Session, settings: Settings, pool: PoolRow, load: Demand, now: float) -> float | None:
    deployment = session.get_one(DeploymentRow, pool.deployment_id) if pool.deployment_id else None
    replicas = attempts.unended(session, pool.id)
    least, most = configured_range(settings, pool, deployment)
    if pool.pinned or (deployment and deployment.status == "starting"):
        least = max(least, 1)
    when_empty, withdrawn_at = None, now
    if deployment:
        for replica in replicas:
            bill_replica(session, deployment, replica, closing=False)
        if deployment.deleted_at and is_draining(now - deployment.deleted_at, load.requests):
            least, when_empty = 0, WATCH_SECONDS  # requests that were on their way are still answered
        elif deployment.deleted_at or deployment.status == "failed":
            least = most = 0
            withdrawn_at = deployment.deleted_at or now
        elif _is_barred(session, deployment):
            least, most, when_empty = 0, 0, BARRED_SECONDS
    needed = max(math.ceil(load.requests / settings.requests_per_replica), int(now - pool.demand_at < SETTLE_SECONDS))
    scale = next_scale(Scale(**pool.scale or {}), needed, least, most, now, settings.pool_idle_seconds)
    pool.scale = asdict(scale)

    evicted, replicas = any(r.evicted_at for r in replicas), [r for r in replicas if not r.evicted_at]
    # The most useful first: a draining replica is taken back before a new one is started.
    replicas.sort(key=lambda r: (not r.engine_port, bool(r.draining_at), -load.by_replica[r.id], r.number))
    for place, replica in enumerate(replicas):
        replica.draining_at = None if place < scale.size else replica.draining_at or withdrawn_at
    if len(replicas) < scale.size and now >= (pool.failed_at or 0) + restart_delay(pool.failures):
        attempts.begin(
            session, "engine", pool.id, deployment.tenant_id if deployment else None
        ).engine_key = new_secret()
        return 0
    if scale.size and sum(replica.serving for replica in replicas) == scale.size:
        pool.failures, pool.error = 0, None
    return WATCH_SECONDS if replicas or evicted or scale.size else when_empty


def _is_barred(session: Session, deployment: DeploymentRow) -> bool:
    """A tenant does not pay for replicas that it may not call, or past a cap."""
    tenant = session.get_one(TenantRow, deployment.tenant_id)
    permitted = not tenant.permitted_models or catalog.name_of(deployment.base_model_id) in tenant.permitted_models
    return bool(tenant.suspended_at) or not permitted or bool(caps.refusal(session, tenant.id, deployment.key_id))
