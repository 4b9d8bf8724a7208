"""Stored traffic."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic import ValidationError

from tunery.api.routing import (
    ChangesAccess,
    IdempotencyKey,
    TheCaller,
    ThePlatform,
    new_router,
    paging,
)
from tunery.continuous import traffic_datasets
from tunery.core.scope import Paging
from tunery.schemas.base import Deleted, Page, explain
from tunery.schemas.files import File
from tunery.schemas.traffic import (
    Feedback,
    StoredCompletion,
    TrafficDatasetRequest,
    TrafficDeleted,
    TrafficFilter,
    TrafficSettings,
    TrafficSettingsChange,
)
from tunery.serving.traffic import service as traffic

router = new_router("/v1", "traffic")


async def _filter(request: Request) -> TrafficFilter:
    given = {name: value for name, value in request.query_params.items() if name not in ("limit", "after", "order")}
    pairs = {name[9:-1]: given.pop(name) for name in list(given) if name.startswith("metadata[")}
    try:
        return TrafficFilter.model_validate({"metadata": pairs} | given)
    except ValidationError as error:
        raise explain(error.errors()) from None


@router.get("/traffic/settings")
def get_traffic_settings(platform: ThePlatform, caller: TheCaller) -> TrafficSettings:
    return traffic.get_settings(platform, caller.tenant_id)


@router.patch("/traffic/settings", dependencies=[ChangesAccess])
def change_traffic_settings(platform: ThePlatform, caller: TheCaller, body: TrafficSettingsChange) -> TrafficSettings:
    return traffic.change_settings(platform, caller.tenant_id, body)


@router.get("/traffic")
def list_traffic(
    platform: ThePlatform,
    caller: TheCaller,
    wanted: Annotated[TrafficFilter, Depends(_filter)],
    paging: Annotated[Paging, paging(20, 100)],
) -> Page[StoredCompletion]:
    """The query takes a filter's fields, with `metadata[key]=value`."""
    return traffic.list_completions(platform, caller.tenant_id, wanted, paging)


@router.post("/traffic/deletions")
def delete_traffic(platform: ThePlatform, caller: TheCaller, body: TrafficFilter) -> TrafficDeleted:
    """An empty filter deletes all."""
    return traffic.delete_matching(platform, caller.tenant_id, body)


@router.post("/traffic/datasets")
def create_traffic_dataset(
    platform: ThePlatform, caller: TheCaller, body: TrafficDatasetRequest, idempotency_key: IdempotencyKey = None
) -> File:
    return traffic_datasets.create_dataset(platform, caller.tenant_id, body, idempotency_key)


@router.get("/traffic/{completion_id}")
def get_stored_completion(platform: ThePlatform, caller: TheCaller, completion_id: str) -> StoredCompletion:
    return traffic.get_completion(platform, caller.tenant_id, completion_id)


@router.patch("/traffic/{completion_id}/feedback")
def give_feedback(platform: ThePlatform, caller: TheCaller, completion_id: str, body: Feedback) -> StoredCompletion:
    return traffic.give_feedback(platform, caller.tenant_id, completion_id, body)


@router.delete("/traffic/{completion_id}")
def delete_stored_completion(platform: ThePlatform, caller: TheCaller, completion_id: str) -> Deleted:
    return traffic.delete_completion(platform, caller.tenant_id, completion_id)
