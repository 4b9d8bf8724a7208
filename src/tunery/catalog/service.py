"""The operator's catalog of base models. Tenants can use nothing else.

An entry never changes, because adapters depend on its weights. A name can be given to a later entry.
"""

import time
from pathlib import Path

from sqlalchemy import or_
from sqlmodel import Session, col, select

from tunery.catalog import downloads
from tunery.catalog.shipped import SHIPPED
from tunery.catalog.tables import BaseModelRow
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.schemas.base import Page
from tunery.schemas.catalog import ListedEntry
from tunery.schemas.models import CatalogEntry

# A revision that starts so is the hash of files which the server keeps a copy of.
COPY = "sha256:"


def seed(platform: Platform) -> None:
    """Add the shipped models that are missing. One that is there keeps its values, and gains fields that it lacks."""
    with platform.db.write() as session:
        for entry in SHIPPED:
            if not (row := session.get(BaseModelRow, entry.id)):
                session.add(BaseModelRow(id=entry.id, name=entry.id, entry=entry.model_dump()))
            elif row.entry["source"] == entry.source:
                row.entry = entry.model_dump() | row.entry


def add(platform: Platform, entry: CatalogEntry, tenant_id: str | None = None, replace: bool = False) -> ListedEntry:
    """Adding the same one again is harmless, and brings it back if it was retired."""
    with platform.db.write() as session:
        rows = revisions(session, entry.id)
        last = rows[-1] if rows else None
        if last and not last.retired_at and last.tenant_id != tenant_id:
            raise ApiError(409, f"{entry.id} has another owner. Retire it first, or choose another id.", "tenant")
        if not (
            last and last.tenant_id == tenant_id and (entry_of(last) == entry if replace else _is_same(last, entry))
        ):
            if last and not (last.retired_at or replace):
                advice = "Choose another id, or replace it; existing adapters stay on the earlier entry."
                raise ApiError(409, f"The catalog has a different entry for {entry.id}. {advice}", "id")
            key = f"{entry.id}@{len(rows) + 1}" if rows else entry.id
            rows.append(BaseModelRow(id=key, name=entry.id, tenant_id=tenant_id, entry=entry.model_dump()))
            session.add(rows[-1])
        for row in rows:
            row.retired_at = None if row.tenant_id == tenant_id else row.retired_at
        return _describe(rows[-1])


def retire(platform: Platform, name: str) -> ListedEntry:
    with platform.db.write() as session:
        if not (rows := revisions(session, name)):
            raise ApiError(404, f"The catalog has no model {name!r:.200}.", "model", "model_not_found")
        for row in rows:
            row.retired_at = row.retired_at or time.time()
        return _describe(rows[-1])


def list_entries(platform: Platform) -> Page[ListedEntry]:
    with platform.db.read() as session:
        rows = session.exec(select(BaseModelRow).order_by(col(BaseModelRow.name), col(BaseModelRow.created_at))).all()
    latest = {row.name: row for row in rows}
    return Page.of([_describe(row, replaced=row is not latest[row.name]) for row in rows])


def latest(session: Session, name: str) -> BaseModelRow | None:
    """Whoever owns it."""
    return next(reversed(revisions(session, name)), None)


def visible(session: Session, tenant_id: str, name: str | None = None) -> dict[str, BaseModelRow]:
    """By name, the latest revision of each model that the tenant may see, retired ones too."""
    query = select(BaseModelRow).where(
        or_(col(BaseModelRow.tenant_id).is_(None), col(BaseModelRow.tenant_id) == tenant_id)
    )
    query = query if name is None else query.where(BaseModelRow.name == name)
    rows = session.exec(query.order_by(col(BaseModelRow.name), col(BaseModelRow.created_at)))
    return {row.name: row for row in rows}


def get(session: Session, base_model_id: str) -> CatalogEntry:
    """`base_model_id` is a row's id, as other tables hold it."""
    return entry_of(session.get_one(BaseModelRow, base_model_id))


def entry_of(row: BaseModelRow) -> CatalogEntry:
    return CatalogEntry.model_validate(row.entry)


def name_of(base_model_id: str) -> str:
    return base_model_id.partition("@")[0]


def copies_folder(settings: Settings) -> Path:
    return settings.models_dir or settings.data_dir / "models"


def located(settings: Settings, entry: CatalogEntry) -> CatalogEntry:
    """The entry as a workload gets it, which names our copy of the files if there is one."""
    if not (entry.revision or "").startswith(COPY):
        return entry
    return entry.model_copy(update={"source": str(copies_folder(settings) / str(entry.revision).removeprefix(COPY))})


def require_runnable(platform: Platform, entry: CatalogEntry) -> None:
    if refusal := platform.compute.refusal(entry.hardware):
        raise ApiError(400, f"{entry.id} cannot run: {refusal}. Choose another model.", "model", "model_unavailable")
    if not platform.compute.workloads_download:
        downloads.require_cached(located(platform.settings, entry))


def require_offered(session: Session, base_model_id: str) -> None:
    if session.get_one(BaseModelRow, base_model_id).retired_at:
        message = f"{name_of(base_model_id)} is retired, so it takes no new adapters. Choose another base model."
        raise ApiError(400, message, "model", "model_retired")


def require_thinking(entry: CatalogEntry) -> None:
    if entry.thinking == "never":
        raise ApiError(400, f"thinking: the chat template of {entry.id} has no way to turn it on", "thinking")


def require_tools(entry: CatalogEntry, param: str) -> None:
    if not entry.tool_parser:
        problem = f"the chat template of {entry.id} drops tools, or writes calls in a form that is not supported"
        raise ApiError(400, f"{param}: {problem}. Choose a model that lists `tools`.", param, "tools_not_supported")


def require_room_for_a_prompt(entry: CatalogEntry, max_completion_tokens: int) -> None:
    if max_completion_tokens >= (context := entry.context_length):
        message = f"max_completion_tokens: must leave room for the prompt in the model's context of {context} tokens."
        raise ApiError(400, message, "max_completion_tokens")


def revisions(session: Session, name: str) -> list[BaseModelRow]:
    return list(
        session.exec(select(BaseModelRow).where(BaseModelRow.name == name).order_by(col(BaseModelRow.created_at)))
    )


def _is_same(row: BaseModelRow, entry: CatalogEntry) -> bool:
    """An entry that reads its folder in place has no hash, and an old one lacks some fields."""
    in_place = Path(row.entry["source"]).is_absolute() and not (row.entry["revision"] or "").startswith(COPY)
    fields = set(row.entry) - ({"revision"} if in_place else set())
    return entry_of(row).model_dump(include=fields) == entry.model_dump(include=fields)


def _describe(row: BaseModelRow, replaced: bool = False) -> ListedEntry:
    status = "retired" if row.retired_at else "replaced" if replaced else "active"
    return ListedEntry(**row.entry, tenant_id=row.tenant_id, status=status)
