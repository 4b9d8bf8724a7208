"""The pool reconciler, which alone starts and stops replicas of the inference engine.

A replica is drained before it is stopped: it gets no new requests, and has time to finish those that it has.
"""

import math
import time
from dataclasses import asdict

from sqlmodel import Session

from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.ids import new_secret
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.core.workloads.supervision import supervise
from tunery.serving.deployments.metering import bill_replica, refusal_to_run
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools import demand
from tunery.serving.pools.demand import Demand
from tunery.serving.pools.scaling import Scale, next_scale, restart_delay
from tunery.serving.pools.tables import PoolRow
from tunery.serving.pools.workload import ENGINE, deployment_of

WATCH_SECONDS = 1.0
BLOCKED_SECONDS = 5.0  # between checks on whether a blocked deployment may run again
# Time for every gateway to drop the routes that it has cached, and then to report the requests that it has sent.
SETTLE_SECONDS = 3.0
DRAIN_SECONDS = 300.0  # the longest that a draining replica gets to finish its requests


def step(platform: Platform, lease: Lease[PoolRow]) -> float | None:
    """Check a pool's replicas and resize it. Return the seconds until the next step, or None to wait until woken."""
    now = time.time()
    with platform.db.read() as session:
        replicas = attempts.unended(session, lease.row.id)
        load = demand.total(session, lease.row.id)
    for replica in replicas:
        drained = replica.draining_at and not (
            replica.engine_port and is_draining(now - replica.draining_at, load.by_replica[replica.id])
        )
        if supervise(platform, ENGINE, lease, replica, Ending("stopped") if drained else None):
            return 0
    with lease.write() as (session, pool):
        return _resize(session, platform.settings, pool, load, now)


def is_draining(seconds: float, requests: int) -> bool:
    """Return whether a replica or deployment that was withdrawn `seconds` ago may still be answering requests."""
    return seconds < SETTLE_SECONDS or (requests > 0 and seconds < DRAIN_SECONDS)


def configured_range(settings: Settings, pool: PoolRow, deployment: DeploymentRow | None) -> tuple[int, int]:
    """Return the fewest and the most replicas that the pool is set to have."""
    if deployment:
        return deployment.min_replicas, deployment.max_replicas
    least = pool.min_replicas or 0
    return least, pool.max_replicas or max(least, settings.pool_max_replicas)


def _resize(session: Session, settings: Settings, pool: PoolRow, load: Demand, now: float) -> float | None:
    """Choose the pool's size, and drain or start replicas to reach it. Return the seconds until the next step."""
    deployment = deployment_of(session, pool)
    replicas = attempts.unended(session, pool.id)
    least, most = configured_range(settings, pool, deployment)
    if pool.pinned or (deployment and deployment.status == "starting"):
        least = max(least, 1)
    delay_when_empty = None
    withdrawn_at = now
    if deployment:
        for replica in replicas:
            bill_replica(session, deployment, replica, closing=False)
        if deployment.deleted_at and is_draining(now - deployment.deleted_at, load.requests):
            least = 0  # `most` stays, so that requests which were on their way are still answered
            delay_when_empty = WATCH_SECONDS
        elif deployment.deleted_at or deployment.status == "failed":
            least = most = 0
            withdrawn_at = deployment.deleted_at or now
        elif refusal_to_run(session, deployment.tenant_id, deployment.key_id, deployment.base_model_id):
            least = most = 0
            delay_when_empty = BLOCKED_SECONDS
    just_asked_for = now - pool.demand_at < SETTLE_SECONDS
    needed = max(math.ceil(load.requests / settings.requests_per_replica), int(just_asked_for))
    scale = next_scale(Scale(**pool.scale or {}), needed, least, most, now, settings.pool_idle_seconds)
    pool.scale = asdict(scale)

    # The most useful replicas are kept: started, not draining, busiest, oldest. So a draining replica is taken back
    # before a new one is started.
    usable = [replica for replica in replicas if not replica.evicted_at]
    usable.sort(key=lambda r: (not r.engine_port, bool(r.draining_at), -load.by_replica[r.id], r.number))
    for rank, replica in enumerate(usable):
        replica.draining_at = None if rank < scale.size else replica.draining_at or withdrawn_at
    may_start = not pool.given_up and now >= (pool.failed_at or 0) + restart_delay(pool.failures)
    if len(usable) < scale.size and may_start:
        replica = attempts.begin(session, "engine", pool.id, deployment.tenant_id if deployment else None)
        replica.engine_key = new_secret()
        return 0
    if scale.size and sum(replica.serving for replica in usable) == scale.size:
        pool.failures = 0
        pool.error = None
    return WATCH_SECONDS if replicas or scale.size else delay_when_empty
