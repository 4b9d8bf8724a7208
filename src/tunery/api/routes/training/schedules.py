"""Schedules, one for an alias."""

from tunery.api.routing import ShortPaging, TheCaller, TheGraderRuns, ThePlatform, new_router
from tunery.continuous import service as schedules
from tunery.schemas.base import Deleted, Page
from tunery.schemas.schedules import Cycle, Schedule, ScheduleRequest

router = new_router("/v1", "schedules")


@router.get("/schedules")
def list_schedules(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Schedule]:
    return schedules.list_schedules(platform, caller.tenant_id, paging)


@router.put("/aliases/{name}/schedule")
def set_schedule(runs: TheGraderRuns, caller: TheCaller, name: str, body: ScheduleRequest) -> Schedule:
    return schedules.set_schedule(runs, caller, name, body)


@router.get("/aliases/{name}/schedule")
def get_schedule(platform: ThePlatform, caller: TheCaller, name: str) -> Schedule:
    return schedules.get_schedule(platform, caller.tenant_id, name)


@router.delete("/aliases/{name}/schedule")
def delete_schedule(platform: ThePlatform, caller: TheCaller, name: str) -> Deleted:
    return schedules.delete_schedule(platform, caller.tenant_id, name)


@router.get("/aliases/{name}/cycles")
def list_cycles(platform: ThePlatform, caller: TheCaller, name: str, paging: ShortPaging) -> Page[Cycle]:
    return schedules.list_cycles(platform, caller.tenant_id, name, paging)
