"""Idempotent creation: a request repeated with the same `Idempotency-Key` header returns the object it first created.

A route declares `idempotency_key: IdempotencyKey = None` and passes it to the create function, which calls `replay`:

    with platform.db.write() as session:
        if earlier := idempotency.replay(session, ThingRow, tenant_id, idempotency_key, request, thing_id):
            return _describe(earlier)
        session.add(ThingRow(id=thing_id, ...))

A key is stored for a day, with its scope and a hash of its request. Neither may be computed differently in a later
release, or a request retried across an upgrade would not match.

OpenAI's clients send no key. A route that they call passes a `retries.Try` in its place.
"""

import time
from collections.abc import Callable

from pydantic import BaseModel
from sqlalchemy import delete
from sqlmodel import Session, col

from tunery.core import retries
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.scope import OwnedRow, get_owned, owned
from tunery.core.settings import DAY
from tunery.core.tables import IdempotencyRow

# A scope is named after its table, with these exceptions.
_SCOPE_NAMES = {"api_keys": "keys", "trainer_steps": "steps"}

RequestKey = str | retries.Try | None


def replay(
    session: Session,
    table: type[OwnedRow],
    tenant_id: str,
    key: RequestKey,
    request: BaseModel | str,
    new_id: str,
    is_usable: Callable[[OwnedRow], bool] = lambda _: True,
) -> OwnedRow | None:
    """Return the tenant's row that was created with this key, or reserve the key for `new_id` and return None.

    Call this in the transaction that creates the row, so that the key and the row are committed together.
    `request` is the request's body, or a `digest` of whatever else identifies the request, such as an upload's bytes.
    Raises 409 if the key was used for a different request, and 404 if its row has since been deleted.

    A try without a key only resembles an earlier request, so it is never given a row that is deleted or not usable.
    """
    name = str(table.__tablename__)
    if isinstance(key, retries.Try):
        request_hash = f"{name} {_hash(request)}"
        earlier_id = retries.earlier_id(session, tenant_id, key, request_hash)
        earlier = session.exec(owned(table, tenant_id).where(table.id == earlier_id)).first() if earlier_id else None
        if earlier and is_usable(earlier):
            return earlier
        retries.remember(session, tenant_id, key, request_hash, new_id)
        return None
    earlier_id = replay_id(session, f"{tenant_id}/{_SCOPE_NAMES.get(name, name)}", key, request, new_id)
    return get_owned(session, table, tenant_id, earlier_id) if earlier_id else None


def replay_id(session: Session, scope: str, key: str | None, request: BaseModel | str, new_id: str) -> str | None:
    """Do as `replay` does, but return only the id. This is for objects that are not a tenant's rows, such as prices."""
    if not key:
        return None
    request_hash = _hash(request)
    session.exec(delete(IdempotencyRow).where(col(IdempotencyRow.created_at) < time.time() - DAY))
    earlier = session.get(IdempotencyRow, (scope, key))
    if earlier is None:
        session.add(IdempotencyRow(scope=scope, key=key, request_hash=request_hash, object_id=new_id))
        return None
    if earlier.request_hash != request_hash:
        problem = f"This Idempotency-Key was used for a different request, which made {earlier.object_id}"
        message = f"{problem}. Use a new key for each new request."
        raise ApiError(409, message, code="idempotency_key_reused")
    return earlier.object_id


def _hash(request: BaseModel | str) -> str:
    return request if isinstance(request, str) else digest(request.model_dump_json())
