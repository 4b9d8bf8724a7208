"""Aliases. Every change is a new version, so the rows are also the history."""

import time

from sqlalchemy import func, or_, update
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, owned, page
from tunery.schemas.aliases import Alias, AliasRequest, Canary
from tunery.schemas.base import Deleted, Page
from tunery.schemas.trainers import split_model
from tunery.serving.aliases.tables import AliasRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.models import current_aliases, find_alias, resolve

MAX_ALIASES = 1000


def set_alias(platform: Platform, caller: Caller, name: str, request: AliasRequest) -> Alias:
    """Setting it to what it already is changes nothing, so a repeated request keeps the way back."""
    with platform.db.write() as session:
        return _describe(point(session, caller, name, request))


def point(session: Session, caller: Caller, name: str, request: AliasRequest) -> AliasRow:
    canary, current = request.canary, find_alias(session, caller.tenant_id, name)
    wanted = (request.model, canary.model if canary else None, canary.weight if canary else 0.0)
    if current and current.targets == wanted:
        return current
    if not current:
        _require_free(session, caller.tenant_id, name)
    return _add_version(session, caller, name, wanted, current)


def roll_back(platform: Platform, caller: Caller, name: str) -> Alias:
    """Undo the latest change that has not been undone."""
    tenant_id = caller.tenant_id
    with platform.db.write() as session:
        if not (earlier := _version(session, tenant_id, name, require_alias(session, tenant_id, name).rollback_to)):
            raise ApiError(409, f"{name} has no earlier version to go back to.", code="no_earlier_version")
        before_that = _version(session, tenant_id, name, earlier.rollback_to)
        model, canary = (_still_served_as(session, tenant_id, each or "") for each in earlier.targets[:2])
        try:
            return _describe(
                _add_version(session, caller, name, (model, canary or None, earlier.canary_weight), before_that)
            )
        except ApiError as error:
            if error.status != 404:
                raise
            message = (
                f"Version {earlier.version} of {name} names a model that is deleted or retired. Set the alias instead."
            )
            raise ApiError(409, message, code="no_earlier_version") from None


def get_alias(platform: Platform, tenant_id: str, name: str) -> Alias:
    with platform.db.read() as session:
        return _describe(require_alias(session, tenant_id, name))


def list_aliases(platform: Platform, tenant_id: str, paging: Paging) -> Page[Alias]:
    with platform.db.read() as session:
        rows, more = page(session, current_aliases(tenant_id), AliasRow, tenant_id, paging)
    return Page.of([_describe(row) for row in rows], more)


def alias_history(platform: Platform, tenant_id: str, name: str, paging: Paging) -> Page[Alias]:
    with platform.db.read() as session:
        versions = owned(AliasRow, tenant_id).where(AliasRow.name == require_alias(session, tenant_id, name).name)
        rows, more = page(session, versions, AliasRow, tenant_id, paging, by=AliasRow.version)
    return Page.of([_describe(row) for row in rows], more)


def delete_alias(platform: Platform, tenant_id: str, name: str) -> Deleted:
    """Its history goes with it. Its models stay."""
    with platform.db.write() as session:
        require_alias(session, tenant_id, name)
        versions = update(AliasRow).where(col(AliasRow.tenant_id) == tenant_id, col(AliasRow.name) == name)
        session.exec(versions.where(col(AliasRow.deleted_at).is_(None)).values(deleted_at=time.time()))
    return Deleted(id=name, object="alias")


def aliases_using(session: Session, tenant_id: str, *models: str, or_after_rollback: bool = True) -> list[str]:
    """The aliases that send requests to any of the models."""
    names_it = or_(col(AliasRow.model).in_(models), col(AliasRow.canary_model).in_(models))
    versions = {(row.name, row.version) for row in session.exec(owned(AliasRow, tenant_id).where(names_it))}
    aliases = session.exec(current_aliases(tenant_id).where(col(AliasRow.name).in_({name for name, _ in versions})))
    return [
        alias.name
        for alias in aliases
        if (alias.name, alias.version) in versions
        or (or_after_rollback and (alias.name, alias.rollback_to) in versions)
    ]


def _still_served_as(session: Session, tenant_id: str, model: str) -> str:
    """A deployment costs money, so a way back does not keep it from being deleted. Its source model stands in."""
    named = select(DeploymentRow).where(DeploymentRow.tenant_id == tenant_id, DeploymentRow.model == model)
    deployment = session.exec(named).first()
    return deployment.source_model if deployment and (deployment.deleted_at or deployment.error) else model


def require_alias(session: Session, tenant_id: str, name: str) -> AliasRow:
    if not (alias := find_alias(session, tenant_id, name)):
        raise ApiError(404, f"No alias has the name {name!r:.100}. List your aliases to find it.", code="not_found")
    return alias


def _version(session: Session, tenant_id: str, name: str, version: int | None) -> AliasRow | None:
    return session.exec(owned(AliasRow, tenant_id).where(AliasRow.name == name, AliasRow.version == version)).first()


def _require_free(session: Session, tenant_id: str, name: str) -> None:
    if catalog.visible(session, tenant_id, name):
        raise ApiError(409, f"{name} is a base model's name. Choose another.", "name")
    if count(session, current_aliases(tenant_id)) >= MAX_ALIASES:
        raise ApiError(429, f"You have {MAX_ALIASES:,} aliases, which is the limit. Delete one.")


def _add_version(
    session: Session, caller: Caller, name: str, targets: tuple[str, str | None, float], rollback_to: AliasRow | None
) -> AliasRow:
    tenant_id, (model, canary_model, canary_weight) = caller.tenant_id, targets
    for target in filter(None, (model, canary_model)):
        if find_alias(session, tenant_id, target):
            raise ApiError(400, f"{target} is an alias. Name the model that it points at.", "model")
        if split_model(target):
            raise ApiError(400, f"{target} is a trainer's, and moves or goes with it. Name its checkpoint.", "model")
        caller.require_base(resolve(session, tenant_id, target).base.id)
    if current := find_alias(session, tenant_id, name):
        current.replaced_at = time.time()
    # Counted over deleted versions too, so that the number is unique and two racing changes cannot both win.
    latest = select(func.max(AliasRow.version)).where(AliasRow.tenant_id == tenant_id, AliasRow.name == name)
    row = AliasRow(
        id=new_id("alias-"),
        tenant_id=tenant_id,
        name=name,
        version=(session.exec(latest).one() or 0) + 1,
        model=model,
        canary_model=canary_model,
        canary_weight=canary_weight,
        rollback_to=rollback_to.version if rollback_to else None,
    )
    session.add(row)
    return row


def _describe(row: AliasRow) -> Alias:
    return Alias(
        id=row.id,
        created_at=int(row.created_at),
        name=row.name,
        version=row.version,
        model=row.model,
        canary=Canary(model=row.canary_model, weight=row.canary_weight) if row.canary_model else None,
        rollback_to=row.rollback_to,
    )
