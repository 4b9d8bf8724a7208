"""The operator's changes to the catalog of base models, and what follows from them for the shared pools."""

from tunery.accounts.tenants import find_tenant
from tunery.catalog import adding
from tunery.catalog import service as catalog
from tunery.core.platform import Platform
from tunery.schemas.catalog import BaseModelRequest, ListedEntry
from tunery.serving.pools import service as pools


def add_base_model(platform: Platform, request: BaseModelRequest) -> ListedEntry:
    with platform.db.read() as session:
        tenant_id = find_tenant(session, request.tenant).id if request.tenant else None
    added = adding.add_base_model(platform, request, tenant_id)
    pools.follow_catalog(platform, added.id)
    return added


def retire_base_model(platform: Platform, name: str) -> ListedEntry:
    retired = catalog.retire(platform, name)
    pools.follow_catalog(platform, name)
    return retired
