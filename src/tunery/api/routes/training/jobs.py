"""Routes for fine-tuning jobs: OpenAI's, and Tunery's own for estimates, budgets and forks."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

from fastapi import Request

from tunery.accounts.callers import Caller
from tunery.api.retries import KeyOrTry, ShowsReceipt
from tunery.api.routing import IdempotencyKey, ShortPaging, TheCaller, TheGraderRuns, ThePlatform, new_router, paging
from tunery.api.slow_routes import SLOW_GRADER, run_slow, slow
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import Paging
from tunery.core.threads import run_for
from tunery.schemas.base import Page
from tunery.schemas.estimates import Estimate
from tunery.schemas.jobs import (
    MAX_METADATA_PAIRS,
    BudgetChange,
    Checkpoint,
    Event,
    ForkRequest,
    GraderVersion,
    Job,
    JobRequest,
    JobRequestBody,
    ResumeRequest,
)
from tunery.trainer_jobs.checkpoints import service as checkpoints
from tunery.trainer_jobs.estimates.before_creation import estimate_job
from tunery.trainer_jobs.jobs import creation, events, repeating
from tunery.trainer_jobs.jobs import service as jobs
from tunery.trainer_jobs.review import forks, revisions
from tunery.trainer_jobs.review.rescoring import check_revisions

router = new_router("/v1/fine_tuning", "fine-tuning")


@router.post("/jobs")
def create_job(platform: ThePlatform, caller: TheCaller, body: JobRequest, request_key: KeyOrTry) -> Job:
    return creation.create_job(platform, caller, body, request_key)


@router.post("/estimates")
@slow("Estimate with a smaller file.")
def create_estimate(runs: TheGraderRuns, caller: TheCaller, body: JobRequest, check: bool = False) -> Estimate:
    """Estimate the time and cost of a job, without creating it. Nothing is billed.

    `check` also tries its graders, environments and schemas, and refuses a job that they would fail.
    """
    return estimate_job(runs, caller, body, check)


@router.get("/jobs")
def list_jobs(platform: ThePlatform, caller: TheCaller, paging: ShortPaging, request: Request) -> Page[Job]:
    """List jobs. Filter them with `metadata[key]=value`, or with `metadata=null` for jobs that have no metadata."""
    query = request.query_params
    pairs = {
        name.removeprefix("metadata[")[:-1]: value for name, value in query.items() if name.startswith("metadata[")
    }
    if len(pairs) > MAX_METADATA_PAIRS:
        raise ApiError(400, f"metadata: filter by at most {MAX_METADATA_PAIRS} pairs", "metadata")
    return jobs.list_jobs(platform, caller.tenant_id, paging, None if query.get("metadata") == "null" else pairs)


@router.get("/jobs/{job_id}", dependencies=[ShowsReceipt])
def get_job(platform: ThePlatform, caller: TheCaller, job_id: str) -> Job:
    return jobs.get_job(platform, caller.tenant_id, job_id)


@router.get("/jobs/{job_id}/request")
def get_job_request(platform: ThePlatform, caller: TheCaller, job_id: str) -> JobRequestBody:
    """Return a body for `POST /jobs` that starts the job again. It leaves out the defaults that the job took."""
    return repeating.request_body(platform, caller.tenant_id, job_id)


@router.patch("/jobs/{job_id}")
def set_budget(platform: ThePlatform, caller: TheCaller, job_id: str, body: BudgetChange) -> Job:
    """Set or remove the job's budget. A job that its budget has paused stays paused until it is resumed."""
    return revisions.set_budget(platform, caller, job_id, body.budget_micros)


@router.post("/jobs/{job_id}/cancel")
async def cancel_job(platform: ThePlatform, caller: TheCaller, job_id: str) -> Job:
    """Cancel the job. Billing stops at once. The reply waits up to ten seconds for the job to stop."""
    await run_for(caller.tenant_id, partial(jobs.request_cancel, platform, caller.tenant_id, job_id))
    return await _wait_until(lambda job: job.finished, platform, caller, job_id)


@router.post("/jobs/{job_id}/pause", dependencies=[ShowsReceipt])
async def pause_job(platform: ThePlatform, caller: TheCaller, job_id: str) -> Job:
    """Pause the job. A running job first finishes its step and saves a checkpoint.

    The reply waits up to a minute for the job to pause.
    """
    await run_for(caller.tenant_id, partial(revisions.request_pause, platform, caller.tenant_id, job_id))
    # A job that is still validating its files has no step to finish. `paused_for` is empty if the pause was called off.
    return await _wait_until(
        lambda job: job.status in ("paused", "validating_files") or not job.paused_for, platform, caller, job_id, 60
    )


@router.post("/jobs/{job_id}/resume")
async def resume_job(
    runs: TheGraderRuns, caller: TheCaller, request: Request, job_id: str, body: ResumeRequest | None = None
) -> Job:
    """Resume a paused job, with the revised graders that the body has, if any."""
    body = body or ResumeRequest()
    graders = None
    if body.revised:
        graders = await run_slow(request, SLOW_GRADER, partial(check_revisions, runs, caller, job_id, body))
    resume = partial(revisions.request_resume, runs.platform, caller.tenant_id, job_id, caller=caller)
    await run_for(
        caller.tenant_id, partial(resume, graders, body.expected_grader_version, expected_step=body.expected_step)
    )
    # A trainer with no step to take goes straight back to being idle.
    return await _wait_until(
        lambda job: job.status != "paused" or job.paused_for == "idle", runs.platform, caller, job_id
    )


@router.post("/jobs/{job_id}/fork")
def fork_job(
    platform: ThePlatform,
    caller: TheCaller,
    job_id: str,
    body: ForkRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Start a new job from one of this job's checkpoints, optionally with other graders or other hyperparameters."""
    return forks.fork_job(platform, caller, job_id, body or ForkRequest(), idempotency_key)


@router.get("/jobs/{job_id}/graders")
def list_grader_versions(platform: ThePlatform, caller: TheCaller, job_id: str) -> Page[GraderVersion]:
    """List the graders that the job has trained with, oldest first, and the steps that each one scored."""
    return revisions.list_grader_versions(platform, caller.tenant_id, job_id)


@router.get("/jobs/{job_id}/events", dependencies=[ShowsReceipt])
def list_events(platform: ThePlatform, caller: TheCaller, job_id: str, paging: ShortPaging) -> Page[Event]:
    return events.list_events(platform, caller.tenant_id, job_id, paging)


@router.get("/jobs/{job_id}/checkpoints", dependencies=[ShowsReceipt])
def list_checkpoints(
    platform: ThePlatform, caller: TheCaller, job_id: str, paging: Annotated[Paging, paging(10, 1000)]
) -> Page[Checkpoint]:
    return checkpoints.list_checkpoints(platform, caller.tenant_id, job_id, paging)


async def _wait_until(
    done: Callable[[Job], bool], platform: Platform, caller: Caller, job_id: str, seconds: float = 10
) -> Job:
    """Poll the job until `done` is true of it or `seconds` have passed, and return it as it is then.

    A route only records what was asked for. The job's reconciler changes its status a moment later.
    """
    deadline = time.monotonic() + seconds
    while True:
        job = await run_for(caller.tenant_id, partial(jobs.get_job, platform, caller.tenant_id, job_id))
        if done(job) or time.monotonic() > deadline:
            return job
        await asyncio.sleep(0.05)
