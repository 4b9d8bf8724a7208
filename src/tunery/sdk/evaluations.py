"""The SDK's operations on evaluations and promotions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.evaluations import Evaluation, Promotion, SideBySide
from tunery.schemas.files import File
from tunery.sdk.environments import EnvironmentLike, sendable_environment
from tunery.sdk.errors import EvaluationFailedError
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import sendable, sendable_each
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of, poll


class EvaluationOptions(TypedDict, total=False):
    """`tunery.schemas.evaluations.EvaluationSettings` gives each one's meaning."""

    max_completion_tokens: int
    concurrency: int
    grader_timeout_seconds: float
    grader_error_score: float | Literal["skip"]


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
    """Compare models with the first. An outside one is `{"model": ..., "endpoint": ..., "system": ...}`."""
    rails = yield from sendable_each(guard_rails)
    body = {"models": models, "grader": (yield from sendable(grader)), "guard_rails": rails, **options}
    body["environment"] = yield from sendable_environment(environment)
    uploads = Uploads(columns)

    def create() -> Plan[Evaluation]:
        request = Request(
            "POST", "/evaluations", json={**body, "file": (yield from uploads.file_id(data))}, creates=True
        )
        return (yield from fetch(Evaluation, request))

    return (yield from uploads.undone_if_refused(create()))


def get_evaluation(evaluation: Evaluation | str) -> Plan[Evaluation]:
    return fetch(Evaluation, Request("GET", path_of("evaluations", _id(evaluation))))


def list_evaluations(limit: int | None = None) -> Plan[list[Evaluation]]:
    """Newest first."""
    return fetch_all(Evaluation, "/evaluations", limit)


def wait_for_evaluation(
    evaluation: Evaluation | str, *, on_poll: Callable[[Evaluation], None] | None = None, timeout: float | None = None
) -> Plan[Evaluation]:
    """Return it with its results. Raises EvaluationFailedError, or TimeoutError with the evaluation going on."""
    ended = yield from poll(
        lambda: get_evaluation(evaluation), lambda it: it.status in ("succeeded", "failed"), on_poll, timeout
    )
    if ended.error:
        raise EvaluationFailedError(ended)
    return ended


def list_answers(evaluation: Evaluation | str, limit: int | None = None) -> Plan[list[SideBySide]]:
    """Each row with every model's answer, in the file's order."""
    return fetch_all(SideBySide, path_of("evaluations", _id(evaluation), "answers"), limit)


def delete_evaluation(evaluation: Evaluation | str) -> Plan[Deleted]:
    """Stop it if it is running, and delete its answers."""
    return fetch(Deleted, Request("DELETE", path_of("evaluations", _id(evaluation))))


def create_promotion(
    alias: str,
    model: str,
    *,
    evaluation: Evaluation | str,
    guard_rail_tolerance: float = 0,
    rollback_seconds: int = 3600,
    canary_weight: float | None = None,
) -> Plan[Promotion]:
    """Move `alias` to `model` if, in `evaluation`, that beats the alias's model and no guard rail falls."""
    limits = {"guard_rail_tolerance": guard_rail_tolerance, "rollback_seconds": rollback_seconds}
    body = {"alias": alias, "model": model, "evaluation": _id(evaluation), "canary_weight": canary_weight, **limits}
    return fetch(Promotion, Request("POST", "/promotions", json=body, creates=True))


def get_promotion(promotion: Promotion | str) -> Plan[Promotion]:
    return fetch(Promotion, Request("GET", path_of("promotions", _id(promotion))))


def list_promotions(limit: int | None = None) -> Plan[list[Promotion]]:
    """Newest first."""
    return fetch_all(Promotion, "/promotions", limit)


def wait_for_promotion(promotion: Promotion | str, *, timeout: float | None = None) -> Plan[Promotion]:
    """Return it once its status is promoted, canary, rejected or failed. Its `reason` says why."""
    return poll(
        lambda: get_promotion(promotion), lambda it: it.status not in ("evaluating", "deploying"), None, timeout
    )


def _id(thing: Evaluation | Promotion | str) -> str:
    return thing if isinstance(thing, str) else thing.id
