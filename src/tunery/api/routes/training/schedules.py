"""Routes for schedules. A schedule keeps retraining an alias on its stored traffic, and an alias has at most one."""

from tunery.api.routing import ShortPaging, TheCaller, TheGraderRuns, ThePlatform, new_router
from tunery.api.slow_routes import SLOW_GRADER, slow
from tunery.continuous import service as schedules
from tunery.schemas.base import Deleted, Page
from tunery.schemas.schedules import Cycle, Schedule, ScheduleRequest

router = new_router("/v1", "schedules")


@router.get("/schedules")
def list_schedules(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Schedule]:
    return schedules.list_schedules(platform, caller.tenant_id, paging)


@router.put("/aliases/{name}/schedule")
@slow(SLOW_GRADER)
def set_schedule(runs: TheGraderRuns, caller: TheCaller, name: str, body: ScheduleRequest) -> Schedule:
    """Create or replace the schedule that retrains this alias on its stored traffic."""
    return schedules.set_schedule(runs, caller, name, body)


@router.get("/aliases/{name}/schedule")
def get_schedule(platform: ThePlatform, caller: TheCaller, name: str) -> Schedule:
    return schedules.get_schedule(platform, caller.tenant_id, name)


@router.delete("/aliases/{name}/schedule")
def delete_schedule(platform: ThePlatform, caller: TheCaller, name: str) -> Deleted:
    """Delete the schedule, and stop its cycle if one is running. The alias stays as it is."""
    return schedules.delete_schedule(platform, caller.tenant_id, name)


@router.get("/aliases/{name}/cycles")
def list_cycles(platform: ThePlatform, caller: TheCaller, name: str, paging: ShortPaging) -> Page[Cycle]:
    """List the alias's cycles. Each cycle trains a candidate model, evaluates it, and promotes it if it wins."""
    return schedules.list_cycles(platform, caller.tenant_id, name, paging)
