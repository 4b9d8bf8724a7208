"""The routes that a workload's token opens, for its own attempt alone."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from sqlmodel import Session

from tunery.api.routing import TheGraderRuns, ThePlatform, new_router
from tunery.catalog import downloads
from tunery.core import attempts
from tunery.core.blobs import chunks
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.evaluations import workload as evaluation_workload
from tunery.evaluations import workload_calls
from tunery.schemas.attempts import (
    EngineSpec,
    EvaluationSpec,
    EventReport,
    Heartbeat,
    HeartbeatReply,
    JobSpec,
    Manifest,
    MergeSpec,
    Result,
)
from tunery.schemas.calls import CallBody, CallReply
from tunery.schemas.evaluations import AnswersReport
from tunery.schemas.rollouts import GroupReports
from tunery.serving.deployments import workload as merge_workload
from tunery.serving.pools import workload as pool_workload
from tunery.trainer_jobs.jobs import workload as job_workload

router = new_router("/internal/attempts/{attempt_id}", "attempts")


async def _attempt(request: Request) -> AttemptRow:
    attempt: AttemptRow = request.auth
    return attempt


TheAttempt = Annotated[AttemptRow, Depends(_attempt)]


@contextmanager
def _while_live(platform: Platform, attempt: AttemptRow, alone: bool = True) -> Iterator[tuple[Session, AttemptRow]]:
    with platform.db.write(alone) as session:
        yield session, attempts.live(session, attempt.id, attempt.token_hash or "")


@router.get("/spec")
def get_spec(platform: ThePlatform, attempt: TheAttempt) -> JobSpec | EngineSpec | MergeSpec | EvaluationSpec:
    """A workload waits here, unbilled, for a model that the cache lacks, as after a restore."""
    spec: JobSpec | EngineSpec | MergeSpec
    with platform.db.read() as session:
        if attempt.kind == "evaluate":
            return evaluation_workload.evaluation_spec(platform, session, attempt)
        if attempt.kind == "engine":
            spec = pool_workload.engine_spec(platform, session, attempt)
        else:
            spec = (merge_workload.merge_spec if attempt.kind == "merge" else job_workload.job_spec)(
                platform, session, attempt
            )
    if not platform.compute.workloads_download:
        downloads.require_cached(spec.base_model)
    return spec


@router.get("/inputs/{name:path}")
def get_input(platform: ThePlatform, attempt: TheAttempt, name: str) -> StreamingResponse:
    with platform.db.read() as session:
        finders = {
            "engine": pool_workload.input_key,
            "merge": merge_workload.input_key,
            "evaluate": evaluation_workload.input_key,
        }
        key = finders.get(attempt.kind, job_workload.input_key)(session, attempt, name)
    return StreamingResponse(chunks(platform.blobs.open(key)), media_type="application/octet-stream")


@router.get("/step")
def get_next_step(platform: ThePlatform, attempt: TheAttempt) -> Response:
    """Empty if a trainer has none waiting."""
    with platform.db.read() as session:
        return Response(job_workload.next_step(session, attempt), media_type="application/json")


@router.put("/outputs/{step}/{name}")
async def put_output(platform: ThePlatform, attempt: TheAttempt, step: int, name: str, request: Request) -> None:
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as spool:
        async for chunk in request.stream():
            await asyncio.to_thread(spool.write, chunk)
        spool.seek(0)
        store = merge_workload.store_output if attempt.kind == "merge" else job_workload.store_output
        await asyncio.to_thread(store, platform, attempt, step, name, spool)


@router.post("/heartbeat")
def heartbeat(platform: ThePlatform, attempt: TheAttempt, body: Heartbeat) -> HeartbeatReply:
    with _while_live(platform, attempt, alone=False) as (session, live):
        if "cancel" not in (commands := job_workload.commands(session, live)):
            attempts.hear(live, body, time.time())
        return HeartbeatReply(commands=commands, pinned=pool_workload.pinned_adapters(session, live))


@router.post("/events")
def post_event(platform: ThePlatform, attempt: TheAttempt, body: EventReport) -> None:
    with _while_live(platform, attempt) as (session, live):
        job_workload.record_event(platform, session, live, body)


@router.post("/rollouts")
def post_rollouts(platform: ThePlatform, attempt: TheAttempt, body: GroupReports) -> None:
    with _while_live(platform, attempt) as (session, live):
        job_workload.record_rollouts(platform, session, live, body)


@router.post("/answers")
def post_answers(platform: ThePlatform, attempt: TheAttempt, body: AnswersReport) -> None:
    with _while_live(platform, attempt) as (session, live):
        evaluation_workload.record_answers(session, live, body)


@router.post("/calls")
async def post_call(runs: TheGraderRuns, attempt: TheAttempt, body: CallBody) -> CallReply:
    caller = await asyncio.to_thread(workload_calls.authorise, runs.platform, attempt, body.call)
    return await runs.calls.send(caller, body.call)


@router.post("/checkpoints")
def commit_checkpoint(platform: ThePlatform, attempt: TheAttempt, body: Manifest) -> None:
    job_workload.commit_checkpoint(platform, attempt, body)


@router.post("/result")
def post_result(platform: ThePlatform, attempt: TheAttempt, body: Result) -> None:
    if attempt.kind == "merge":
        merge_workload.check_result(platform, attempt, body)
    with _while_live(platform, attempt) as (session, live):
        recorders = {"merge": merge_workload.record_result, "evaluate": evaluation_workload.record_result}
        recorders.get(attempt.kind, job_workload.record_result)(session, live, body)
