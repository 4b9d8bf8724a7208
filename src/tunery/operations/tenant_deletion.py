"""Deletes a tenant: its work is stopped at once, and then its data is purged. Its ledger stays."""

import shutil
import time

from sqlalchemy import delete, or_, select, update
from sqlmodel import Session, SQLModel, col

from tunery.accounts.tables import TenantRow
from tunery.accounts.tenants import find_tenant
from tunery.catalog import service as catalog
from tunery.catalog.tables import BaseModelRow
from tunery.continuous.tables import ScheduleRow
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.core.tables import AttemptRow
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.schemas.base import Deleted
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments import service as deployments
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools.service import unpin
from tunery.serving.pools.tables import PoolRow, shared_pool_id
from tunery.trainer_jobs.jobs.tables import JobRow

KEPT = ("tenants", "base_models", "ledger", "ledger_totals", "spending", "stripe_customers", "batches", "batch_carries")
SETTLE_SECONDS = 5.0
# An upload that was let in before the deletion can end long after it, so the purge is done again.
AGAIN_SECONDS = 3600.0


def delete_tenant(platform: Platform, tenant: str) -> Deleted:
    with platform.db.write() as session:
        row = find_tenant(session, tenant)
        row.deleted_at = time.time()
        _stop_its_work(session, row.id)
    return Deleted(id=row.id, object="tenant")


def purge_deleted(platform: Platform) -> None:
    """It is safe to repeat, and to run on several servers at once."""
    now, deleted, purged = time.time(), col(TenantRow.deleted_at), col(TenantRow.purged_at)
    first = (deleted < now - SETTLE_SECONDS) & purged.is_(None)
    due = select(col(TenantRow.id)).where(
        first | ((deleted < now - AGAIN_SECONDS) & (purged < deleted + AGAIN_SECONDS))
    )
    with platform.db.read() as session:
        tenant_ids = session.scalars(due).all()
    for tenant_id in tenant_ids:
        with platform.db.write() as session:
            if _stop_its_work(session, tenant_id):
                continue
            _delete_rows(session, tenant_id)
            folders = _copies_only_it_has(session, tenant_id)
        for key in platform.blobs.keys(f"tenants/{tenant_id}/"):
            platform.blobs.delete(key)
        for name in folders:
            shutil.rmtree(catalog.copies_folder(platform.settings) / name, ignore_errors=True)
        if (cluster := platform.settings.kubernetes) and cluster.compile_cache:
            shutil.rmtree(cluster.compile_cache / tenant_id, ignore_errors=True)
        with platform.db.write() as session:
            session.get_one(TenantRow, tenant_id).purged_at = time.time()


def _stop_its_work(session: Session, tenant_id: str) -> bool:
    """Whether any is still running."""
    now, jobs = time.time(), session.exec(owned(JobRow, tenant_id).where(col(JobRow.finished_at).is_(None))).all()
    for job in jobs:
        job.cancel_requested_at = job.cancel_requested_at or now
        wake(job)
    for deployment in session.exec(owned(DeploymentRow, tenant_id)).all():
        deployments.withdraw(session, deployment)
    session.exec(
        update(PromotionRow).where(col(PromotionRow.tenant_id) == tenant_id).values(status="failed", next_run_at=None)
    )
    session.exec(
        update(ScheduleRow).where(col(ScheduleRow.tenant_id) == tenant_id).values(deleted_at=now, next_run_at=now)
    )
    for evaluation in session.exec(owned(EvaluationRow, tenant_id)):
        evaluation.deleted_at = now
        wake(evaluation)
    running = select(col(AttemptRow.id)).where(
        col(AttemptRow.tenant_id) == tenant_id, col(AttemptRow.ended_at).is_(None)
    )
    return bool(jobs or session.scalars(running).first())


def _delete_rows(session: Session, tenant_id: str) -> None:
    """From every table but those kept, so that a table added later is not forgotten."""
    for adapter in session.exec(owned(AdapterRow, tenant_id)):
        unpin(session, adapter)
    tables = SQLModel.metadata.tables
    owners = {
        name: select(tables[f"{name}s"].c.id).where(tables[f"{name}s"].c.tenant_id == tenant_id)
        for name in ("job", "deployment", "evaluation", "promotion", "schedule")
    }
    pools = select(col(PoolRow.id)).where(col(PoolRow.deployment_id).in_(owners["deployment"]))
    session.exec(delete(tables["holds"]).where(or_(*(tables["holds"].c.holder_id.in_(ids) for ids in owners.values()))))
    session.exec(delete(tables["pool_demand"]).where(tables["pool_demand"].c.pool_id.in_(pools)))
    session.exec(delete(PoolRow).where(col(PoolRow.deployment_id).in_(owners["deployment"])))
    for table in reversed(SQLModel.metadata.sorted_tables):
        if table.name not in KEPT and "tenant_id" in table.c:
            session.exec(delete(table).where(table.c.tenant_id == tenant_id))
        elif table.name not in KEPT and "job_id" in table.c:
            session.exec(delete(table).where(table.c.job_id.in_(owners["job"])))


def _copies_only_it_has(session: Session, tenant_id: str) -> set[str]:
    """Its private base models are retired."""
    own, others = set[str](), set[str]()
    for row in session.scalars(select(BaseModelRow)):
        if row.tenant_id == tenant_id:
            row.retired_at = row.retired_at or time.time()
            if pool := session.get(PoolRow, shared_pool_id(row.id)):
                pool.min_replicas = 0
        if (revision := row.entry["revision"] or "").startswith(catalog.COPY):
            (own if row.tenant_id == tenant_id else others).add(revision.removeprefix(catalog.COPY))
    return own - others
