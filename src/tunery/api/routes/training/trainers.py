"""Routes for trainers. A trainer is an adapter that learns from episodes which the tenant plays and scores itself."""

from tunery.api.routing import IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router
from tunery.schemas.base import Deleted, Page
from tunery.schemas.trainers import StepRequest, Trainer, TrainerRequest, TrainerStep
from tunery.trainer_jobs.trainers import service as trainers
from tunery.trainer_jobs.trainers import steps

router = new_router("/v1", "trainers")


@router.post("/trainers")
def create_trainer(
    platform: ThePlatform, caller: TheCaller, body: TrainerRequest, idempotency_key: IdempotencyKey = None
) -> Trainer:
    """Create a trainer: an adapter that learns, a step at a time, from episodes that you play and score."""
    return trainers.create_trainer(platform, caller, body, idempotency_key)


@router.get("/trainers")
def list_trainers(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Trainer]:
    return trainers.list_trainers(platform, caller.tenant_id, paging)


@router.get("/trainers/{trainer_id}")
def get_trainer(platform: ThePlatform, caller: TheCaller, trainer_id: str) -> Trainer:
    return trainers.get_trainer(platform, caller.tenant_id, trainer_id)


@router.delete("/trainers/{trainer_id}")
def delete_trainer(platform: ThePlatform, caller: TheCaller, trainer_id: str) -> Deleted:
    """Stop the trainer and free its name. Its checkpoints can still be used."""
    return trainers.delete_trainer(platform, caller.tenant_id, trainer_id)


@router.post("/trainers/{trainer_id}/steps")
def submit_step(
    platform: ThePlatform, caller: TheCaller, trainer_id: str, body: StepRequest, idempotency_key: IdempotencyKey = None
) -> TrainerStep:
    """Queue one training step on groups of scored episodes. Poll the step to learn when it is done."""
    return steps.submit(platform, caller, trainer_id, body, idempotency_key)


@router.get("/trainer_steps/{step_id}")
def get_step(platform: ThePlatform, caller: TheCaller, step_id: str) -> TrainerStep:
    return steps.get_step(platform, caller.tenant_id, step_id)
