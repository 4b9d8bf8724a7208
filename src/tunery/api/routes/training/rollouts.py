"""A job's stored rollouts, and the marks on them."""

from typing import Annotated, Literal

from fastapi import Depends, Query
from fastapi.responses import StreamingResponse

from tunery.api.routing import TheCaller, TheGraderRuns, ThePlatform, new_router, paging
from tunery.core.scope import Paging
from tunery.schemas.base import Deleted, Page
from tunery.schemas.marks import Mark, MarkRequest
from tunery.schemas.rollouts import RescoreRequest, Rescoring, Rollout, RolloutFilter
from tunery.trainer_jobs.review import marks, rescoring, rollouts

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


@router.get("/marks")
def list_marks(platform: ThePlatform, caller: TheCaller, job_id: str) -> Page[Mark]:
    """The latest 200, with those of the jobs that it was forked from."""
    return marks.list_marks(platform, caller.tenant_id, job_id)


@router.put("/marks/{rollout_id}")
def set_mark(platform: ThePlatform, caller: TheCaller, job_id: str, rollout_id: str, body: MarkRequest) -> Mark:
    return marks.set_mark(platform, caller.tenant_id, job_id, rollout_id, body.label)


@router.delete("/marks/{rollout_id}")
def delete_mark(platform: ThePlatform, caller: TheCaller, job_id: str, rollout_id: str) -> Deleted:
    return marks.delete_mark(platform, caller.tenant_id, job_id, rollout_id)
