"""The routes that a workload's token opens, for its own attempt alone."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request
from fastapi.responses import StreamingResponse
from sqlmodel import Session

from tunery.api.routing import ThePlatform, new_router
from tunery.core import attempts
from tunery.core.blobs import chunks
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import EngineSpec, EventReport, Heartbeat, HeartbeatReply, JobSpec, Manifest, Result
from tunery.serving import pools
from tunery.trainer_jobs import workloads

router = new_router("/internal/attempts/{attempt_id}", "attempts")


async def _attempt(request: Request) -> AttemptRow:
    attempt: AttemptRow = request.auth
    return attempt


TheAttempt = Annotated[AttemptRow, Depends(_attempt)]


@contextmanager
def _while_live(platform: Platform, attempt: AttemptRow) -> Iterator[tuple[Session, AttemptRow]]:
    with platform.db.write() as session:
        yield session, attempts.live(session, attempt.id, attempt.token_hash or "")


@router.get("/spec")
def get_spec(platform: ThePlatform, attempt: TheAttempt) -> JobSpec | EngineSpec:
    with platform.db.read() as session:
        return (pools.engine_spec if attempt.kind == "engine" else workloads.job_spec)(platform, session, attempt)


@router.get("/inputs/{name:path}")
def get_input(platform: ThePlatform, attempt: TheAttempt, name: str) -> StreamingResponse:
    with platform.db.read() as session:
        key = (pools.input_key if attempt.kind == "engine" else workloads.input_key)(session, attempt, name)
    return StreamingResponse(chunks(platform.blobs.open(key)), media_type="application/octet-stream")


@router.put("/outputs/{step}/{name}")
async def put_output(platform: ThePlatform, attempt: TheAttempt, step: int, name: str, request: Request) -> None:
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as spool:
        async for chunk in request.stream():
            await asyncio.to_thread(spool.write, chunk)
        spool.seek(0)
        await asyncio.to_thread(workloads.store_output, platform, attempt, step, name, spool)


@router.post("/heartbeat")
def heartbeat(platform: ThePlatform, attempt: TheAttempt, body: Heartbeat) -> HeartbeatReply:
    with _while_live(platform, attempt) as (session, live):
        if workloads.is_cancelled(session, live):
            return HeartbeatReply(commands=["cancel"])
        attempts.hear(live, body, time.time())
    return HeartbeatReply()


@router.post("/events")
def post_event(platform: ThePlatform, attempt: TheAttempt, body: EventReport) -> None:
    with _while_live(platform, attempt) as (session, live):
        workloads.record_event(session, live, body)


@router.post("/checkpoints")
def commit_checkpoint(platform: ThePlatform, attempt: TheAttempt, body: Manifest) -> None:
    workloads.commit_checkpoint(platform, attempt, body)


@router.post("/result")
def post_result(platform: ThePlatform, attempt: TheAttempt, body: Result) -> None:
    with _while_live(platform, attempt) as (session, live):
        workloads.record_result(session, live, body)
