"""Sets, rolls back, lists and deletes aliases. Every change adds a version, so the rows are also the history."""

import time
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import exists, func, or_, tuple_, update
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller, actor_of
from tunery.catalog import service as catalog
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, owned, page
from tunery.schemas.aliases import Alias, AliasRequest, AliasTarget, Canary
from tunery.schemas.base import Deleted, Page
from tunery.schemas.trainers import split_model
from tunery.serving.aliases.tables import AliasRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.models import current_aliases, find_alias, resolve

MAX_ALIASES = 1000
Targets = tuple[str, str | None, float]  # an alias's model, its canary's model and its canary's weight


def set_alias(platform: Platform, caller: Caller, name: str, request: AliasRequest) -> Alias:
    with platform.db.write() as session:
        return point(session, caller, name, request)


def point(session: Session, caller: Caller, name: str, request: AliasRequest) -> Alias:
    """Point an alias at the requested models, within the transaction of `session`, creating the alias if need be.

    If it already points there, no version is added, so a repeated request does not lose the version to roll back to.
    """
    _require_version(session, caller.tenant_id, name, request.expected_version)
    current = find_alias(session, caller.tenant_id, name)
    targets = _requested_targets(request, current)
    if current and current.targets == targets:
        return _describe(current)
    if not current:
        _require_can_create(session, caller.tenant_id, name)
    alias = _describe(_add_version(session, caller, name, targets, current, new_id("alias-")))
    if current and current.canary_model not in targets:
        alias.removed_canary = _describe(current).canary
    return alias


def roll_back(
    platform: Platform, caller: Caller, name: str, expected_version: int | None, idempotency_key: str | None
) -> Alias:
    """Undo the latest change that has not been undone, by adding a version with the earlier models.

    A repeat with the same idempotency key returns the version that the first request added.
    """
    tenant_id = caller.tenant_id
    caller = replace(caller, via="rollback")
    row_id = new_id("alias-")
    request_hash = digest(f"{name} {expected_version}")
    with platform.db.write() as session:
        if added := idempotency.replay(session, AliasRow, tenant_id, idempotency_key, request_hash, row_id):
            return _describe(added)
        _require_version(session, tenant_id, name, expected_version)
        current = require_alias(session, tenant_id, name)
        earlier = _version(session, tenant_id, name, current.rollback_to)
        if not earlier:
            raise ApiError(409, f"{name} has no earlier version to go back to.", code="no_earlier_version")
        before_that = _version(session, tenant_id, name, earlier.rollback_to)
        target = _restored_targets(session, tenant_id, [earlier])[name]
        targets = (target.model, target.canary.model if target.canary else None, earlier.canary_weight)
        try:
            return _describe(_add_version(session, caller, name, targets, before_that, row_id))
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
        numbers = [(row.name, row.rollback_to) for row in rows if row.rollback_to]
        earlier = owned(AliasRow, tenant_id).where(tuple_(col(AliasRow.name), col(AliasRow.version)).in_(numbers))
        targets = _restored_targets(session, tenant_id, session.exec(earlier).all())
    return Page.of([_describe(row).model_copy(update={"rollback_target": targets.get(row.name)}) for row in rows], more)


def alias_history(platform: Platform, tenant_id: str, name: str, paging: Paging) -> Page[Alias]:
    with platform.db.read() as session:
        versions = owned(AliasRow, tenant_id).where(AliasRow.name == require_alias(session, tenant_id, name).name)
        rows, more = page(session, versions, AliasRow, tenant_id, paging, by=AliasRow.version)
    return Page.of([_describe(row) for row in rows], more)


def delete_alias(platform: Platform, tenant_id: str, name: str, expected_version: int | None) -> Deleted:
    """Delete an alias and its history. The models that it pointed at are kept."""
    with platform.db.write() as session:
        _require_version(session, tenant_id, name, expected_version)
        require_alias(session, tenant_id, name)
        versions = update(AliasRow).where(col(AliasRow.tenant_id) == tenant_id, col(AliasRow.name) == name)
        session.exec(versions.where(col(AliasRow.deleted_at).is_(None)).values(deleted_at=time.time()))
    return Deleted(id=name, object="alias")


def aliases_using(session: Session, tenant_id: str, *models: str, or_after_rollback: bool = True) -> list[str]:
    """Return the names of the aliases that send requests to any of the models.

    With `or_after_rollback`, an alias also counts if one rollback would make it do so.
    """
    version = aliased(AliasRow)
    numbers = [AliasRow.version, AliasRow.rollback_to] if or_after_rollback else [AliasRow.version]
    uses_model = exists().where(
        col(version.tenant_id) == tenant_id,
        col(version.name) == AliasRow.name,
        col(version.version).in_(numbers),
        col(version.deleted_at).is_(None),
        or_(col(version.model).in_(models), col(version.canary_model).in_(models)),
    )
    query = current_aliases(tenant_id).where(uses_model).order_by(col(AliasRow.name))
    return list(session.scalars(query.with_only_columns(col(AliasRow.name))))


