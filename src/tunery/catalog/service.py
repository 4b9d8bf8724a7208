"""Stores and looks up the catalog's base models. Tenants can use no other models.

An entry never changes once it is pinned to its files, because adapters depend on its weights. Replacing a model adds a
new row under the same name, called a revision, and existing adapters stay on their earlier row. A model is either
public or private to one tenant. A retired model takes no new adapters.

An entry's own `revision` field is something else: the Hugging Face commit of its files, or their hash.
"""

import time
from pathlib import Path

from sqlalchemy import or_
from sqlmodel import Session, col, select

from tunery.catalog.shipped import SHIPPED, UNPINNED_BY_SOURCE, is_unpinned
from tunery.catalog.tables import BaseModelRow
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.settings import Settings
from tunery.schemas.base import Page
from tunery.schemas.catalog import ListedEntry
from tunery.schemas.models import CatalogEntry, ServingWeights

# An entry's `revision` starts with this prefix if the server keeps a copy of its files. The files' hash follows.
COPY_PREFIX = "sha256:"
_ALL_ROWS = select(BaseModelRow).order_by(col(BaseModelRow.name), col(BaseModelRow.created_at))


def seed(platform: Platform) -> None:
    """Add the shipped models that are missing. An existing entry keeps its values, and gains fields that it lacks."""
    with platform.db.write() as session:
        for entry in SHIPPED:
            row = session.get(BaseModelRow, entry.id)
            if not row:
                # The previous release's servers read every row during an upgrade, and refuse a field they do not know.
                stored = entry.model_dump(exclude={"quantisation"})
                session.add(BaseModelRow(id=entry.id, name=entry.id, entry=stored))
            elif row.entry["source"] == entry.source and not is_unpinned(entry):
                row.entry = entry.model_dump() | row.entry


def add(
    platform: Platform, entry: CatalogEntry, tenant_id: str | None = None, replace: bool = False, revive: bool = True
) -> ListedEntry:
    """Add an entry, private to `tenant_id` if that is given. With `replace`, it may supersede a different entry.

    Adding the same entry again is harmless, and brings it back if it was retired. Without `revive`, a retired model
    stays as it is.
    """
    with platform.db.write() as session:
        rows = revisions(session, entry.id)
        last = rows[-1] if rows else None
        if last and last.retired_at and not revive:
            return _describe(last)
        if last and is_unpinned(entry_of(last)):  # nothing can have used it, so it gives way
            last.entry = entry.model_dump()
            last.tenant_id = tenant_id
        if last and not last.retired_at and last.tenant_id != tenant_id:
            raise ApiError(409, f"{entry.id} has another owner. Retire it first, or choose another id.", "tenant")
        same_entry = last and (entry_of(last) == entry if replace else _is_same(last, entry))
        already_added = last and same_entry and last.tenant_id == tenant_id
        if not already_added:
            if last and not (last.retired_at or replace):
                advice = "Choose another id, or replace it; existing adapters stay on the earlier entry."
                raise ApiError(409, f"The catalog has a different entry for {entry.id}. {advice}", "id")
            row_id = f"{entry.id}@{len(rows) + 1}" if rows else entry.id
            rows.append(BaseModelRow(id=row_id, name=entry.id, tenant_id=tenant_id, entry=entry.model_dump()))
            session.add(rows[-1])
        for row in rows:
            if row.tenant_id == tenant_id:
                row.retired_at = None
        return _describe(rows[-1])


def retire(platform: Platform, name: str) -> ListedEntry:
    """Retire every revision of a model."""
    with platform.db.write() as session:
        if not (rows := revisions(session, name)):
            raise ApiError(404, f"The catalog has no model {name!r:.200}.", "model", "model_not_found")
        for row in rows:
            row.retired_at = row.retired_at or time.time()
        return _describe(rows[-1])


def list_entries(platform: Platform) -> Page[ListedEntry]:
    """List every revision of every model, for the operator."""
    with platform.db.read() as session:
        rows = session.exec(_ALL_ROWS).all()
    latest_by_name = {row.name: row for row in rows}
    return Page.of([_describe(row, replaced=row is not latest_by_name[row.name]) for row in rows])


def latest(session: Session, name: str) -> BaseModelRow | None:
    """Return the latest revision of the model with this name, ignoring which tenant owns it."""
    return next(reversed(revisions(session, name)), None)


