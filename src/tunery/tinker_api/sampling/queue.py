"""Keeps sample requests in the database until they end, each held by the server that works on it.

A hold is a lease. If its server dies, the hold runs out, and the next server that is asked for the result takes over.
"""

import time
from dataclasses import dataclass

from sqlalchemy import update
from sqlmodel import col

from tunery.accounts.callers import Caller, authenticate
from tunery.accounts.tables import KeyRow
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.schemas.tinker_sampling import SampleRequest
from tunery.serving.models import resolve
from tunery.tinker_api import ownership, sessions
from tunery.tinker_api.checkpoints import paths
from tunery.tinker_api.futures import service as futures
from tunery.tinker_api.futures.waiting import IDS_PER_QUERY
from tunery.tinker_api.sampling import completions
from tunery.tinker_api.sampling.samplers import get_sampler
from tunery.tinker_api.tables import FutureRow, SamplerRow
from tunery.tinker_api.wire.samples import result_bytes

HOLD_SECONDS = 30.0
MAX_RESULT_BYTES = 32 * 1024 * 1024


@dataclass(frozen=True)
class Work:
    """A sample request whose turn has come."""

    request: SampleRequest
    sampler: SamplerRow
    max_tokens: int
    # What its charges are recorded under. The id alone would not do, since it can be used again once it has expired.
    billing_key: str
    # The base model, for unnamed weights. A loop saves those at every step, and each would have its own lines of usage.
    billed_as: str | None


def future_id_of(request: SampleRequest) -> str:
    return futures.id_for(request.sampling_session_id, request.seq_id)


def add(platform: Platform, caller: Caller, request: SampleRequest, server_id: str) -> bool:
    """Queue a request, held by this server. Return False if it repeats one that is already there."""
    with platform.db.read() as session:
        sampler = get_sampler(session, caller, request.sampling_session_id)
        sessions.require_open(session, caller, sampler.session_id)
        # The engine checks the context again, since a replica or an earlier revision may have a shorter one.
        context_length = max(
            catalog.entry_of(row).context_length for row in catalog.revisions(session, sampler.base_model)
        )
    size = result_bytes(request, completions.answer_tokens(request, context_length))
    if size > MAX_RESULT_BYTES:
        message = (
            f"The result could take more than {MAX_RESULT_BYTES // 2**20} MB, which is the limit. "
            "Lower max_tokens, num_samples or topk_sample_logprobs."
        )
        raise ApiError(400, message, code="answer_too_large")
    content = request.model_dump_json().encode()
    future_id = future_id_of(request)
    with platform.db.write() as session:
        if futures.exists(session, future_id):
            return False
        row = futures.create(session, caller, future_id, size + len(content))
        row.request = content
        row.server_id = server_id
        row.held_until = time.time() + HOLD_SECONDS
        session.exec(update(SamplerRow).where(col(SamplerRow.id) == sampler.id).values(sampled_at=time.time()))
    return True


def load(platform: Platform, caller: Caller, future_id: str, server_id: str) -> Work | None:
    """Return the work of a future, or None if it has ended or another server holds it."""
    with platform.db.read() as session:
        row = session.get(FutureRow, future_id)
        if not row or not row.request or row.server_id != server_id:
            return None
        request = SampleRequest.model_validate_json(row.request)
        sampler = get_sampler(session, caller, request.sampling_session_id)
        max_tokens = request.sampling_params.max_tokens
        target = None if max_tokens else resolve(session, caller.tenant_id, sampler.model)
        billed_as = sampler.base_model if paths.is_unnamed(session, caller.tenant_id, sampler.model) else None
    if target:
        context_length = capacity.served_context(platform.settings, target.base, shared=not target.answering.deployment)
        max_tokens = completions.answer_tokens(request, context_length)
    assert max_tokens
    return Work(request, sampler, max_tokens, f"{future_id}-{row.created_at:.3f}", billed_as)


def caller_now(platform: Platform, caller: Caller, session_id: str, queued_at: float) -> Caller:
    """Return the caller with the limits that it has now. Raise if its key no longer works, or its client has gone."""
    with platform.db.read() as session:
        key = session.get(KeyRow, caller.key_id)
        sessions.require_open(session, caller, session_id)
        # A request is itself a sign of life, as from a copy of a client that has not yet sent a heartbeat.
        if time.time() - queued_at > sessions.SILENCE_SECONDS and not sessions.is_alive(session, session_id):
            raise ApiError(400, "This sample was dropped, because its client stopped sending heartbeats.")
    return authenticate(platform, key.secret_hash) if key else caller


def renew(platform: Platform, future_ids: list[str], server_id: str) -> set[str]:
    """Extend this server's holds on the futures, and return the ids of those that it still holds."""
    held: set[str] = set()
    renewal = update(FutureRow).where(col(FutureRow.server_id) == server_id).returning(col(FutureRow.id))
    for start in range(0, len(future_ids), IDS_PER_QUERY):
        batch = renewal.where(col(FutureRow.id).in_(future_ids[start : start + IDS_PER_QUERY]))
        with platform.db.write(exclusive=False) as session:
            held.update(session.exec(batch.values(held_until=time.time() + HOLD_SECONDS)).scalars())
    return held


def release(platform: Platform, server_id: str) -> None:
    """End all of a server's holds, so that another can take its work over at once."""
    with platform.db.write(exclusive=False) as session:
        session.exec(update(FutureRow).where(col(FutureRow.server_id) == server_id).values(held_until=0))


def take_over(platform: Platform, future_id: str, server_id: str) -> bool:
    """Hold a future whose hold has run out. Return False if another server was first."""
    lapsed = update(FutureRow).where(col(FutureRow.id) == future_id, col(FutureRow.held_until) < time.time())
    with platform.db.write(exclusive=False) as session:
        return bool(session.exec(lapsed.values(server_id=server_id, held_until=time.time() + HOLD_SECONDS)).rowcount)


def cancel(platform: Platform, caller: Caller, future_id: str) -> bool:
    """End a sample that its client no longer wants. Return False if the caller has no such sample in progress."""
    with platform.db.write(exclusive=False) as session:
        row = ownership.find(session, FutureRow, caller, future_id)
        if not row or not row.request:
            return False
        futures.fail(session, future_id, "This sample was cancelled.")
        futures.mark_collected(session, [future_id])
    return True


def end(platform: Platform, future_id: str, outcome: bytes | ApiError) -> None:
    with platform.db.write(exclusive=False) as session:
        if isinstance(outcome, ApiError):
            futures.fail(session, future_id, outcome.message, by_user=outcome.status < 500)
        else:
            futures.resolve(session, future_id, outcome)
