"""The SDK's operations on schedules."""

from collections.abc import Mapping
from typing import TypedDict, Unpack

from tunery.schemas.base import Deleted
from tunery.schemas.files import File
from tunery.schemas.jobs import MethodType
from tunery.schemas.schedules import Cycle, Schedule
from tunery.sdk.environments import EnvironmentLike, sendable_environment
from tunery.sdk.files import Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.sending import sendable, sendable_each
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.jobs import HyperparameterOptions
from tunery.sdk.traffic import Filter
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


class ScheduleOptions(TypedDict, total=False):
    """`tunery.schemas.schedules.ScheduleRequest` gives each one's meaning."""

    method: MethodType
    hyperparameters: HyperparameterOptions
    filter: Filter
    min_new_rows: int
    max_rows: int
    older_share: float
    interval_seconds: float
    guard_rail_tolerance: float
    max_completion_tokens: int
    canary_weight: float | None


def set_schedule(
    alias: str,
    *,
    budget_micros: int,
    grader: GraderLike | None = None,
    environment: EnvironmentLike | None = None,
    evaluation_data: Rows | File | None = None,
    evaluation_grader: GraderLike | None = None,
    guard_rails: Mapping[str, GraderLike] | None = None,
    **options: Unpack[ScheduleOptions],
) -> Plan[Schedule]:
    """Keep retraining the alias on its traffic, for at most `budget_micros` a month. It replaces any before it."""
    body = {
        "budget_micros": budget_micros,
        "grader": (yield from sendable(grader)),
        "environment": (yield from sendable_environment(environment)),
        "evaluation_grader": (yield from sendable(evaluation_grader)),
        "guard_rails": (yield from sendable_each(guard_rails)),
        **options,
    }
    uploads = Uploads(None)

    def put() -> Plan[Schedule]:
        file_id = None if evaluation_data is None else (yield from uploads.file_id(evaluation_data))
        request = Request("PUT", path_of("aliases", alias, "schedule"), json=body | {"evaluation_file": file_id})
        return (yield from fetch(Schedule, request))

    return (yield from uploads.undone_if_refused(put()))


def get_schedule(alias: str) -> Plan[Schedule]:
    return fetch(Schedule, Request("GET", path_of("aliases", alias, "schedule")))


def list_schedules(limit: int | None = None) -> Plan[list[Schedule]]:
    return fetch_all(Schedule, "/schedules", limit)


def list_cycles(alias: str, limit: int | None = None) -> Plan[list[Cycle]]:
    """Newest first."""
    return fetch_all(Cycle, path_of("aliases", alias, "cycles"), limit)


def delete_schedule(alias: str) -> Plan[Deleted]:
    """A cycle that is running is stopped. The alias stays as it is."""
    return fetch(Deleted, Request("DELETE", path_of("aliases", alias, "schedule")))
