"""Lists and exports a tenant's adapters."""

from collections.abc import Iterator

from tunery.catalog import service as catalog
from tunery.core.blobs import tar_of
from tunery.core.platform import Platform
from tunery.core.scope import Paging, get_owned, owned, read_page
from tunery.schemas.base import Page
from tunery.schemas.models import ADAPTER_FILES, Adapter
from tunery.serving.adapters.tables import AdapterRow


def list_adapters(platform: Platform, tenant_id: str, paging: Paging, model: str | None) -> Page[Adapter]:
    query = owned(AdapterRow, tenant_id)
    if model:
        query = query.where(AdapterRow.model == model)
    return read_page(platform.db, query, AdapterRow, tenant_id, paging, describe)


def get_adapter(platform: Platform, tenant_id: str, adapter_id: str) -> Adapter:
    with platform.db.read() as session:
        return describe(get_owned(session, AdapterRow, tenant_id, adapter_id))


def export_adapter(platform: Platform, tenant_id: str, adapter_id: str) -> Iterator[bytes]:
    """Stream the adapter's files as a tar of a PEFT folder."""
    with platform.db.read() as session:
        adapter = get_owned(session, AdapterRow, tenant_id, adapter_id)
    return tar_of(platform.blobs, adapter.blob_prefix, ADAPTER_FILES, adapter.created_at)


def describe(row: AdapterRow) -> Adapter:
    return Adapter(
        **row.model_dump(include={"id", "model", "job_id", "step", "rank", "thinking"}),
        created_at=int(row.created_at),
        base_model=catalog.name_of(row.base_model_id),
        bytes=row.size,
    )