def visible(session: Session, tenant_id: str, name: str | None = None) -> dict[str, BaseModelRow]:
    """Return the latest revision of each model that the tenant may see, by name. Retired models are included."""
    query = _ALL_ROWS.where(or_(col(BaseModelRow.tenant_id).is_(None), col(BaseModelRow.tenant_id) == tenant_id))
    if name is not None:
        query = query.where(BaseModelRow.name == name)
    return {row.name: row for row in session.exec(query)}


def get(session: Session, base_model_id: str) -> CatalogEntry:
    """Return the entry of one revision. `base_model_id` is the row's id, which is what other tables store."""
    return entry_of(session.get_one(BaseModelRow, base_model_id))


def entry_of(row: BaseModelRow) -> CatalogEntry:
    """Return the row's entry. Until a shipped model is pinned, that is the one which this release ships."""
    entry = CatalogEntry.model_validate(row.entry)
    return UNPINNED_BY_SOURCE[entry.source] if is_unpinned(entry) else entry


def name_of(base_model_id: str) -> str:
    """Return the model's name from a row's id, which may end in `@<revision number>`."""
    return base_model_id.partition("@")[0]


def copies_folder(settings: Settings) -> Path:
    """Return the folder where the server keeps its copies of models that came from a folder or from S3."""
    return settings.models_dir or settings.data_dir / "models"


def with_local_source(settings: Settings, entry: CatalogEntry) -> CatalogEntry:
    """Return the entry to hand to a workload. If the server keeps a copy of the files, `source` points at the copy."""

    def local_source(checkpoint: CatalogEntry | ServingWeights) -> dict[str, str]:
        if not (checkpoint.revision and checkpoint.revision.startswith(COPY_PREFIX)):
            return {}
        return {"source": str(copies_folder(settings) / checkpoint.revision.removeprefix(COPY_PREFIX))}

    weights = entry.serving_weights
    serving = {"serving_weights": weights.model_copy(update=local_source(weights))} if weights else {}
    return entry.model_copy(update=local_source(entry) | serving)


def require_hardware(platform: Platform, entry: CatalogEntry) -> None:
    """Refuse a model that this installation has no hardware for."""
    if refusal := platform.compute.refusal(entry.hardware):
        raise ApiError(400, f"{entry.id} cannot run: {refusal}. Choose another model.", "model", "model_unavailable")


def require_offered(session: Session, base_model_id: str) -> None:
    """Refuse a model that is retired."""
    if session.get_one(BaseModelRow, base_model_id).retired_at:
        message = f"{name_of(base_model_id)} is retired, so it takes no new adapters. Choose another base model."
        raise ApiError(400, message, "model", "model_retired")


def require_thinking(entry: CatalogEntry) -> None:
    if entry.thinking == "never":
        raise ApiError(400, f"thinking: the chat template of {entry.id} has no way to turn it on", "thinking")


def require_tools(entry: CatalogEntry, param: str) -> None:
    if not entry.takes_tools:
        problem = f"the chat template of {entry.id} drops tools, or writes calls in a form that is not supported"
        raise ApiError(400, f"{param}: {problem}. Choose a model that lists `tools`.", param, "tools_not_supported")


def require_room_for_a_prompt(entry: CatalogEntry, max_completion_tokens: int) -> None:
    context = entry.context_length
    if max_completion_tokens >= context:
        message = f"max_completion_tokens: must leave room for the prompt in the model's context of {context} tokens."
        raise ApiError(400, message, "max_completion_tokens")


def revisions(session: Session, name: str) -> list[BaseModelRow]:
    """Return every row with this name, oldest first."""
    return list(session.exec(_ALL_ROWS.where(BaseModelRow.name == name)))


def _is_same(row: BaseModelRow, entry: CatalogEntry) -> bool:
    """Return whether the row already holds this entry, comparing only the fields that the row has.

    An old row may lack newer fields. It may also point at the operator's own folder instead of a copy, and then it has
    no hash of the files, so `revision` is not compared.
    """
    in_place = Path(row.entry["source"]).is_absolute() and not (row.entry["revision"] or "").startswith(COPY_PREFIX)
    fields = {*row.entry, "serving_weights"} - ({"revision"} if in_place else set())
    return entry_of(row).model_dump(include=fields) == entry.model_dump(include=fields)


def _describe(row: BaseModelRow, replaced: bool = False) -> ListedEntry:
    status = "replaced" if replaced else "active"
    return ListedEntry(**row.entry, tenant_id=row.tenant_id, status="retired" if row.retired_at else status)
