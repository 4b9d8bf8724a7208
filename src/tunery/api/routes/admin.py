"""The operator's routes."""

from tunery.api.routing import ChangesAccess, IdempotencyKey, ShortPaging, ThePlatform, new_router
from tunery.core import catalog, tenants
from tunery.schemas.base import Page
from tunery.schemas.models import CatalogEntry
from tunery.schemas.tenants import Action, NewTenant, Tenant, TenantChanges, TenantRequest

router = new_router("/v1/admin", "admin")


@router.post("/tenants")
def create_tenant(platform: ThePlatform, body: TenantRequest, idempotency_key: IdempotencyKey = None) -> NewTenant:
    return tenants.create_tenant(platform, body.name, idempotency_key)


@router.get("/tenants")
def list_tenants(platform: ThePlatform, paging: ShortPaging) -> Page[Tenant]:
    return tenants.list_tenants(platform, paging)


@router.patch("/tenants/{tenant}", dependencies=[ChangesAccess])
def change_tenant(platform: ThePlatform, tenant: str, body: TenantChanges) -> Tenant:
    """`tenant` is an id or a name, here and below."""
    return tenants.change_tenant(platform, tenant, body)


@router.post("/tenants/{tenant}/reissue_key", dependencies=[ChangesAccess])
def reissue_key(platform: ThePlatform, tenant: str) -> NewTenant:
    return tenants.reissue_key(platform, tenant)


@router.get("/tenants/{tenant}/actions")
def list_actions(platform: ThePlatform, tenant: str, paging: ShortPaging) -> Page[Action]:
    return tenants.list_actions(platform, tenant, paging)


@router.post("/models")
def add_base_model(platform: ThePlatform, body: CatalogEntry) -> CatalogEntry:
    return catalog.add(platform, body)
