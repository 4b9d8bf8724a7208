"""The SDK's operations on stored traffic."""

from collections.abc import Mapping
from typing import Any, TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.files import File
from tunery.schemas.jobs import MethodType
from tunery.schemas.traffic import StoredCompletion, TrafficDeleted, TrafficSettings
from tunery.sdk.errors import TuneryError
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


class Filter(TypedDict, total=False):
    """`tunery.schemas.traffic.TrafficFilter` gives each one's meaning. Times are Unix seconds."""

    model: str | None
    since: float | None
    until: float | None
    min_score: float | None
    max_score: float | None
    has_feedback: bool | None
    has_correction: bool | None
    metadata: dict[str, str]


class Feedback(TypedDict, total=False):
    score: float | None
    correction: str | None
    fields: Mapping[str, Any]


def configure(*, enabled: bool | None = None, retention_days: float | None = None) -> Plan[TrafficSettings]:
    """What is left out stays as it is."""
    body = {k: v for k, v in {"enabled": enabled, "retention_days": retention_days}.items() if v is not None}
    return fetch(TrafficSettings, Request("PATCH", "/traffic/settings", json=body))


def get_settings() -> Plan[TrafficSettings]:
    return fetch(TrafficSettings, Request("GET", "/traffic/settings"))


def list_traffic(limit: int | None = None, **which: Unpack[Filter]) -> Plan[list[StoredCompletion]]:
    """Newest first."""
    pairs = {f"metadata[{key}]": value for key, value in which.pop("metadata", {}).items()}
    return fetch_all(StoredCompletion, "/traffic", limit, **which, **pairs)


def get_completion(completion_id: str) -> Plan[StoredCompletion]:
    return fetch(StoredCompletion, Request("GET", path_of("traffic", completion_id)))


def give_feedback(completion_id: str, **feedback: Unpack[Feedback]) -> Plan[StoredCompletion]:
    """What is left out stays as it is, and None takes a score or a correction back."""
    return fetch(StoredCompletion, Request("PATCH", path_of("traffic", completion_id, "feedback"), json=feedback))


def create_dataset(*, method: MethodType = "supervised", limit: int = 10_000, **which: Unpack[Filter]) -> Plan[File]:
    """A file for a job of that method, from the latest completions that match."""
    body = {"method": method, "limit": limit, "filter": which}
    return fetch(File, Request("POST", "/traffic/datasets", json=body, creates=True))


def delete_completion(completion_id: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("traffic", completion_id)))


def delete_matching(*, everything: bool = False, **which: Unpack[Filter]) -> Plan[TrafficDeleted]:
    """With no filter it needs `everything`."""
    if not everything and all(value in (None, {}) for value in which.values()):
        raise TuneryError("Give a filter, or ask for everything to be deleted.")
    return fetch(TrafficDeleted, Request("POST", "/traffic/deletions", json=which))
