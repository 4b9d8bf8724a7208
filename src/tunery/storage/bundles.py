"""Counts a tenant's bundles against its quota, and deletes them. A bundle's only row is that of its size."""

from contextlib import suppress
from typing import Any

from sqlalchemy import Text, cast, or_
from sqlmodel import Session, col, select

from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.core import record_sizes
from tunery.core.checked_blobs import DamagedBlobError
from tunery.core.errors import ApiError, in_use
from tunery.core.platform import Platform
from tunery.core.record_sizes import RecordSizeRow
from tunery.core.scope import owned
from tunery.evaluations import service as evaluations
from tunery.evaluations.tables import EvaluationRow
from tunery.grading.saved.bundles import blob_key
from tunery.grading.tables import GraderRow
from tunery.schemas.base import Deleted
from tunery.storage import quotas
from tunery.trainer_jobs.jobs.references import UNFINISHED
from tunery.trainer_jobs.jobs.tables import JobRow


def admit(platform: Platform, tenant_id: str, bundle_id: str) -> None:
    """Count a bundle that has just been stored. If its installed packages leave it too large, delete it and raise."""
    key = blob_key(tenant_id, bundle_id)
    size = platform.blobs.size(key)
    with platform.db.write() as session:
        if session.get(RecordSizeRow, bundle_id):
            return
        refusal = quotas.standing_of(session, tenant_id).refusal(size, adds_object=False)
        if not refusal or _users(session, tenant_id, bundle_id):  # one that is in use was stored before quotas were
            session.add(RecordSizeRow(id=bundle_id, tenant_id=tenant_id, kind="bundles", size=size))
            return
    platform.blobs.delete(key)
    raise refusal


def delete_bundle(platform: Platform, tenant_id: str, bundle_id: str) -> Deleted:
    """Delete a bundle, unless a saved grader, a schedule or unfinished work names it."""
    with platform.db.write() as session:
        if bundle_id not in _counted(session, tenant_id):
            message = f"No bundle has the id {bundle_id!r:.100}. To find it, run: tunery storage largest bundles"
            raise ApiError(404, message, code="not_found")
        if users := _users(session, tenant_id, bundle_id):
            raise in_use(bundle_id, users)
        record_sizes.forget(session, bundle_id)
    platform.blobs.delete(blob_key(tenant_id, bundle_id))
    return Deleted(id=bundle_id, object="bundle")


def recount(platform: Platform, tenant_id: str) -> None:
    """Make the counted bundles agree with the blob store, which an earlier release or a crash may have changed."""
    with platform.db.read() as session:
        counted = _counted(session, tenant_id)
    keys = set(platform.blobs.keys(f"tenants/{tenant_id}/bundles/"))
    stored = {bundle_id for key in keys if key == blob_key(tenant_id, bundle_id := key.split("/")[3])}
    for bundle_id in stored - counted:
        with suppress(DamagedBlobError):  # it was deleted meanwhile
            size = platform.blobs.size(blob_key(tenant_id, bundle_id))
            with platform.db.write() as session:
                session.merge(RecordSizeRow(id=bundle_id, tenant_id=tenant_id, kind="bundles", size=size))
    if gone := counted - stored:
        with platform.db.write() as session:
            record_sizes.forget(session, *gone)


def _counted(session: Session, tenant_id: str) -> set[str]:
    return set(session.exec(select(RecordSizeRow.id).filter_by(tenant_id=tenant_id, kind="bundles")))


def _users(session: Session, tenant_id: str, bundle_id: str) -> list[str]:
    """Return what needs a bundle, as an error message names it. The id is a hash, so searching for it is exact."""

    def naming(table: Any, label: Any, definitions: list[Any], *conditions: Any) -> list[str]:
        names_bundle = or_(*(cast(definition, Text).contains(bundle_id) for definition in definitions))
        query = owned(table, tenant_id).where(*conditions, names_bundle)
        return list(session.scalars(query.with_only_columns(label).distinct().limit(10)))

    job_definitions = [JobRow.grader, JobRow.evaluation_grader, JobRow.environment, JobRow.tasks]
    is_evaluating = col(EvaluationRow.status).in_(evaluations.UNFINISHED)
    return [
        *naming(JobRow, JobRow.id, job_definitions, col(JobRow.status).in_(UNFINISHED)),
        *naming(EvaluationRow, EvaluationRow.id, [EvaluationRow.settings], is_evaluating),
        *naming(CycleRow, CycleRow.id, [CycleRow.settings], col(CycleRow.ended_at).is_(None)),
        *(f"the schedule of {alias}" for alias in naming(ScheduleRow, ScheduleRow.alias, [ScheduleRow.settings])),
        *(f"the grader {name}" for name in naming(GraderRow, GraderRow.name, [GraderRow.grader])),
    ]
