"""The routes that ART (Agent Reinforcement Trainer) calls on its serverless backend for reinforcement learning.

What ART calls a model is a trainer here: an adapter that learns from episodes which the tenant plays and scores itself.
What ART calls a training job is one step of that trainer.
"""

from functools import partial
from typing import Any

from fastapi import Request
from pydantic import ValidationError

from tunery.api.key_scopes import require_no_dependent
from tunery.api.retries import KeylessTry, ShowsReceipt
from tunery.api.routing import ShortPaging, TheCaller, ThePlatform, new_router
from tunery.continuous import dependents
from tunery.core.errors import ApiError
from tunery.core.threads import run_for
from tunery.schemas.art import CheckpointSteps, ModelRequest, read_training_job
from tunery.schemas.base import explain
from tunery.schemas.trainers import TrainerRequest
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.trainers import service as trainers
from tunery.trainer_jobs.trainers import steps

router = new_router("/v1/preview", "art")

ENTITY = "tunery"  # the first part of a model's name, if the client gives none
KEPT_CHECKPOINTS = 100
# ART's names for our metrics.
_ART_METRIC_NAMES = {
    "train_mean_reward": "reward",
    "gradient_norm": "grad_norm",
    "train_tokens": "num_trainable_tokens",
}
Json = dict[str, Any]


@router.post("/models")
def create_art_model(platform: ThePlatform, caller: TheCaller, body: ModelRequest, this_try: KeylessTry) -> Json:
    """Create a trainer named `entity/project/name`, for ART's client."""
    entity = body.entity or ENTITY
    try:
        request = TrainerRequest(
            name=f"{entity}/{body.project}/{body.name}",
            model=body.base_model,
            hyperparameters={"keep_checkpoints": KEPT_CHECKPOINTS},
            return_existing=body.return_existing,
        )
    except ValidationError as error:
        raise explain(error.errors()) from None
    trainer = trainers.create_trainer(platform, caller, request, this_try)
    return body.model_dump(exclude={"return_existing"}) | {"id": trainer.id, "run_id": None, "entity": entity}


@router.delete("/models/{trainer_id}")
def delete_art_model(platform: ThePlatform, caller: TheCaller, trainer_id: str) -> None:
    trainers.delete_trainer(platform, caller.tenant_id, trainer_id)


@router.get("/models/{trainer_id}/checkpoints")
def list_art_checkpoints(platform: ThePlatform, caller: TheCaller, trainer_id: str, paging: ShortPaging) -> Json:
    job_id = trainers.get_trainer(platform, caller.tenant_id, trainer_id).job_id
    page = checkpoints.list_checkpoints(platform, caller.tenant_id, job_id, paging)
    items = [
        {"id": checkpoint.id, "step": checkpoint.step_number, "metrics": checkpoint.metrics} for checkpoint in page.data
    ]
    return {"data": items, "has_more": page.has_more}


@router.delete("/models/{trainer_id}/checkpoints")
def delete_art_checkpoints(platform: ThePlatform, caller: TheCaller, trainer_id: str, body: CheckpointSteps) -> Json:
    deleted, missing = trainers.delete_checkpoints(platform, caller, trainer_id, set(body.steps))
    return {"deleted_count": deleted, "not_found_steps": missing}


@router.post("/training-jobs")
async def create_art_training_job(
    platform: ThePlatform, caller: TheCaller, request: Request, this_try: KeylessTry
) -> Json:
    """Queue one training step on ART's trajectories. The reply's `id` is the step's."""
    # The body is parsed on a thread, because it can be large enough to hold up inference on the event loop.
    body = await request.body()
    trainer_id, step = await run_for(caller.tenant_id, partial(read_training_job, body))
    await require_no_dependent(platform, caller, dependents.of_trainer, trainer_id)
    submitted = await run_for(caller.tenant_id, partial(steps.submit, platform, caller, trainer_id, step, this_try))
    return {"id": submitted.id}


@router.get("/training-jobs/{step_id}/events", dependencies=[ShowsReceipt])
def list_art_events(platform: ThePlatform, caller: TheCaller, step_id: str, after: str | None = None) -> Json:
    """Report a step's progress as the events that ART's client polls for."""
    step = steps.get_step(platform, caller.tenant_id, step_id)
    events: dict[str, Json] = {"training_started": {"num_sequences": 1}}
    if step.error:
        events["training_failed"] = {"error_message": step.error}
    elif step.step:  # a step gets its number once it has run
        events["gradient_step"] = {_ART_METRIC_NAMES.get(name, name): value for name, value in step.metrics.items()}
        events["training_ended"] = {}
    items = [{"id": kind, "type": kind, "data": data} for kind, data in events.items()]
    return {"data": items[list(events).index(after) + 1 :] if after in events else items, "has_more": False}


@router.post("/sft-training-jobs")
def refuse_art_sft() -> None:
    """Always answers 400. ART's supervised fine-tuning keeps its data at Weights & Biases, so it cannot run here."""
    raise ApiError(400, "ART's SFT keeps its data at W&B. Run a supervised job here, and name its model as base_model.")
