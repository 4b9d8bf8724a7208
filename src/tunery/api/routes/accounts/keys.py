"""Routes for a tenant's API keys."""

from typing import Annotated

from fastapi import Query

from tunery.accounts import keys
from tunery.api.routing import (
    ChangesAccess,
    ChangesModelRoutes,
    IdempotencyKey,
    ShortPaging,
    TheCaller,
    ThePlatform,
    new_router,
)
from tunery.billing import standing
from tunery.schemas.base import Page
from tunery.schemas.billing import CapChange
from tunery.schemas.keys import Key, KeyRequest, KeyScope, NewKey

router = new_router("/v1/keys", "keys")


@router.post("", dependencies=[ChangesAccess])
def create_key(
    platform: ThePlatform,
    caller: TheCaller,
    body: KeyRequest,
    idempotency_key: IdempotencyKey = None,
    unique_name: Annotated[bool, Query(description="Refuse with 409 if a live key has this name.")] = False,
) -> NewKey:
    """Create an API key. The key itself is shown only in this reply."""
    key = keys.create_key(platform, caller.tenant_id, body, idempotency_key, unique_name)
    return standing.of_key(platform, caller.tenant_id, key)


@router.get("")
def list_keys(
    platform: ThePlatform,
    caller: TheCaller,
    paging: ShortPaging,
    scope: KeyScope | None = None,
    live: Annotated[bool, Query(description="Leave out the keys that are revoked or have expired.")] = False,
) -> Page[Key]:
    return standing.of_keys(platform, caller.tenant_id, keys.list_keys(platform, caller.tenant_id, paging, scope, live))


@router.patch("/{key_id}", dependencies=[ChangesAccess, ChangesModelRoutes])
def set_key_cap(platform: ThePlatform, caller: TheCaller, key_id: str, body: CapChange) -> Key:
    """Set or remove the key's monthly spending cap."""
    key = keys.set_cap(platform, caller.tenant_id, key_id, body.monthly_cap_micros)
    return standing.of_key(platform, caller.tenant_id, key)


@router.delete("/{key_id}", dependencies=[ChangesAccess])
def revoke_key(
    platform: ThePlatform,
    caller: TheCaller,
    key_id: str,
    unless_last: Annotated[bool, Query(description="Refuse with 409 if this is the last live full key.")] = False,
) -> Key:
    return standing.of_key(platform, caller.tenant_id, keys.revoke_key(platform, caller.tenant_id, key_id, unless_last))
