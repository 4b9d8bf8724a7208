"""Refuses a model that cannot run yet, and starts the download that it waits for."""

from functools import partial

from tunery.catalog import adding, capacity, downloads
from tunery.catalog import service as catalog
from tunery.catalog.shipped import is_unpinned
from tunery.core.platform import Platform
from tunery.schemas.catalog import BaseModelRequest
from tunery.schemas.models import CatalogEntry


def require_runnable(platform: Platform, entry: CatalogEntry) -> None:
    """Refuse a model that this installation has no hardware for, or whose files its workloads cannot get yet.

    This never waits for a download, so it is safe to call inside a transaction.
    """
    catalog.require_hardware(platform, entry)
    if is_unpinned(entry):
        capacity.plan_replica(platform.settings, entry, shared=True)  # so that a model too large is not downloaded
        raise downloads.in_background(entry, partial(_pin, platform, entry))
    if not platform.compute.workloads_download:
        downloads.require_cached(catalog.with_local_source(platform.settings, entry))


def _pin(platform: Platform, entry: CatalogEntry) -> None:
    """Download, check and pin a shipped model, as the operator's `tunery models add` would.

    A server that runs no reconcilers cannot start a workload, so it skips the trial.
    """
    with platform.db.read() as session:
        catalog.require_offered(session, entry.id)
    request = BaseModelRequest(
        source=entry.source, hardware_profile=entry.hardware_profile, skip_trial=not platform.settings.reconcile
    )
    adding.add_base_model(platform, request, tenant_id=None, revive=False)  # it may be retired during the download
