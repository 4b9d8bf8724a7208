"""The operator's routes."""

from tunery.api.routing import IdempotencyKey, ShortPaging, ThePlatform, new_router
from tunery.core import catalog, tenants
from tunery.schemas.base import Page
from tunery.schemas.models import CatalogEntry
from tunery.schemas.tenants import NewTenant, Tenant, TenantRequest

router = new_router("/v1/admin", "admin")


@router.post("/tenants")
def create_tenant(platform: ThePlatform, body: TenantRequest, idempotency_key: IdempotencyKey = None) -> NewTenant:
    return tenants.create_tenant(platform, body.name, idempotency_key)


@router.get("/tenants")
def list_tenants(platform: ThePlatform, paging: ShortPaging) -> Page[Tenant]:
    return tenants.list_tenants(platform, paging)


@router.post("/models")
def add_base_model(platform: ThePlatform, body: CatalogEntry) -> CatalogEntry:
    return catalog.add(platform, body)
