"""Routes for evaluations, which compare models on a file, and promotions, which move an alias to a winner."""

from typing import Annotated

from tunery.api.routing import IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router, paging
from tunery.core.scope import Paging
from tunery.evaluations import answers
from tunery.evaluations import service as evaluations
from tunery.evaluations.promotions import service as promotions
from tunery.schemas.base import Deleted, Page
from tunery.schemas.evaluations import (
    Evaluation,
    EvaluationRequest,
    Promotion,
    PromotionRequest,
    RowFilter,
    RowSort,
    SideBySide,
)

router = new_router("/v1", "evaluations")


@router.post("/evaluations")
def create_evaluation(
    platform: ThePlatform, caller: TheCaller, body: EvaluationRequest, idempotency_key: IdempotencyKey = None
) -> Evaluation:
    """Have each model answer every row of a file, grade the answers, and compare the models with the first one."""
    return evaluations.create_evaluation(platform, caller, body, idempotency_key)


@router.get("/evaluations")
def list_evaluations(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Evaluation]:
    return evaluations.list_evaluations(platform, caller.tenant_id, paging)


@router.get("/evaluations/{evaluation_id}")
def get_evaluation(platform: ThePlatform, caller: TheCaller, evaluation_id: str) -> Evaluation:
    return evaluations.get_evaluation(platform, caller.tenant_id, evaluation_id)


@router.get("/evaluations/{evaluation_id}/answers")
def list_answers(
    platform: ThePlatform,
    caller: TheCaller,
    evaluation_id: str,
    paging: Annotated[Paging, paging(20, 100, "asc")],
    sort: RowSort = "line",
    only: RowFilter | None = None,
    model: str | None = None,
) -> Page[SideBySide]:
    """List the evaluation's rows, each with every model's answer and score.

    `model` is the label of the model to `sort` and filter by, which by default is the second. A `difference` is its
    score minus the first model's, and a `gap` is the size of that. With no `model`, `errors` and `cut_off` are any
    model's. The page also has `total`, the number of rows that pass the filter.
    """
    return answers.list_answers(platform, caller.tenant_id, evaluation_id, paging, sort, only, model)


@router.post("/evaluations/{evaluation_id}/stop")
def stop_evaluation(platform: ThePlatform, caller: TheCaller, evaluation_id: str) -> Evaluation:
    """Stop the evaluation for good. It keeps the rows that it has answered, and its tokens so far are billed."""
    return evaluations.stop_evaluation(platform, caller.tenant_id, evaluation_id)


@router.delete("/evaluations/{evaluation_id}")
def delete_evaluation(platform: ThePlatform, caller: TheCaller, evaluation_id: str) -> Deleted:
    """Delete the evaluation, and stop it if it is running."""
    return evaluations.delete_evaluation(platform, caller.tenant_id, evaluation_id)


@router.post("/promotions")
def create_promotion(
    platform: ThePlatform, caller: TheCaller, body: PromotionRequest, idempotency_key: IdempotencyKey = None
) -> Promotion:
    """Point an alias at a candidate model, if an evaluation shows that the candidate beats the alias's model."""
    return promotions.create_promotion(platform, caller, body, idempotency_key)


@router.get("/promotions")
def list_promotions(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Promotion]:
    return promotions.list_promotions(platform, caller.tenant_id, paging)


@router.get("/promotions/{promotion_id}")
def get_promotion(platform: ThePlatform, caller: TheCaller, promotion_id: str) -> Promotion:
    return promotions.get_promotion(platform, caller.tenant_id, promotion_id)
