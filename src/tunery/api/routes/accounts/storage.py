"""Routes that show what a tenant stores, and that delete jobs and bundles to make room."""

from typing import Annotated

from fastapi import Query

from tunery.api.routing import ChangesModelRoutes, TheCaller, ThePlatform, new_router
from tunery.schemas.base import Deleted, Page
from tunery.schemas.storage import ListedKind, Storage, StoredItem
from tunery.storage import bundles, quotas, usage
from tunery.trainer_jobs.jobs import deletion

router = new_router("/v1", "storage")


@router.get("/storage")
def get_storage(platform: ThePlatform, caller: TheCaller) -> Storage:
    """Report what you store, by kind, against your quota."""
    return quotas.get_storage(platform, caller.tenant_id)


@router.get("/storage/largest")
def list_largest(
    platform: ThePlatform, caller: TheCaller, kind: ListedKind, limit: Annotated[int, Query(ge=1, le=1000)] = 20
) -> Page[StoredItem]:
    """List your largest objects of one kind. There is no next page: delete some, or raise `limit`."""
    return usage.list_largest(platform, caller.tenant_id, kind, limit)


@router.get("/admin/tenants/{tenant}/storage")
def get_tenant_storage(platform: ThePlatform, tenant: str) -> Storage:
    return quotas.get_storage(platform, tenant)


@router.delete("/fine_tuning/jobs/{job_id}", dependencies=[ChangesModelRoutes])
def delete_job(platform: ThePlatform, caller: TheCaller, job_id: str, models: bool = False) -> Deleted:
    """Delete a job that has ended, with its events, rollouts and marks. `models=true` also deletes its models."""
    if models:
        caller.require_scope("full", "Deleting a job's models")
    return deletion.delete_job(platform, caller.tenant_id, job_id, models)


@router.delete("/graders/bundles/{bundle_id}")
def delete_bundle(platform: ThePlatform, caller: TheCaller, bundle_id: str) -> Deleted:
    """Delete an uploaded folder that no saved grader, schedule or unfinished work needs."""
    return bundles.delete_bundle(platform, caller.tenant_id, bundle_id)
