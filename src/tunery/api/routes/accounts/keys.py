"""Routes for a tenant's API keys."""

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
from tunery.schemas.base import Page
from tunery.schemas.billing import CapChange
from tunery.schemas.keys import Key, KeyRequest, NewKey

router = new_router("/v1/keys", "keys")


@router.post("", dependencies=[ChangesAccess])
def create_key(
    platform: ThePlatform, caller: TheCaller, body: KeyRequest, idempotency_key: IdempotencyKey = None
) -> NewKey:
    """Create an API key. The key itself is shown only in this reply."""
    return keys.create_key(platform, caller.tenant_id, body, idempotency_key)


@router.get("")
def list_keys(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Key]:
    return keys.list_keys(platform, caller.tenant_id, paging)


@router.patch("/{key_id}", dependencies=[ChangesAccess, ChangesModelRoutes])
def set_key_cap(platform: ThePlatform, caller: TheCaller, key_id: str, body: CapChange) -> Key:
    """Set or remove the key's monthly spending cap."""
    return keys.set_cap(platform, caller.tenant_id, key_id, body.monthly_cap_micros)


@router.delete("/{key_id}", dependencies=[ChangesAccess])
def revoke_key(platform: ThePlatform, caller: TheCaller, key_id: str) -> Key:
    return keys.revoke_key(platform, caller.tenant_id, key_id)
