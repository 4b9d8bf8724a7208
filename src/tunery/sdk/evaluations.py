"""The operations of `client.evaluations` and `client.promotions`.

An evaluation scores several models on the same rows. A promotion moves an alias to a model that won an evaluation. A
guard rail is a further grader whose score must not fall.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.evaluations import Evaluation, Promotion, RowFilter, RowSort, SideBySide
from tunery.schemas.files import File
from tunery.sdk.environments import EnvironmentLike, prepare_environment
from tunery.sdk.errors import EvaluationFailedError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import prepare_grader, prepare_graders
from tunery.sdk.helpers.response_formats import ResponseFormatLike, with_response_format
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of, poll


class EvaluationOptions(TypedDict, total=False):
    """An evaluation's settings. `tunery.schemas.evaluations.EvaluationSettings` gives their meanings."""

    max_completion_tokens: int
    concurrency: int
    grader_timeout_seconds: float
    grader_error_score: float | Literal["skip"]
    response_format: ResponseFormatLike | None


def create_evaluation(
    *,
    models: Sequence[str | Mapping[str, Any]],
    data: Rows | File,
    grader: GraderLike | None = None,
    environment: EnvironmentLike | None = None,
    guard_rails: Mapping[str, GraderLike] | None = None,
    columns: ColumnNames | None = None,
    **options: Unpack[EvaluationOptions],
) -> Plan[Evaluation]:
    """Start an evaluation, in which each model answers every row and is compared with the first model.

    Give a model that another provider serves as `{"model": ..., "endpoint": ...}`, where `endpoint` is a name saved
    with `client.endpoints.set`. Add "system" to give a model a system message of its own.
    """
    body = {
        "models": models,
        "guard_rails": (yield from prepare_graders(guard_rails)),
        "grader": (yield from prepare_grader(grader)),
        **with_response_format(options),
        "environment": (yield from prepare_environment(environment)),
    }
    uploads = Uploads(columns)
    create = uploads.post_with_file(Evaluation, "/evaluations", body, data, creates=True)
    return (yield from uploads.deleted_if_refused(create))


def get_evaluation(evaluation: Evaluation | str) -> Plan[Evaluation]:
    return fetch(Evaluation, Request("GET", path_of("evaluations", _id(evaluation))))


def list_evaluations(limit: int | None = None) -> Plan[list[Evaluation]]:
    """List your evaluations, newest first."""
    return fetch_all(Evaluation, "/evaluations", limit)


def wait_for_evaluation(
    evaluation: Evaluation | str, *, on_poll: Callable[[Evaluation], None] | None = None, timeout: float | None = None
) -> Plan[Evaluation]:
    """Wait until the evaluation ends, and return it with its results.

    Raises EvaluationFailedError if it fails or is stopped. Raises TimeoutError after `timeout` seconds, and leaves it
    running.
    """
    ended = yield from poll(lambda: get_evaluation(evaluation), _has_ended, on_poll, timeout)
    if ended.error:
        raise EvaluationFailedError(ended)
    return ended


def list_answers(
    evaluation: Evaluation | str,
    limit: int | None = None,
    *,
    sort: RowSort | None = None,
    order: Literal["asc", "desc"] | None = None,
    only: RowFilter | None = None,
    model: str | None = None,
) -> Plan[list[SideBySide]]:
    """List the evaluation's rows, each with every model's answer. By default they are in the file's order.

    `model` is the label of the model to `sort` and filter by, which by default is the second. A "difference" is its
    score minus the first model's, and a "gap" is the size of that. The lowest come first, unless `order` is "desc".
    """
    path = path_of("evaluations", _id(evaluation), "answers")
    return fetch_all(SideBySide, path, limit, sort=sort, order=order, only=only, model=model)


def stop_evaluation(evaluation: Evaluation | str) -> Plan[Evaluation]:
    """Stop the evaluation for good, and return it once it has stopped, with results for the rows that it answered."""
    yield Request("POST", path_of("evaluations", _id(evaluation), "stop"))
    return (yield from poll(lambda: get_evaluation(evaluation), _has_ended, None, None))


def delete_evaluation(evaluation: Evaluation | str) -> Plan[Deleted]:
    """Stop the evaluation if it is running, and delete its answers."""
    return delete_at("evaluations", _id(evaluation))


def create_promotion(
    alias: str,
    model: str,
    *,
    evaluation: Evaluation | str,
    guard_rail_tolerance: float = 0,
    rollback_seconds: int = 3600,
    canary_weight: float | None = None,
) -> Plan[Promotion]:
    """Move `alias` to `model` if, in `evaluation`, `model` beats the alias's current model and no guard rail falls."""
    body = {
        "alias": alias,
        "model": model,
        "evaluation": _id(evaluation),
        "canary_weight": canary_weight,
        "guard_rail_tolerance": guard_rail_tolerance,
        "rollback_seconds": rollback_seconds,
    }
    return fetch(Promotion, Request("POST", "/promotions", json=body, creates=True))


def get_promotion(promotion: Promotion | str) -> Plan[Promotion]:
    return fetch(Promotion, Request("GET", path_of("promotions", _id(promotion))))


def list_promotions(limit: int | None = None) -> Plan[list[Promotion]]:
    """List your promotions, newest first."""
    return fetch_all(Promotion, "/promotions", limit)


def wait_for_promotion(promotion: Promotion | str, *, timeout: float | None = None) -> Plan[Promotion]:
    """Wait until the promotion is promoted, canary, rejected or failed, and return it. Its `reason` says why."""
    return poll(
        lambda: get_promotion(promotion), lambda latest: latest.status not in ("evaluating", "deploying"), None, timeout
    )


def _has_ended(evaluation: Evaluation) -> bool:
    return evaluation.status in ("succeeded", "failed")


def _id(resource: Evaluation | Promotion | str) -> str:
    return resource if isinstance(resource, str) else resource.id
