"""The operations of `client.graders` and `client.endpoints`.

A grader scores a model's answers. An endpoint is a saved outside address, such as that of a judge model.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tunery.schemas.audits import Audit
from tunery.schemas.base import Deleted
from tunery.schemas.files import File
from tunery.schemas.grader_runs import GraderRun
from tunery.schemas.saved import Endpoint, SavedGrader
from tunery.sdk.environments import EnvironmentLike, prepare_environment
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import prepare_grader
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


def run_grader(
    grader: GraderLike,
    answer: str,
    item: Mapping[str, Any] | None = None,
    *,
    tool_calls: Sequence[Mapping[str, Any]] = (),
    model: str | None = None,
    trainer_state: Mapping[str, float] | None = None,
) -> Plan[GraderRun]:
    """Score one answer on the server, as training would. `item` is the dataset's row that the answer is for.

    `answer` is all that a model would write, with any `<think>` block. Name the `model` that you mean to train to have
    it split and tokenised as a job would. `trainer_state` is for TRL's functions, as in `{"global_step": 50}`.
    `tool_calls` are the calls that the answer makes, each in OpenAI's form or as `{"name": ..., "arguments": {...}}`.
    """
    body: dict[str, Any] = {
        "grader": (yield from prepare_grader(grader)),
        "model_sample": answer,
        "item": dict(item or {}),
    }
    if model:
        body["model"] = model
    if trainer_state:
        body["trainer_state"] = dict(trainer_state)
    if tool_calls:
        body["tool_calls"] = list(map(dict, tool_calls))
    return (yield from fetch(GraderRun, Request("POST", "/fine_tuning/alpha/graders/run", json=body)))


def validate_grader(grader: GraderLike) -> Plan[None]:
    """Check a grader on the server. Raises APIError if the grader is malformed or cannot be loaded."""
    yield Request("POST", "/fine_tuning/alpha/graders/validate", json={"grader": (yield from prepare_grader(grader))})


def audit_grader(
    grader: GraderLike | None,
    data: Rows | File,
    *,
    examples: Sequence[Mapping[str, Any]] | None = None,
    model: str | None = None,
    max_completion_tokens: int = 128,
    columns: ColumnNames | None = None,
    environment: EnvironmentLike | None = None,
    job: str | None = None,
    task: str | None = None,
) -> Plan[Audit]:
    """Look for loopholes in a grader: poor answers to `data` that it would score well.

    `model` is the model that you mean to train. Each of `examples` is an answer that you have labelled, such as
    `{"row": 1, "answer": "...", "label": "good"}`. The rollouts that you marked in `job` are added to them, and
    `task` chooses among that job's tasks. If `grader` is None, the `environment`'s own reward is audited.
    """
    body = {
        "grader": (yield from prepare_grader(grader)),
        "environment": (yield from prepare_environment(environment)),
        "examples": examples,
        "job": job,
        "task": task,
        "model": model,
        "max_completion_tokens": max_completion_tokens,
    }
    uploads = Uploads(columns)
    return (yield from uploads.deleted_afterwards(uploads.post_with_file(Audit, "/graders/audit", body, data)))


def save_grader(name: str, grader: GraderLike, *, expected_version: int | None = None) -> Plan[SavedGrader]:
    """Save the grader as the next version of `name`. You can then give it as "saved:name" or "saved:name@2".

    With `expected_version`, the call is refused if the latest version is another. 0 expects a name that is new.
    """
    body = {"grader": (yield from prepare_grader(grader))}
    query = {"expected_version": expected_version}
    return (yield from fetch(SavedGrader, Request("PUT", path_of("graders", name), query, json=body)))


def get_grader(name: str, version: int | None = None) -> Plan[SavedGrader]:
    """Return a saved grader, by default its latest version."""
    return fetch(SavedGrader, Request("GET", path_of("graders", name), {"version": version}))


def list_graders(limit: int | None = None) -> Plan[list[SavedGrader]]:
    """List the latest version of each saved grader, most recently changed first."""
    return fetch_all(SavedGrader, "/graders", limit)


def grader_history(name: str, limit: int | None = None) -> Plan[list[SavedGrader]]:
    """List the versions of a saved grader, newest first."""
    return fetch_all(SavedGrader, path_of("graders", name, "history"), limit)


def delete_grader(name: str, *, expected_version: int | None = None) -> Plan[Deleted]:
    """Delete every version of a saved grader, unless its latest is not `expected_version`. Jobs keep their copies."""
    return fetch(Deleted, Request("DELETE", path_of("graders", name), {"expected_version": expected_version}))


def set_endpoint(
    name: str, url: str, *, api_key: str | None = None, expected_revision: str | None = None
) -> Plan[Endpoint]:
    """Save an outside address under `name`. Its API key is stored encrypted and is never shown.

    With `expected_revision`, the call is refused if the endpoint's `revision` is another. "none" expects no endpoint.
    """
    body = {"url": url, "api_key": api_key} | ({"expected_revision": expected_revision} if expected_revision else {})
    return fetch(Endpoint, Request("PUT", path_of("endpoints", name), json=body))


def list_endpoints(limit: int | None = None) -> Plan[list[Endpoint]]:
    return fetch_all(Endpoint, "/endpoints", limit)


def delete_endpoint(name: str, *, expected_revision: str | None = None) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("endpoints", name), {"expected_revision": expected_revision}))
