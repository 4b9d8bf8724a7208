"""Routes for models, and for the LoRA adapters behind the fine-tuned ones."""

from functools import partial
from typing import Annotated

from fastapi import Form, Request, UploadFile
from fastapi.responses import StreamingResponse

from tunery.api.routing import ChangesModelRoutes, IdempotencyKey, TheCaller, ThePlatform, new_router, paging
from tunery.core.scope import Paging
from tunery.schemas.base import Deleted, Page
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, Model
from tunery.serving import model_listing
from tunery.serving.adapters import imports
from tunery.serving.adapters import service as adapters
from tunery.storage import quotas
from tunery.trainer_jobs.checkpoints import model_deletion

router = new_router("/v1", "models")


@router.get("/models")
def list_models(platform: ThePlatform, caller: TheCaller) -> Page[Model]:
    return model_listing.list_models(platform, caller)


@router.get("/models/{model:path}")
def get_model(platform: ThePlatform, caller: TheCaller, model: str) -> Model:
    return model_listing.get_model(platform, caller, model)


@router.delete("/models/{model:path}", dependencies=[ChangesModelRoutes])
def delete_model(platform: ThePlatform, caller: TheCaller, model: str) -> Deleted:
    """Delete a fine-tuned model or a checkpoint, by its name. A model that is in use cannot be deleted."""
    return model_deletion.delete_model(platform, caller.tenant_id, model)


@router.post("/adapters")
def import_adapter(
    platform: ThePlatform,
    caller: TheCaller,
    request: Request,
    base_model: Annotated[str, Form()],
    adapter_config: UploadFile,
    adapter_model: UploadFile,
    thinking: Annotated[bool, Form()] = False,
    idempotency_key: IdempotencyKey = None,
) -> Adapter:
    """Import a LoRA adapter from the two files of a PEFT folder. The reply's `model` can be called at once.

    rsLoRA, and ranks and alphas that vary by layer, are converted to a plain LoRA. The reply's `notes` say so.
    """
    files = {ADAPTER_CONFIG: adapter_config.file, ADAPTER_WEIGHTS: adapter_model.file}
    hold_room = partial(quotas.resize, platform, request.scope["reservation_id"])
    return imports.import_adapter(platform, caller, base_model, files, idempotency_key, thinking, hold_room)


@router.delete("/adapters/{adapter_id}", dependencies=[ChangesModelRoutes])
def delete_adapter(platform: ThePlatform, caller: TheCaller, adapter_id: str) -> Deleted:
    return model_deletion.delete_adapter(platform, caller.tenant_id, adapter_id)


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
    """Download the adapter, as a tar of a folder that PEFT can load."""
    archive = adapters.export_adapter(platform, caller.tenant_id, adapter_id)
    return StreamingResponse(archive, media_type="application/x-tar")
