"""The routes that a running workload calls. Its token opens them for its own attempt alone.

What each route does for each kind of workload, and whether that kind may call it, is up to its `WorkloadKind`.
"""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Depends, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from sqlmodel import Session

from tunery.accounts.callers import Caller, JobStep, on_behalf
from tunery.api.routing import TheGraderRuns, ThePlatform, new_router
from tunery.api.slow_routes import unless_client_leaves
from tunery.api.workloads import KINDS
from tunery.catalog import downloads
from tunery.core import attempts
from tunery.core.blobs import chunks
from tunery.core.checked_blobs import DamagedBlobError
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import Spec, WorkloadKind
from tunery.grading.grader_runs import GraderRuns
from tunery.schemas.attempts import DATA_DAMAGED, EventReport, Heartbeat, HeartbeatReply, Manifest, Result
from tunery.schemas.calls import Call, CallBody, CallReply, SessionCall
from tunery.schemas.evaluations import AnswersReport
from tunery.schemas.jobs import JobError
from tunery.schemas.rollouts import GroupReports

IDLE_SESSION_SECONDS = 1800  # a session waits while the model takes a turn in a whole batch of episodes

router = new_router("/internal/attempts/{attempt_id}", "attempts")


async def _attempt(request: Request) -> AttemptRow:
    attempt: AttemptRow = request.auth
    return attempt


TheAttempt = Annotated[AttemptRow, Depends(_attempt)]


@contextmanager
def _reading(platform: Platform, attempt: AttemptRow) -> Iterator[tuple[WorkloadKind[Any], Session, Any]]:
    """Open a read transaction, and yield it with the attempt's kind and owner."""
    kind = KINDS[attempt.kind]
    with platform.db.read() as session:
        yield kind, session, kind.owner(session, attempt)


@contextmanager
def _writing(
    platform: Platform, attempt: AttemptRow, exclusive: bool = True
) -> Iterator[tuple[WorkloadKind[Any], Session, Any, AttemptRow]]:
    """Like `_reading`, but to write. It also yields the attempt, locked, and raises 401 if that has ended."""
    kind = KINDS[attempt.kind]
    with platform.db.write(exclusive) as session:
        live = attempts.live(session, attempt.id, attempt.token_hash)
        yield kind, session, kind.owner(session, live), live


@router.get("/spec")
def get_spec(platform: ThePlatform, attempt: TheAttempt) -> Spec:
    """Return the workload's instructions.

    If the cache lacks its base model, as after a restore, the workload waits here for the download, unbilled.
    """
    with _reading(platform, attempt) as (kind, session, owner):
        spec = kind.spec(platform, session, owner, attempt)
    if hasattr(spec, "base_model") and not platform.compute.workloads_download:
        downloads.require_cached(spec.base_model)
    return spec


@router.get("/inputs/{name:path}")
def get_input(platform: ThePlatform, attempt: TheAttempt, name: str) -> StreamingResponse:
    """Stream one of the workload's inputs.

    A damaged input becomes the attempt's result, since no retry can mend it. Only a replica goes on, as it has others
    to serve.
    """
    with _reading(platform, attempt) as (kind, session, owner):
        key = kind.input_key(session, owner, name)
    if not key:
        raise ApiError(404, "This attempt has no such input.")
    try:
        content = platform.blobs.open(key)
    except DamagedBlobError as error:
        if attempt.kind != "engine":
            with _writing(platform, attempt) as (kind, session, _, live):
                kind.record_result(session, live, Result(error=JobError(code=DATA_DAMAGED, message=error.message)))
        raise
    return StreamingResponse(chunks(content), media_type="application/octet-stream")


@router.get("/step")
def get_next_step(platform: ThePlatform, attempt: TheAttempt) -> Response:
    """Return the next step that a tenant has sent to its trainer. The body is empty if no step is waiting."""
    with _reading(platform, attempt) as (kind, session, owner):
        return Response(kind.next_step(session, owner), media_type="application/json")


@router.get("/pool")
def get_pool(platform: ThePlatform, attempt: TheAttempt) -> Response:
    """Return where a runner's training pool listens, and a token for it. The body is empty until the pool is ready."""
    with platform.db.read() as session:
        access = KINDS[attempt.kind].pool_access(session, attempt)
    return Response(access.model_dump_json() if access else None, media_type="application/json")


