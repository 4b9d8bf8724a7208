"""The operations of `client.storage`: what an account stores, against its quota."""

from tunery.schemas.base import Deleted, Page
from tunery.schemas.storage import ListedKind, Storage, StoredItem
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, path_of


def get_storage() -> Plan[Storage]:
    """Return what you store, by kind, and your quota."""
    return fetch(Storage, Request("GET", "/storage"))


def list_largest(kind: ListedKind, limit: int = 20) -> Plan[list[StoredItem]]:
    """List your largest objects of one kind, up to 1,000 of them."""
    page = yield from fetch(Page[StoredItem], Request("GET", "/storage/largest", {"kind": kind, "limit": limit}))
    return page.data


def delete_bundle(bundle_id: str) -> Plan[Deleted]:
    """Delete the uploaded folder of a grader or an environment. It is uploaded again if you use the folder again."""
    return delete_at("graders", "bundles", bundle_id)


def get_tenant_storage(tenant: str) -> Plan[Storage]:
    """Return what a tenant stores, given its id or its name."""
    return fetch(Storage, Request("GET", path_of("admin", "tenants", tenant, "storage")))
