"""Lists, reads and deletes a tenant's stored completions, and records feedback on them."""

import time
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json
from sqlalchemy import delete
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.accounts.storage_refusal import storage_error
from tunery.accounts.tables import TenantRow
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.record_sizes import ROW_BYTES
from tunery.core.scope import Paging, owned, read_page
from tunery.core.settings import DAY
from tunery.schemas.base import Deleted, Page
from tunery.schemas.traffic import (
    Feedback,
    StoredCompletion,
    TrafficDeleted,
    TrafficFilter,
    TrafficSettings,
    TrafficSettingsChange,
)
from tunery.serving.traffic import totals
from tunery.serving.traffic.tables import CompletionRow

DELETE_BATCH_SIZE = 1000  # rows in one transaction, during which other writers wait
Query = SelectOfScalar[CompletionRow]


def get_settings(platform: Platform, tenant_id: str) -> TrafficSettings:
    with platform.db.read() as session:
        return _settings(session.get_one(TenantRow, tenant_id))


def change_settings(platform: Platform, tenant_id: str, change: TrafficSettingsChange) -> TrafficSettings:
    with platform.db.write() as session:
        tenant = session.get_one(TenantRow, tenant_id)
        settings = _settings(tenant).model_copy(update=change.model_dump(exclude_unset=True))
        tenant.stores_traffic = settings.enabled
        tenant.traffic_days = settings.retention_days
        return _settings(tenant)


def matching(tenant_id: str, filters: TrafficFilter) -> Query:
    """Return the query for a tenant's stored completions that match a filter."""
    row: Any = CompletionRow
    conditions: dict[str, Callable[[Any], Any]] = {
        "model": lambda name: row.model == name,
        "since": lambda moment: row.created_at >= moment,
        "until": lambda moment: row.created_at < moment,
        "min_score": lambda score: row.score >= score,
        "max_score": lambda score: row.score <= score,
        "has_feedback": lambda has: row.feedback_at.is_not(None) if has else row.feedback_at.is_(None),
        "has_correction": lambda has: row.correction.is_not(None) if has else row.correction.is_(None),
    }
    values = filters.model_dump(exclude_none=True, exclude={"metadata"})
    labels = (row.labels[key].as_string() == value for key, value in filters.metadata.items())
    return owned(CompletionRow, tenant_id).where(*(conditions[name](value) for name, value in values.items()), *labels)


def ids(session: Session, query: Query, limit: int) -> list[str]:
    """Return the ids of the first `limit` completions that a query selects."""
    return list(session.scalars(query.with_only_columns(col(CompletionRow.id)).limit(limit)))


def list_completions(
    platform: Platform, tenant_id: str, filters: TrafficFilter, paging: Paging
) -> Page[StoredCompletion]:
    return read_page(platform.db, matching(tenant_id, filters), CompletionRow, tenant_id, paging, _describe)


def get_completion(platform: Platform, tenant_id: str, completion_id: str) -> StoredCompletion:
    with platform.db.read() as session:
        return _describe(_find(session, tenant_id, completion_id))


def give_feedback(platform: Platform, tenant_id: str, completion_id: str, feedback: Feedback) -> StoredCompletion:
    """Update a completion's feedback. Fields left out are kept, since a score and a correction may come separately."""
    with platform.db.write() as session:
        row = _find(session, tenant_id, completion_id)
        changes = feedback.model_dump(exclude_unset=True)
        if changes != row.model_dump(include=set(changes)):
            earlier_bytes = _feedback_bytes(row)
            row.sqlmodel_update(changes)
            growth = _feedback_bytes(row) - earlier_bytes
            if growth > 0 and (error := storage_error(session, tenant_id)):
                raise error
            row.size += growth
            totals.adjust(session, tenant_id, [(row.created_at, growth)])
            row.changed_at = time.time()
            row.feedback_at = row.changed_at if row.score is not None or row.correction or row.fields else None
        return _describe(row)


def delete_completion(platform: Platform, tenant_id: str, completion_id: str) -> Deleted:
    """Erase a completion. Its emptied row is kept, so that its id still works as a cursor for paging."""
    with platform.db.write() as session:
        row = _find(session, tenant_id, completion_id)
        totals.adjust(session, tenant_id, [(row.created_at, -row.size - ROW_BYTES)])
        row.content = {}
        row.labels = {}
        row.fields = row.correction = None
        row.prompt_hash = row.size = 0
        row.deleted_at = time.time()
    return Deleted(id=completion_id, object="stored_completion")


def delete_matching(platform: Platform, tenant_id: str, filters: TrafficFilter) -> TrafficDeleted:
    query = matching(tenant_id, filters).where(CompletionRow.created_at <= time.time())
    deleted = 0
    while count := _delete_batch(platform, tenant_id, query):
        deleted += count
    return TrafficDeleted(deleted=deleted)


def expire(platform: Platform) -> None:
    """Delete the completions that are older than their tenant's retention period.

    A long backlog is left to later calls, so that it does not hold up the other clean-up tasks.
    """
    with platform.db.read() as session:
        tenants = session.exec(select(TenantRow).where(col(TenantRow.traffic_days).is_not(None))).all()
    for tenant in tenants:
        expired = CompletionRow.created_at < time.time() - (tenant.traffic_days or 0) * DAY
        query = select(CompletionRow).where(CompletionRow.tenant_id == tenant.id, expired)
        for _ in range(20):
            if not _delete_batch(platform, tenant.id, query):
                break


def _delete_batch(platform: Platform, tenant_id: str, query: Query) -> int:
    with platform.db.read() as session:
        batch_ids = ids(session, query, DELETE_BATCH_SIZE)
    if batch_ids:
        with platform.db.write() as session:
            in_batch = col(CompletionRow.id).in_(batch_ids)
            counted = select(CompletionRow.created_at, CompletionRow.size).filter_by(deleted_at=None).where(in_batch)
            totals.adjust(session, tenant_id, [(at, -size - ROW_BYTES) for at, size in session.exec(counted)])
            session.exec(delete(CompletionRow).where(in_batch))
    return len(batch_ids)


def _find(session: Session, tenant_id: str, completion_id: str) -> CompletionRow:
    row = session.exec(owned(CompletionRow, tenant_id).where(CompletionRow.id == completion_id)).first()
    if not row:
        cause = "It may have expired, or have been made while storing was off."
        raise ApiError(404, f"No stored completion has the id {completion_id!r:.100}. {cause}", code="not_found")
    return row


def _settings(tenant: TenantRow) -> TrafficSettings:
    days = tenant.traffic_days or TrafficSettingsChange().retention_days
    blocked = tenant.storage_refusal if tenant.stores_traffic else None
    return TrafficSettings(enabled=tenant.stores_traffic, retention_days=days, blocked=blocked)


def _describe(row: CompletionRow) -> StoredCompletion:
    columns = row.model_dump(include={"id", "model", "served_by", "finish_reason", "score", "correction"})
    return StoredCompletion(
        **columns, **row.content, created_at=int(row.created_at), metadata=row.labels, fields=row.fields or {}
    )


def _feedback_bytes(row: CompletionRow) -> int:
    return sum(len(to_json(value)) for value in (row.correction, row.fields) if value)
