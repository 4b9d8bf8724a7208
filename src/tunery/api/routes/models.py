"""Models by name, and the adapters behind them."""

from typing import Annotated

from fastapi import Request
from fastapi.responses import StreamingResponse

from tunery.api.routing import TheCaller, ThePlatform, new_router, paging
from tunery.core.scope import Paging
from tunery.schemas.base import Deleted, Page
from tunery.schemas.models import Adapter, Model
from tunery.serving import adapters, models
from tunery.trainer_jobs import checkpoints

router = new_router("/v1", "models")


@router.get("/models")
def list_models(platform: ThePlatform, caller: TheCaller) -> Page[Model]:
    return models.list_models(platform, caller.tenant_id)


@router.get("/models/{model:path}")
def get_model(platform: ThePlatform, caller: TheCaller, model: str) -> Model:
    return models.get_model(platform, caller.tenant_id, model)


@router.delete("/models/{model:path}")
def delete_model(platform: ThePlatform, caller: TheCaller, model: str, request: Request) -> Deleted:
    deleted = checkpoints.delete_model(platform, caller.tenant_id, model)
    request.app.state.gateway.targets.clear()
    return deleted


@router.get("/adapters")
def list_adapters(
    platform: ThePlatform, caller: TheCaller, paging: Annotated[Paging, paging(100, 1000)], model: str | None = None
) -> Page[Adapter]:
    return adapters.list_adapters(platform, caller.tenant_id, paging, model)


@router.get("/adapters/{adapter_id}")
def get_adapter(platform: ThePlatform, caller: TheCaller, adapter_id: str) -> Adapter:
    return adapters.get_adapter(platform, caller.tenant_id, adapter_id)


@router.get("/adapters/{adapter_id}/content")
def get_adapter_content(platform: ThePlatform, caller: TheCaller, adapter_id: str) -> StreamingResponse:
    """A tar of a folder that PEFT loads."""
    archive = adapters.export_adapter(platform, caller.tenant_id, adapter_id)
    return StreamingResponse(archive, media_type="application/x-tar")
