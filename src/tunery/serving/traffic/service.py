"""A tenant's stored completions: reading them, feedback and deletion."""

import time
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json
from sqlalchemy import delete
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.accounts.tables import TenantRow
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import Paging, owned, page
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
from tunery.serving.traffic.tables import CompletionRow

DELETED_AT_ONCE = 1000  # in one transaction, which holds other writers up
Query = SelectOfScalar[CompletionRow]


def get_settings(platform: Platform, tenant_id: str) -> TrafficSettings:
    with platform.db.read() as session:
        return _settings(session.get_one(TenantRow, tenant_id))


def change_settings(platform: Platform, tenant_id: str, change: TrafficSettingsChange) -> TrafficSettings:
    with platform.db.write() as session:
        tenant = session.get_one(TenantRow, tenant_id)
        wanted = _settings(tenant).model_copy(update=change.model_dump(exclude_unset=True))
        tenant.stores_traffic, tenant.traffic_days = wanted.enabled, wanted.retention_days
    return wanted


def matching(tenant_id: str, wanted: TrafficFilter) -> Query:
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
    given = wanted.model_dump(exclude_none=True, exclude={"metadata"})
    labels = (row.labels[key].as_string() == value for key, value in wanted.metadata.items())
    return owned(CompletionRow, tenant_id).where(*(conditions[name](value) for name, value in given.items()), *labels)


def ids(session: Session, query: Query, limit: int) -> list[str]:
    return list(session.scalars(query.with_only_columns(col(CompletionRow.id)).limit(limit)))


def list_completions(
    platform: Platform, tenant_id: str, wanted: TrafficFilter, paging: Paging
) -> Page[StoredCompletion]:
    with platform.db.read() as session:
        rows, more = page(session, matching(tenant_id, wanted), CompletionRow, tenant_id, paging)
    return Page.of(list(map(_describe, rows)), more)


def get_completion(platform: Platform, tenant_id: str, completion_id: str) -> StoredCompletion:
    with platform.db.read() as session:
        return _describe(_find(session, tenant_id, completion_id))


def give_feedback(platform: Platform, tenant_id: str, completion_id: str, feedback: Feedback) -> StoredCompletion:
    """What is left out stays as it is, since a rating and a correction often come apart."""
    with platform.db.write() as session:
        row = _find(session, tenant_id, completion_id)
        if (given := feedback.model_dump(exclude_unset=True)) != row.model_dump(include=set(given)):
            row.size -= _feedback_bytes(row)
            row.sqlmodel_update(given)
            row.size += _feedback_bytes(row)
            row.changed_at = time.time()
            row.feedback_at = row.changed_at if row.score is not None or row.correction or row.fields else None
        return _describe(row)


def delete_completion(platform: Platform, tenant_id: str, completion_id: str) -> Deleted:
    """Its id stays, emptied, as a cursor for whoever deletes while paging."""
    with platform.db.write() as session:
        row = _find(session, tenant_id, completion_id)
        row.content, row.labels, row.fields, row.correction = {}, {}, None, None
        row.prompt_hash, row.size, row.deleted_at = 0, 0, time.time()
    return Deleted(id=completion_id, object="stored_completion")


def delete_matching(platform: Platform, tenant_id: str, wanted: TrafficFilter) -> TrafficDeleted:
    query, deleted = matching(tenant_id, wanted).where(CompletionRow.created_at <= time.time()), 0
    while count := _delete_some(platform, query):
        deleted += count
    return TrafficDeleted(deleted=deleted)


def expire(platform: Platform) -> None:
    """A long backlog is left to later rounds, so that it holds up no other chore."""
    with platform.db.read() as session:
        tenants = session.exec(select(TenantRow).where(col(TenantRow.traffic_days).is_not(None))).all()
    for tenant in tenants:
        old = CompletionRow.created_at < time.time() - (tenant.traffic_days or 0) * DAY
        for _ in range(20):
            if not _delete_some(platform, select(CompletionRow).where(CompletionRow.tenant_id == tenant.id, old)):
                break


def _delete_some(platform: Platform, query: Query) -> int:
    with platform.db.read() as session:
        some = ids(session, query, DELETED_AT_ONCE)
    if some:
        with platform.db.write() as session:
            session.exec(delete(CompletionRow).where(col(CompletionRow.id).in_(some)))
    return len(some)


def _find(session: Session, tenant_id: str, completion_id: str) -> CompletionRow:
    if not (row := session.exec(owned(CompletionRow, tenant_id).where(CompletionRow.id == completion_id)).first()):
        cause = "It may have expired, or have been made while storing was off."
        raise ApiError(404, f"No stored completion has the id {completion_id!r:.100}. {cause}", code="not_found")
    return row


def _settings(tenant: TenantRow) -> TrafficSettings:
    days = tenant.traffic_days or TrafficSettingsChange().retention_days
    return TrafficSettings(enabled=tenant.stores_traffic, retention_days=days)


def _describe(row: CompletionRow) -> StoredCompletion:
    own = row.model_dump(include={"id", "model", "served_by", "finish_reason", "score", "correction"})
    return StoredCompletion(
        **own, **row.content, created_at=int(row.created_at), metadata=row.labels, fields=row.fields or {}
    )


def _feedback_bytes(row: CompletionRow) -> int:
    return sum(len(to_json(each)) for each in (row.correction, row.fields) if each)
