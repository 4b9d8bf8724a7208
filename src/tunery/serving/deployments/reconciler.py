"""The deployment reconciler: has the adapter merged, waits for the first replica, and deletes the weights at the end.

A deployment's status goes from `queued` through `merging` and `starting` to `ready`, or ends as `failed`.
"""

from sqlmodel import Session, select

from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.workloads.kinds import WorkloadKind
from tunery.core.workloads.supervision import supervise
from tunery.schemas.attempts import ENGINE_FAILED
from tunery.schemas.jobs import JobError
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.deployments.workload import delete_weights, fail, start_pool
from tunery.serving.pools.tables import GIVEN_UP, MAX_FAILURES, PoolRow

WATCH_SECONDS = 0.5
MAX_MERGES = 2  # at a time, over all tenants; each tenant runs one at a time


def step(platform: Platform, merge: WorkloadKind[DeploymentRow], lease: Lease[DeploymentRow]) -> float | None:
    """Advance one deployment. Return the seconds until the next step, or None if there is nothing left to do."""
    with platform.db.read() as session:
        attempt = attempts.current(session, lease.row.id)
    if attempt:
        stop = Ending("stopped") if lease.row.deleted_at else None
        return 0 if supervise(platform, merge, lease, attempt, stop) else WATCH_SECONDS
    if lease.row.deleted_at or lease.row.status == "failed":
        return _clean_up(platform, lease.row)
    with lease.write() as (session, row):
        if row.status == "queued":
            return _begin(session, row)
        return _wait_for_replica(session, row) if row.status == "starting" else None


def _begin(session: Session, row: DeploymentRow) -> float:
    """Start the merge when there is room for it. A deployment of a base model has nothing to merge."""
    if not row.adapter_id:
        start_pool(session, row)
        return 0
    busy_tenants = session.exec(select(DeploymentRow.tenant_id).filter_by(status="merging")).all()
    if row.tenant_id in busy_tenants or len(busy_tenants) >= MAX_MERGES:
        return 2 * WATCH_SECONDS
    row.status = "merging"
    attempts.begin(session, "merge", row.id, row.tenant_id)
    return 0


def _wait_for_replica(session: Session, row: DeploymentRow) -> float | None:
    if any(replica.serving for replica in attempts.unended(session, row.pool_id)):
        row.status = "ready"
        return None
    pool = session.get_one(PoolRow, row.pool_id)
    if pool.failures >= MAX_FAILURES:
        cause = (pool.error or "").rstrip(".")
        message = f"The deployment's engine failed to start {pool.failures} times, the last because {cause}."
        if pool.failures == GIVEN_UP:
            message = f"The deployment's engine cannot start: {cause}."
        fail(session, row, JobError(code=ENGINE_FAILED, message=message))
    return WATCH_SECONDS


def _clean_up(platform: Platform, row: DeploymentRow) -> float | None:
    """Delete the merged weights once the pool has shut down.

    Until then a replica may still be loading them, for a request that came just before the deployment was deleted.
    """
    with platform.db.read() as session:
        pool = session.get(PoolRow, row.pool_id)
    if pool and pool.next_run_at is not None:
        return 2 * WATCH_SECONDS
    delete_weights(platform, row)
    return None
