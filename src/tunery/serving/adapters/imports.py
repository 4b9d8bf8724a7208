"""Imports an adapter that was trained elsewhere."""

from collections.abc import Mapping
from functools import cache
from typing import IO

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.catalog import service as catalog
from tunery.catalog.availability import require_runnable
from tunery.catalog.ranks import require_rank
from tunery.core import idempotency
from tunery.core.blobs import content_hash
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.schemas.models import ADAPTER_FILES, Adapter, CatalogEntry
from tunery.serving.adapters.service import describe
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.adapters.validation import check_adapter
from tunery.serving.models import resolve, tuned_name
from tunery.weights import linear_modules, model_folder


def import_adapter(
    platform: Platform,
    caller: Caller,
    base_model: str,
    files: Mapping[str, IO[bytes]],
    idempotency_key: str | None,
    thinking: bool = False,
) -> Adapter:
    """Check and store an uploaded adapter. `files` holds the two files of a PEFT folder, by name.

    The files are stored before the row, and are removed again if no new row is committed.
    """
    tenant_id = caller.tenant_id
    caps.require_paid(caller.allowance)
    with platform.db.read() as session:
        target = resolve(session, tenant_id, base_model)
    base = target.base
    if base.id != base_model:
        raise ApiError(400, f"base_model: name the base model itself, {base.id}", "base_model")
    caller.require_base_model(base.id)
    require_runnable(platform, base)
    if thinking:
        catalog.require_thinking(base)
    config = check_adapter(files, _linear_layers(catalog.with_local_source(platform.settings, base).model_dump_json()))
    require_rank(platform.settings, config.r, "adapter_config")
    file_hashes = " ".join(content_hash(files[name]) for name in ADAPTER_FILES)
    request_hash = digest(f"{base.id} thinking {file_hashes}" if thinking else f"{base.id} {file_hashes}")
    adapter_id = new_id("adapter-")
    prefix = f"tenants/{tenant_id}/adapters/{adapter_id}/"
    committed = False
    try:
        for name in ADAPTER_FILES:
            files[name].seek(0)
            platform.blobs.put(prefix + name, files[name])
        row = AdapterRow(
            id=adapter_id,
            tenant_id=tenant_id,
            model=tuned_name(base.id, tenant_id, "imported", adapter_id),
            base_model_id=target.base_model_id,
            job_id=None,
            step=None,
            rank=config.r,
            alpha=int(config.lora_alpha),
            size=sum(platform.blobs.size(prefix + name) for name in ADAPTER_FILES),
            blob_prefix=prefix,
            thinking=thinking,
        )
        with platform.db.write() as session:
            if earlier := idempotency.replay(session, AdapterRow, tenant_id, idempotency_key, request_hash, row.id):
                return describe(earlier)
            session.add(row)
        committed = True
        return describe(row)
    finally:
        if not committed:
            delete_files(platform, prefix)


def delete_files(platform: Platform, prefix: str) -> None:
    for name in ADAPTER_FILES:
        platform.blobs.delete(prefix + name)


@cache
def _linear_layers(entry_json: str) -> dict[str, tuple[int, int]]:
    """Return the shape of each of a base model's linear layers. The first call may download the model.

    The result can be cached because a catalog entry never changes. The entry is passed as JSON to be hashable.
    """
    return linear_modules(model_folder(CatalogEntry.model_validate_json(entry_json)))
