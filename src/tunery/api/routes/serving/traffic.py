"""Routes for stored traffic: the chat completions that a tenant has chosen to keep, and its feedback on them."""

from functools import partial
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
from tunery.storage import quotas

router = new_router("/v1", "traffic")


async def _filter_from_query(request: Request) -> TrafficFilter:
    """Read a `TrafficFilter` from the query string, in which each pair of metadata is `metadata[key]=value`."""
    query = {name: value for name, value in request.query_params.items() if name not in ("limit", "after", "order")}
    metadata = {
        name.removeprefix("metadata[")[:-1]: query.pop(name) for name in list(query) if name.startswith("metadata[")
    }
    try:
        return TrafficFilter.model_validate({"metadata": metadata} | query)
    except ValidationError as error:
        raise explain(error.errors()) from None


@router.get("/traffic/settings")
def get_traffic_settings(platform: ThePlatform, caller: TheCaller) -> TrafficSettings:
    return traffic.get_settings(platform, caller.tenant_id)


@router.patch("/traffic/settings", dependencies=[ChangesAccess])
def change_traffic_settings(platform: ThePlatform, caller: TheCaller, body: TrafficSettingsChange) -> TrafficSettings:
    """Turn the storing of chat completions on or off, or change how long they are kept."""
    return traffic.change_settings(platform, caller.tenant_id, body)


@router.get("/traffic")
def list_traffic(
    platform: ThePlatform,
    caller: TheCaller,
    filters: Annotated[TrafficFilter, Depends(_filter_from_query)],
    paging: Annotated[Paging, paging(20, 100)],
) -> Page[StoredCompletion]:
    """List stored completions.

    The fields of `TrafficFilter` can be given as query parameters, with metadata as `metadata[key]=value`.
    """
    return traffic.list_completions(platform, caller.tenant_id, filters, paging)


@router.post("/traffic/deletions")
def delete_traffic(platform: ThePlatform, caller: TheCaller, body: TrafficFilter) -> TrafficDeleted:
    """Delete the stored completions that match the filter. An empty filter deletes all of them."""
    return traffic.delete_matching(platform, caller.tenant_id, body)


@router.post("/traffic/datasets")
def create_traffic_dataset(
    platform: ThePlatform, caller: TheCaller, body: TrafficDatasetRequest, idempotency_key: IdempotencyKey = None
) -> File:
    """Make a training file from the latest stored completions that match the filter."""
    room_for = partial(quotas.room_for, platform, caller.tenant_id)
    return traffic_datasets.create_dataset(platform, caller.tenant_id, body, idempotency_key, room_for)


@router.get("/traffic/{completion_id}")
def get_stored_completion(platform: ThePlatform, caller: TheCaller, completion_id: str) -> StoredCompletion:
    return traffic.get_completion(platform, caller.tenant_id, completion_id)


@router.patch("/traffic/{completion_id}/feedback")
def give_feedback(platform: ThePlatform, caller: TheCaller, completion_id: str, body: Feedback) -> StoredCompletion:
    """Add a score, a correction or fields to a stored completion. What is left out keeps its value."""
    return traffic.give_feedback(platform, caller.tenant_id, completion_id, body)


@router.delete("/traffic/{completion_id}")
def delete_stored_completion(platform: ThePlatform, caller: TheCaller, completion_id: str) -> Deleted:
    return traffic.delete_completion(platform, caller.tenant_id, completion_id)
