"""OpenAI's fine-tuning routes."""

import asyncio
import time
from typing import Annotated

from fastapi import Header, Request

from tunery.api.routing import IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router, paging
from tunery.core.errors import ApiError
from tunery.core.scope import Paging
from tunery.schemas.base import Page
from tunery.schemas.graders import GraderBody, GraderRun, GraderRunRequest
from tunery.schemas.jobs import MAX_METADATA_PAIRS, Checkpoint, Event, Job, JobRequest
from tunery.trainer_jobs import admission, checkpoints, events, jobs
from tunery.trainer_jobs.grader_runs import GraderRuns

router = new_router("/v1/fine_tuning", "fine-tuning")

CANCEL_WAIT_SECONDS = 10


@router.post("/jobs")
def create_job(
    platform: ThePlatform,
    caller: TheCaller,
    body: JobRequest,
    idempotency_key: IdempotencyKey = None,
    x_stainless_retry_count: Annotated[int, Header(include_in_schema=False)] = 0,
) -> Job:
    return admission.create_job(platform, caller, body, idempotency_key, x_stainless_retry_count > 0)


@router.get("/jobs")
def list_jobs(platform: ThePlatform, caller: TheCaller, paging: ShortPaging, request: Request) -> Page[Job]:
    """Filter with `metadata[key]=value`, or with `metadata=null` for jobs that have none."""
    query = request.query_params
    pairs = {name[9:-1]: value for name, value in query.items() if name.startswith("metadata[")}
    if len(pairs) > MAX_METADATA_PAIRS:
        raise ApiError(400, f"metadata: filter by at most {MAX_METADATA_PAIRS} pairs", "metadata")
    return jobs.list_jobs(platform, caller.tenant_id, paging, None if query.get("metadata") == "null" else pairs)


@router.get("/jobs/{job_id}")
def get_job(platform: ThePlatform, caller: TheCaller, job_id: str) -> Job:
    return jobs.get_job(platform, caller.tenant_id, job_id)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(platform: ThePlatform, caller: TheCaller, job_id: str) -> Job:
    """Billing stops at once. The reply waits a few seconds for the job to stop, so that it shows the end."""
    await asyncio.to_thread(jobs.request_cancel, platform, caller.tenant_id, job_id)
    deadline = time.monotonic() + CANCEL_WAIT_SECONDS
    while True:
        job = await asyncio.to_thread(jobs.get_job, platform, caller.tenant_id, job_id)
        if job.finished or time.monotonic() > deadline:
            return job
        await asyncio.sleep(0.05)


@router.get("/jobs/{job_id}/events")
def list_events(platform: ThePlatform, caller: TheCaller, job_id: str, paging: ShortPaging) -> Page[Event]:
    return events.list_events(platform, caller.tenant_id, job_id, paging)


@router.get("/jobs/{job_id}/checkpoints")
def list_checkpoints(
    platform: ThePlatform, caller: TheCaller, job_id: str, paging: Annotated[Paging, paging(10, 1000)]
) -> Page[Checkpoint]:
    return checkpoints.list_checkpoints(platform, caller.tenant_id, job_id, paging)


@router.post("/alpha/graders/validate", response_model_exclude_none=True)
def validate_grader(request: Request, caller: TheCaller, body: GraderBody) -> GraderBody:
    runs: GraderRuns = request.app.state.grader_runs
    runs.validate(caller.tenant_id, body.grader)
    return body


@router.post("/alpha/graders/run")
def run_grader(request: Request, caller: TheCaller, body: GraderRunRequest) -> GraderRun:
    runs: GraderRuns = request.app.state.grader_runs
    return runs.run(caller.tenant_id, body)
