"""The deployment reconciler: it has the adapter merged, hands the weights to a pool, and clears up at the end."""

import time

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import Result
from tunery.schemas.jobs import MAX_ERROR_CHARACTERS, JobError
from tunery.serving.deployments.service import wake_pool
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools.tables import MAX_FAILURES, PoolRow

WATCH_SECONDS = 0.5
MAX_MERGES = 2


def step(platform: Platform, lease: Lease[DeploymentRow]) -> float | None:
    with platform.db.read() as session:
        attempt = attempts.current(session, lease.row.id)
    if attempt:
        return _watch_merge(platform, lease, attempt)
    if lease.row.deleted_at or lease.row.status == "failed":
        return _clear_up(platform, lease.row)
    with lease.write() as (session, row):
        if row.status == "queued":
            return _begin(session, row)
        return _watch_start(session, row) if row.status == "starting" else None


def _begin(session: Session, row: DeploymentRow) -> float:
    if not row.adapter_id:
        _start_pool(session, row)
    elif session.exec(select(func.count()).where(col(DeploymentRow.status) == "merging")).one() >= MAX_MERGES:
        return 2 * WATCH_SECONDS
    else:
        row.status = "merging"
        attempts.begin(session, "merge", row.id, row.tenant_id)
    return 0


def _watch_merge(platform: Platform, lease: Lease[DeploymentRow], attempt: AttemptRow) -> float:
    with platform.db.read() as session:
        hardware = catalog.get(session, lease.row.base_model_id).hardware
    ending = Ending("stopped") if lease.row.deleted_at else attempts.supervise(platform, lease, attempt, hardware)
    if not ending:
        return WATCH_SECONDS
    platform.compute.stop(attempt.id)
    result = Result.model_validate(attempt.result or {})
    if not result.merge:
        _delete_blobs(platform, lease.row)
    size = sum(map(platform.blobs.size, platform.blobs.keys(f"{lease.row.blob_prefix}{attempt.id}/")))
    with lease.write() as (session, row):
        attempts.end(session, attempt.id, ending)
        row.status = "queued"
        row.failures += not result.merge and ending.reason != "interrupted"
        if result.error:
            _fail(session, row, result.error)
        elif result.merge and not row.deleted_at:
            row.merge, row.merge_attempt_id = result.merge.model_dump(), attempt.id
            row.merged_at, row.size = time.time(), size
            _start_pool(session, row)
        elif ending.code:
            _fail(session, row, JobError(code=ending.code, message=f"The merge stopped because {ending.detail}."))
        elif row.failures >= MAX_FAILURES:
            message = f"The merge stopped {row.failures} times, the last because {ending.detail.rstrip('.')}."
            _fail(session, row, JobError(code="workload_failed", message=message))
    return 0


def _start_pool(session: Session, row: DeploymentRow) -> None:
    row.status = "starting"
    session.add(
        PoolRow(
            id=row.pool_id, base_model_id=row.base_model_id, deployment_id=row.id, demand_at=0, next_run_at=time.time()
        )
    )


def _watch_start(session: Session, row: DeploymentRow) -> float | None:
    if any(replica.serving for replica in attempts.unended(session, row.pool_id)):
        row.status = "ready"
        return None
    if (pool := session.get_one(PoolRow, row.pool_id)).failures >= MAX_FAILURES:
        message = (
            f"Its engine failed to start {pool.failures} times, the last because {(pool.error or '').rstrip('.')}."
        )
        _fail(session, row, JobError(code="engine_failed", message=message))
    return WATCH_SECONDS


def _fail(session: Session, row: DeploymentRow, error: JobError) -> None:
    row.size = 0
    row.status, row.error = "failed", error.model_dump() | {"message": error.message[:MAX_ERROR_CHARACTERS]}
    wake_pool(session, row)


def _clear_up(platform: Platform, row: DeploymentRow) -> float | None:
    """The weights go last: a replica may still be starting, for a request that came just before the deletion."""
    with platform.db.read() as session:
        pool = session.get(PoolRow, row.pool_id)
    if pool and pool.next_run_at is not None:
        return 2 * WATCH_SECONDS
    _delete_blobs(platform, row)
    return None


def _delete_blobs(platform: Platform, row: DeploymentRow) -> None:
    for key in platform.blobs.keys(row.blob_prefix):
        platform.blobs.delete(key)
