"""A job's stored rollouts."""

from typing import Annotated, Literal

from fastapi import Depends, Query
from fastapi.responses import StreamingResponse

from tunery.api.routing import TheCaller, TheGraderRuns, ThePlatform, new_router, paging
from tunery.core.scope import Paging
from tunery.schemas.base import Page
from tunery.schemas.rollouts import RescoreRequest, Rescoring, Rollout, RolloutFilter
from tunery.trainer_jobs import rollouts
from tunery.workflows import rescoring

router = new_router("/v1/fine_tuning/jobs/{job_id}", "fine-tuning")

Wanted = Annotated[RolloutFilter, Depends()]


@router.get("/rollouts")
def list_rollouts(
    platform: ThePlatform, caller: TheCaller, job_id: str, wanted: Wanted, paging: Annotated[Paging, paging(20, 100)]
) -> Page[Rollout]:
    return rollouts.list_rollouts(platform, caller.tenant_id, job_id, wanted, paging)


@router.get("/rollouts/export")
def export_rollouts(
    platform: ThePlatform,
    caller: TheCaller,
    job_id: str,
    wanted: Wanted,
    format: Literal["jsonl", "csv"] = "jsonl",
    limit: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> StreamingResponse:
    lines = rollouts.export_rollouts(platform, caller.tenant_id, job_id, wanted, format == "csv", limit)
    return StreamingResponse(lines, media_type="text/csv" if format == "csv" else "application/jsonl")


@router.post("/rescore")
def rescore(runs: TheGraderRuns, caller: TheCaller, job_id: str, body: RescoreRequest) -> Rescoring:
    return rescoring.rescore(runs, caller, job_id, body)
