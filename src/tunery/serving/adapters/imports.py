"""Imports an adapter that was trained elsewhere."""

import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import IO

from tunery.accounts.callers import Caller
from tunery.adapter_files.configs import EXPERTS_ADVICE
from tunery.adapter_files.validation import EXPERT_OR_ROUTER, read_adapter
from tunery.billing import caps
from tunery.catalog import service as catalog
from tunery.catalog.availability import require_runnable
from tunery.catalog.ranks import require_rank
from tunery.core import idempotency
from tunery.core.blobs import content_hash
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    ADAPTER_WEIGHTS,
    Adapter,
    CatalogEntry,
    max_adapter_bytes,
)
from tunery.schemas.storage import in_bytes
from tunery.serving.adapters.conversion import Conversion
from tunery.serving.adapters.service import describe
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.models import resolve, tuned_name
from tunery.weights import linear_modules, model_folder


def import_adapter(
    platform: Platform,
    caller: Caller,
    base_model: str,
    files: Mapping[str, IO[bytes]],
    idempotency_key: str | None,
    thinking: bool = False,
    hold_room: Callable[[int], None] = lambda _: None,
) -> Adapter:
    """Check and store an uploaded adapter. `files` holds the two files of a PEFT folder, by name.

    An adapter that is not a plain LoRA is stored as one. `hold_room` is told its size first, and raises if the tenant's
    quota has no room. The files are stored before the row, and are removed again if no new row is committed.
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
    layers = _linear_layers(catalog.with_local_source(platform.settings, base).model_dump_json())
    with _naming_the_file():
        adapter = read_adapter(files, layers)
    if expert := next(filter(EXPERT_OR_ROUTER.search, adapter.layers), None):
        raise ApiError(400, f"The adapter changes {expert}. {EXPERTS_ADVICE}", "adapter_model")
    require_rank(platform.settings, adapter.rank, "adapter_config")
    with _naming_the_file():
        adapter.require_finite()
    conversion = Conversion(adapter, base.id)
    file_hashes = " ".join(content_hash(files[name]) for name in ADAPTER_FILES)
    request_hash = digest(f"{base.id} thinking {file_hashes}" if thinking else f"{base.id} {file_hashes}")
    adapter_id = new_id("adapter-")
    prefix = f"tenants/{tenant_id}/adapters/{adapter_id}/"
    committed = False
    try:
        with _plain_files(platform, files, conversion, hold_room) as plain:
            for name in ADAPTER_FILES:
                plain[name].seek(0)
                platform.blobs.put(prefix + name, plain[name])
        row = AdapterRow(
            id=adapter_id,
            tenant_id=tenant_id,
            model=tuned_name(base.id, tenant_id, "imported", adapter_id),
            base_model_id=target.base_model_id,
            job_id=None,
            step=None,
            rank=conversion.rank,
            alpha=conversion.alpha,
            size=sum(platform.blobs.size(prefix + name) for name in ADAPTER_FILES),
            blob_prefix=prefix,
            thinking=thinking,
        )
        with platform.db.write() as session:
            earlier = idempotency.replay(session, AdapterRow, tenant_id, idempotency_key, request_hash, row.id)
            if not earlier:
                session.add(row)
        committed = not earlier
        return describe(earlier or row).model_copy(update={"notes": conversion.notes})
    finally:
        if not committed:
            delete_files(platform, prefix)


@contextmanager
def _naming_the_file() -> Iterator[None]:
    """Give a refusal of the adapter the parameter of the file that it concerns."""
    try:
        yield
    except InvalidInputError as error:
        error.param = "adapter_config" if ADAPTER_CONFIG in error.message else "adapter_model"
        raise


@contextmanager
def _plain_files(
    platform: Platform, files: Mapping[str, IO[bytes]], conversion: Conversion, hold_room: Callable[[int], None]
) -> Iterator[Mapping[str, IO[bytes]]]:
    """Yield the files to store: those that were uploaded, unless they have to be converted."""
    if not conversion.notes:
        yield files
        return
    limit = max_adapter_bytes(platform.settings.max_lora_rank)
    if conversion.size > limit:
        message = (
            f"As a plain LoRA, with every layer at rank {conversion.rank}, the adapter would take "
            f"{in_bytes(conversion.size)}. The limit is {in_bytes(limit)}."
        )
        raise ApiError(413, message, "adapter_model")
    hold_room(conversion.size)
    platform.disk.require_room(scratch=conversion.size, stored=conversion.size)
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as weights:
        conversion.write_weights(weights)
        yield {ADAPTER_CONFIG: io.BytesIO(conversion.config), ADAPTER_WEIGHTS: weights}


def delete_files(platform: Platform, prefix: str) -> None:
    for name in ADAPTER_FILES:
        platform.blobs.delete(prefix + name)


@cache
def _linear_layers(entry_json: str) -> dict[str, tuple[int, int]]:
    """Return the shape of each of a base model's linear layers. The first call may download the model.

    The result can be cached because a catalog entry never changes. The entry is passed as JSON to be hashable.
    """
    return linear_modules(model_folder(CatalogEntry.model_validate_json(entry_json)))
