"""Recognises a repeated creation by OpenAI's client, or by ART's, which is built on it.

These clients send no idempotency key. They only say whether a request is a retry, so a retry cannot name the try that
it repeats. It is taken to repeat the API key's latest identical request, unless there is evidence that it does not:
the client has since used that request's object, or the retry's own first try came later and was refused.
"""

import logging
import time
from dataclasses import dataclass

from sqlalchemy import delete
from sqlalchemy.exc import SQLAlchemyError
from sqlmodel import Session, col, select

from tunery.core.database import Database
from tunery.core.tables import IdempotencyRow

log = logging.getLogger(__name__)

# OpenAI's clients wait ten minutes for a reply before they retry.
WINDOW_SECONDS = 900


@dataclass(frozen=True)
class Try:
    """One try at a request that has no idempotency key. No object created before `since` can be its own."""

    api_key_id: str
    is_retry: bool
    since: float


def earlier_id(session: Session, tenant_id: str, this_try: Try, request_hash: str) -> str | None:
    """Return the id of the object that another try at this request may have created.

    A first try can find one too: if it is slow, its client may give up on it, and the retry may then overtake it.
    """
    creators = [False, True] if this_try.is_retry else [True]
    keys = [_key(by_retry, request_hash) for by_retry in creators]
    query = select(IdempotencyRow.object_id).where(
        IdempotencyRow.scope == _scope(tenant_id, this_try.api_key_id),
        col(IdempotencyRow.key).in_(keys),
        IdempotencyRow.created_at >= max(this_try.since, time.time() - WINDOW_SECONDS),
    )
    return session.exec(query).first()


def remember(session: Session, tenant_id: str, this_try: Try, request_hash: str, object_id: str) -> None:
    """Record the object that this try is creating, in place of any that an identical request created before."""
    scope = _scope(tenant_id, this_try.api_key_id)
    keys = {by_retry: _key(by_retry, request_hash) for by_retry in (False, True)}
    is_replaced = col(IdempotencyRow.key).in_(keys.values())
    is_old = col(IdempotencyRow.created_at) < time.time() - WINDOW_SECONDS
    session.exec(delete(IdempotencyRow).where(col(IdempotencyRow.scope) == scope, is_replaced | is_old))
    session.add(
        IdempotencyRow(scope=scope, key=keys[this_try.is_retry], request_hash=request_hash, object_id=object_id)
    )


def forget(db: Database, tenant_id: str, api_key_id: str, object_id: str) -> None:
    """Record that the client knows an object's id. It got the reply to that creation, so it will not retry it."""
    record = {"scope": _scope(tenant_id, api_key_id), "object_id": object_id}
    try:
        with db.read() as session:
            is_recorded = session.exec(select(IdempotencyRow.key).filter_by(**record)).first()
        if is_recorded:
            with db.write() as session:
                session.exec(delete(IdempotencyRow).filter_by(**record))
    except SQLAlchemyError as error:  # reading a job must still work while the database takes no writes
        log.warning("The record of %s's creation was not removed (%s)", object_id, type(error).__name__)


def _scope(tenant_id: str, api_key_id: str) -> str:
    return f"{tenant_id}/tries/{api_key_id}"


def _key(by_retry: bool, request_hash: str) -> str:
    return f"{'retry' if by_retry else 'first'} {request_hash}"
