"""The SDK's operations on graders, and on the outside endpoints that they call."""

from collections.abc import Mapping, Sequence
from typing import Any

from tunery.schemas.audits import Audit
from tunery.schemas.base import Deleted
from tunery.schemas.files import File
from tunery.schemas.grader_runs import GraderRun
from tunery.schemas.saved import Endpoint, SavedGrader
from tunery.sdk.environments import EnvironmentLike, sendable_environment
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import sendable
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


def run_grader(grader: GraderLike, answer: str, item: Mapping[str, Any] | None = None) -> Plan[GraderRun]:
    """Score one answer on the server, as training would. `item` stands for the dataset's row."""
    body = {"grader": (yield from sendable(grader)), "model_sample": answer, "item": dict(item or {})}
    return (yield from fetch(GraderRun, Request("POST", "/fine_tuning/alpha/graders/run", json=body)))


def validate_grader(grader: GraderLike) -> Plan[None]:
    """Raises APIError if the grader is malformed or cannot be loaded."""
    yield Request("POST", "/fine_tuning/alpha/graders/validate", json={"grader": (yield from sendable(grader))})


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
    """Look for loopholes. `model` is the one to train.

    An example is `{"row": 1, "answer": "...", "label": "good"}`. The marks of `job` join them.
    """
    body = {
        "grader": (yield from sendable(grader)),
        "environment": (yield from sendable_environment(environment)),
        "examples": examples,
        "job": job,
        "task": task,
        "model": model,
        "max_completion_tokens": max_completion_tokens,
    }
    return (yield from Uploads(columns).lent(Audit, "/graders/audit", body, data))


def save_grader(name: str, grader: GraderLike) -> Plan[SavedGrader]:
    """Save a new version. Use it as "saved:name", or "saved:name@2"."""
    body = {"grader": (yield from sendable(grader))}
    return (yield from fetch(SavedGrader, Request("PUT", path_of("graders", name), json=body)))


def get_grader(name: str, version: int | None = None) -> Plan[SavedGrader]:
    return fetch(SavedGrader, Request("GET", path_of("graders", name), {"version": version}))


def list_graders(limit: int | None = None) -> Plan[list[SavedGrader]]:
    """The latest version of each, the latest changed first."""
    return fetch_all(SavedGrader, "/graders", limit)


def grader_history(name: str, limit: int | None = None) -> Plan[list[SavedGrader]]:
    """Newest first."""
    return fetch_all(SavedGrader, path_of("graders", name, "history"), limit)


def delete_grader(name: str) -> Plan[Deleted]:
    """Delete every version. Jobs keep their own copies."""
    return fetch(Deleted, Request("DELETE", path_of("graders", name)))


def set_endpoint(name: str, url: str, *, api_key: str | None = None) -> Plan[Endpoint]:
    """Save an outside address, and its key, which is stored encrypted and never shown."""
    return fetch(Endpoint, Request("PUT", path_of("endpoints", name), json={"url": url, "api_key": api_key}))


def list_endpoints(limit: int | None = None) -> Plan[list[Endpoint]]:
    return fetch_all(Endpoint, "/endpoints", limit)


def delete_endpoint(name: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("endpoints", name)))
