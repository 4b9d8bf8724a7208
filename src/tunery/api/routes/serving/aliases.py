"""Routes for aliases. An alias is a tenant's stable name for a model, and can be pointed at another model."""

from tunery.api.routing import ChangesModelRoutes, IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router
from tunery.schemas.aliases import Alias, AliasName, AliasRequest, ExpectedVersion, RollbackRequest
from tunery.schemas.base import Deleted, Page
from tunery.serving.aliases import service as aliases

router = new_router("/v1/aliases", "aliases")


@router.get("")
def list_aliases(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Alias]:
    return aliases.list_aliases(platform, caller.tenant_id, paging)


@router.put("/{name}", dependencies=[ChangesModelRoutes])
def set_alias(platform: ThePlatform, caller: TheCaller, name: AliasName, body: AliasRequest) -> Alias:
    """Create an alias, or point it at another model. The change applies from the next request.

    The alias is left with no canary, unless the request has `canary` or `keep_canary`.
    """
    return aliases.set_alias(platform, caller, name, body)


@router.get("/{name}")
def get_alias(platform: ThePlatform, caller: TheCaller, name: str) -> Alias:
    return aliases.get_alias(platform, caller.tenant_id, name)


@router.get("/{name}/history")
def get_alias_history(platform: ThePlatform, caller: TheCaller, name: str, paging: ShortPaging) -> Page[Alias]:
    return aliases.alias_history(platform, caller.tenant_id, name, paging)


@router.post("/{name}/rollback", dependencies=[ChangesModelRoutes])
def roll_back_alias(
    platform: ThePlatform,
    caller: TheCaller,
    name: str,
    body: RollbackRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Alias:
    """Undo the alias's latest change.

    Calling this again goes further back, unless the call repeats an `expected_version` or an `Idempotency-Key`.
    """
    return aliases.roll_back(platform, caller, name, body.expected_version if body else None, idempotency_key)


@router.delete("/{name}", dependencies=[ChangesModelRoutes])
def delete_alias(
    platform: ThePlatform, caller: TheCaller, name: str, expected_version: ExpectedVersion = None
) -> Deleted:
    """Delete the alias and its history. The models that it pointed at stay."""
    return aliases.delete_alias(platform, caller.tenant_id, name, expected_version)