def _restored_targets(session: Session, tenant_id: str, versions: Sequence[AliasRow]) -> dict[str, AliasTarget]:
    """Return, by alias's name, where a rollback to each of these versions would send the requests.

    A deployment costs money, so being a rollback's target does not keep it from being deleted. One that is deleted or
    has failed is replaced by its source model.
    """
    models = {model for row in versions for model in (row.model, row.canary_model) if model}
    query = select(DeploymentRow).where(DeploymentRow.tenant_id == tenant_id, col(DeploymentRow.model).in_(models))
    sources = {row.model: row.source_model for row in session.exec(query) if row.deleted_at or row.error}
    targets = {}
    for row in versions:
        canary = None
        if row.canary_model:
            canary = Canary(model=sources.get(row.canary_model, row.canary_model), weight=row.canary_weight)
        targets[row.name] = AliasTarget(model=sources.get(row.model, row.model), canary=canary)
    return targets


def require_alias(session: Session, tenant_id: str, name: str) -> AliasRow:
    alias = find_alias(session, tenant_id, name)
    if not alias:
        raise ApiError(404, f"No alias has the name {name!r:.100}. List your aliases to find it.", code="not_found")
    return alias


def _require_version(session: Session, tenant_id: str, name: str, expected: int | None) -> None:
    """Raise 409 unless the alias is at the expected version, where 0 means that it does not exist.

    Writing transactions run one at a time, so the version still holds when the caller's transaction commits.
    """
    if expected is None:
        return
    current = find_alias(session, tenant_id, name)
    if expected == (current.version if current else 0):
        return
    if not current:
        state = f"The alias {name:.100} does not exist, so it is not at version {expected}."
    elif expected:
        state = f"The alias {name} is now at version {current.version}, not {expected}, and points at {current.model}."
    else:
        state = f"The alias {name} already exists. It is at version {current.version}, and points at {current.model}."
    raise ApiError(409, f"{state} This request changed nothing.", "expected_version", "version_mismatch")


def _requested_targets(request: AliasRequest, current: AliasRow | None) -> Targets:
    if request.canary:
        return request.model, request.canary.model, request.canary.weight
    if request.keep_canary and current and current.canary_model != request.model:
        return request.model, current.canary_model, current.canary_weight
    return request.model, None, 0.0


def _version(session: Session, tenant_id: str, name: str, version: int | None) -> AliasRow | None:
    return session.exec(owned(AliasRow, tenant_id).where(AliasRow.name == name, AliasRow.version == version)).first()


def _require_can_create(session: Session, tenant_id: str, name: str) -> None:
    if catalog.visible(session, tenant_id, name):
        raise ApiError(409, f"{name} is a base model's name. Choose another.", "name")
    if count(session, current_aliases(tenant_id)) >= MAX_ALIASES:
        raise ApiError(429, f"You have {MAX_ALIASES:,} aliases, which is the limit. Delete one.")


def _require_target(session: Session, caller: Caller, target: str, param: str) -> None:
    """Raise an error about the parameter `param` unless an alias may point at `target`."""
    if find_alias(session, caller.tenant_id, target):
        raise ApiError(400, f"{target} is an alias. Name the model that it points at.", param)
    if split_model(target):
        message = f"{target} names a trainer, which can change or go away. Name one of its checkpoints."
        raise ApiError(400, message, param)
    try:
        caller.require_base_model(resolve(session, caller.tenant_id, target).base.id)
    except ApiError as error:
        error.param = param
        raise


def _add_version(
    session: Session, caller: Caller, name: str, targets: Targets, rollback_to: AliasRow | None, row_id: str
) -> AliasRow:
    """Add an alias's next version."""
    tenant_id = caller.tenant_id
    model, canary_model, canary_weight = targets
    _require_target(session, caller, model, "model")
    if canary_model:
        _require_target(session, caller, canary_model, "canary.model")
    if current := find_alias(session, tenant_id, name):
        current.replaced_at = time.time()
    # Counted over deleted versions too, so that an alias that is made again never matches an old expected version.
    latest = select(func.max(AliasRow.version)).where(AliasRow.tenant_id == tenant_id, AliasRow.name == name)
    row = AliasRow(
        id=row_id,
        tenant_id=tenant_id,
        name=name,
        version=(session.exec(latest).one() or 0) + 1,
        model=model,
        canary_model=canary_model,
        canary_weight=canary_weight,
        rollback_to=rollback_to.version if rollback_to else None,
        changed_by=actor_of(session, caller),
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
        changed_by=row.changed_by,
    )