@router.get("/leader")
def get_leader(platform: ThePlatform, attempt: TheAttempt) -> Response:
    """Return the IP address of node 0 of a training pool's replica. The body is empty until all its nodes run."""
    with platform.db.read() as session:
        host = KINDS[attempt.kind].leader_host(session.get_one(AttemptRow, attempt.id))
    return Response(host, media_type="text/plain")


@router.put("/outputs/{step}/{name}")
async def put_output(platform: ThePlatform, attempt: TheAttempt, step: int, name: str, request: Request) -> None:
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as spool:
        async for chunk in request.stream():
            await asyncio.to_thread(spool.write, chunk)
        spool.seek(0)
        await asyncio.to_thread(KINDS[attempt.kind].store_output, platform, attempt, step, name, spool)


@router.post("/heartbeat")
def heartbeat(platform: ThePlatform, attempt: TheAttempt, body: Heartbeat) -> HeartbeatReply:
    with _writing(platform, attempt, exclusive=False) as (kind, session, owner, live):
        kind.on_heartbeat(platform, session, owner, live, body)
        reply = kind.heartbeat_reply(session, owner, live, body)
        if "cancel" not in reply.commands:  # the time after a cancellation is not billed
            is_unusable = live.kind == "engine" and platform.db.write_fault  # requests to a replica are refused
            attempts.record_heartbeat(live, body, time.time(), kind.is_billable(live, body) and not is_unusable)
        return reply


@router.post("/events")
def post_event(platform: ThePlatform, attempt: TheAttempt, body: EventReport) -> None:
    with _writing(platform, attempt) as (kind, session, owner, live):
        kind.record_event(platform, session, owner, live, body)


@router.post("/rollouts")
def post_rollouts(platform: ThePlatform, attempt: TheAttempt, body: GroupReports) -> None:
    with _writing(platform, attempt) as (kind, session, owner, _):
        kind.record_rollouts(platform, session, owner, body)


@router.post("/answers")
def post_answers(platform: ThePlatform, attempt: TheAttempt, body: AnswersReport) -> None:
    with _writing(platform, attempt) as (kind, session, owner, _):
        kind.record_answers(session, owner, body)


@router.post("/calls")
async def post_call(runs: TheGraderRuns, attempt: TheAttempt, body: CallBody, request: Request) -> CallReply:
    """Call a model, a grader or an environment for the workload, which has no network access and no keys.

    The call is given up if the workload is stopped meanwhile.
    """
    caller = await asyncio.to_thread(_authorise, runs.platform, attempt, body.call, body.step)
    return await unless_client_leaves(request, runs.calls.send(caller, body.call))


@router.websocket("/session")
async def hold_session(websocket: WebSocket) -> None:
    """Hold a session on an OpenEnv server for as long as the workload keeps this connection open.

    Each message is a `SessionCall`, and gets a `SessionReply`. An empty one ends the session.
    """
    runs: GraderRuns = websocket.app.state.grader_runs
    session = None
    await websocket.accept()
    with suppress(WebSocketDisconnect, TimeoutError, ApiError, ValidationError):
        try:
            while text := await asyncio.wait_for(websocket.receive_text(), IDLE_SESSION_SECONDS):
                call = SessionCall.model_validate_json(text)
                caller = await asyncio.to_thread(_authorise, runs.platform, websocket.auth, call)
                session = session or runs.new_session(caller)
                await websocket.send_text((await session.ask(call)).model_dump_json())
        finally:
            if session:
                await session.close()
        await websocket.close()


def _authorise(platform: Platform, attempt: AttemptRow, call: Call | SessionCall, step: int | None = None) -> Caller:
    """Return the caller that a workload's call is made for and billed to."""
    with _reading(platform, attempt) as (kind, session, owner):
        attempts.live(session, attempt.id, attempt.token_hash, lock=False)  # a session can outlast its attempt
        if not kind.may_call(owner, call):
            raise ApiError(403, "This attempt may not make that call.")
        caller = on_behalf(session, owner.tenant_id, owner.key_id, owner.id)
        if step is None or not kind.works_ahead(owner):
            return caller
        return replace(caller, job_step=JobStep(attempt.id, step))


@router.post("/checkpoints")
def commit_checkpoint(platform: ThePlatform, attempt: TheAttempt, body: Manifest) -> None:
    KINDS[attempt.kind].commit_checkpoint(platform, attempt, body)


@router.post("/result")
def post_result(platform: ThePlatform, attempt: TheAttempt, body: Result) -> None:
    KINDS[attempt.kind].check_result(platform, attempt, body)
    with _writing(platform, attempt) as (kind, session, _, live):
        kind.record_result(session, live, body)
