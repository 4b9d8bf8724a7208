"""Routes for a job's rollouts (the answers that it sampled, with their scores), and for a reviewer's marks on them."""

from typing import Annotated, Literal

from fastapi import Depends, Query
from fastapi.responses import StreamingResponse

from tunery.api.routing import TheCaller, TheGraderRuns, ThePlatform, new_router, paging
from tunery.api.slow_routes import slow
from tunery.core.scope import Paging
from tunery.schemas.base import Deleted, Page
from tunery.schemas.marks import Mark, MarkRequest
from tunery.schemas.rollouts import RescoreRequest, Rescoring, Rollout, RolloutFilter
from tunery.trainer_jobs.review import marks, rescoring, rollouts

router = new_router("/v1/fine_tuning/jobs/{job_id}", "fine-tuning")

Filters = Annotated[RolloutFilter, Depends()]


@router.get("/rollouts")
def list_rollouts(
    platform: ThePlatform, caller: TheCaller, job_id: str, filters: Filters, paging: Annotated[Paging, paging(20, 100)]
) -> Page[Rollout]:
    """List the answers that the job sampled, with their scores."""
    return rollouts.list_rollouts(platform, caller.tenant_id, job_id, filters, paging)


@router.get("/rollouts/export")
def export_rollouts(
    platform: ThePlatform,
    caller: TheCaller,
    job_id: str,
    filters: Filters,
    format: Literal["jsonl", "csv"] = "jsonl",
    limit: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> StreamingResponse:
    """Download the job's rollouts as JSON Lines or CSV."""
    lines = rollouts.export_rollouts(platform, caller.tenant_id, job_id, filters, format == "csv", limit)
    return StreamingResponse(lines, media_type="text/csv" if format == "csv" else "application/jsonl")


@router.post("/rescore")
@slow("Ask for fewer groups.")
def rescore(runs: TheGraderRuns, caller: TheCaller, job_id: str, body: RescoreRequest) -> Rescoring:
    """Show how a revised grader would have scored the job's stored rollouts. Nothing is changed."""
    return rescoring.rescore(runs, caller, job_id, body)


@router.get("/marks")
def list_marks(platform: ThePlatform, caller: TheCaller, job_id: str) -> Page[Mark]:
    """List the latest 200 marks of this job and of the jobs that it was forked from."""
    return marks.list_marks(platform, caller.tenant_id, job_id)


@router.put("/marks/{rollout_id}")
def set_mark(platform: ThePlatform, caller: TheCaller, job_id: str, rollout_id: str, body: MarkRequest) -> Mark:
    """Mark a rollout as good or bad. A copy of it is kept as an example for audits of the grader."""
    return marks.set_mark(platform, caller.tenant_id, job_id, rollout_id, body.label)


@router.delete("/marks/{rollout_id}")
def delete_mark(platform: ThePlatform, caller: TheCaller, job_id: str, rollout_id: str) -> Deleted:
    return marks.delete_mark(platform, caller.tenant_id, job_id, rollout_id)
